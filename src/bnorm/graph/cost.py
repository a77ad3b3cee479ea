"""Counts the arithmetic, memory traffic and parameters of commands, without running them."""

from collections.abc import Iterable
from typing import NamedTuple

from bnorm.core.plan import PARAMETERS, TENSORS
from bnorm.graph.commands import Command, Tensor

# The operations for each element, with a fused multiply-add as two. Batch statistics add a sweep
# for their sums.
_OPERATIONS = {"batch_norm": 4, "batch_norm_backward": 7, "add": 1, "scaled_add": 2}
_FOR_BATCH_STATISTICS = {"batch_norm": 4, "batch_norm_backward": 5}


class Cost(NamedTuple):
    """What one run of a tape costs.

    Attributes:
        operations: Arithmetic on elements. Each primitive of an activation counts as one, and its
            derivative as one more.
        bytes: The bytes read and written, counting twice what batch statistics need twice.
        parameters: The values in weights, biases and running or given statistics.
        trainable: The values in weights and biases alone.
    """

    operations: int
    bytes: int
    parameters: int
    trainable: int


def parameters(commands: Iterable[Command], roles: Iterable[str]) -> tuple[Tensor, ...]:
    """The tensors that have these roles. One that several commands share is listed once."""
    found = (command.operands.get(role) for command in commands for role in roles)
    return tuple(dict.fromkeys(tensor for tensor in found if tensor is not None))


def _work(command: Command) -> tuple[int, int]:
    """The operations and the bytes of one command."""
    operands, op = command.operands, command.op
    each = _OPERATIONS.get(op, 0) + len(command.accumulate.intersection(TENSORS))
    each += command.is_norm and "residual" in operands
    if command.activation is not None:
        primitives = sum(bool(node.operands) for node in command.activation.function.graph)
        each += primitives * (1 + command.is_backward)
    moved = [*command.reads, *command.writes]
    if command.mode == "batch" or (command.mode == "online" and op == "batch_norm"):
        each += _FOR_BATCH_STATISTICS[op]
        again = ("x", "mask", "dy", "residual") if command.is_backward else ("x", "mask")
        moved += [operands[role] for role in again if role in operands]
    return each * command.main.size, sum(t.size * t.dtype.itemsize for t in moved)


def of(commands: list[Command]) -> Cost:
    work = [_work(command) for command in commands]
    counts = (
        sum(t.size for t in parameters(commands, r)) for r in (PARAMETERS, ("weight", "bias"))
    )
    return Cost(sum(w[0] for w in work), sum(w[1] for w in work), *counts)
