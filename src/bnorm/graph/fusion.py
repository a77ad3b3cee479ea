"""Fuses an add or an activation into the norm before it."""

from collections import Counter
from collections.abc import Container, Sequence

from bnorm.graph.commands import Command


def _joined(norm: Command, following: Command) -> Command | None:
    """One command that does the work of `norm` and `following`, or None if they cannot be fused."""
    between, operands = norm.operands["y"], dict(norm.operands)
    # A mask zeroes the norm's output, and not what follows it.
    if norm.activation is not None or "mask" in operands:
        return None
    if following.op == "add" and "residual" not in operands:
        left, right = following.operands["x"], following.operands["residual"]
        operands["residual"] = right if left == between else left
    elif following.op != "activation":
        return None
    operands["y"] = following.operands["y"]
    joined = norm._replace(operands=operands, activation=following.activation)
    uses = [*operands.values()]
    return joined if all(uses.count(tensor) == 1 for tensor in joined.writes) else None


def fuse(commands: Sequence[Command], kept: Container[str]) -> list[Command]:
    """Returns the commands with each norm joined to the add and activation that read its output.

    The norm moves down to its follower, so no command on the way may write a tensor that the norm
    reads, or use one that it writes. The tensors named in `kept` are still written.
    """
    uses = Counter(tensor.name for command in commands for tensor in command.operands.values())
    fused: dict[int, Command] = {}
    last_write: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for position, command in enumerate(commands):
        for between in command.reads:
            at = last_write.get(between.name, -1)
            if (norm := fused.get(at)) is None or norm.op != "batch_norm":
                continue
            is_only_reader = norm.operands["y"] == between and uses[between.name] == 2
            can_move = all(last_write.get(t.name, -1) <= at for t in norm.reads)
            can_move &= all(last_use[t.name] <= at for t in norm.writes)
            may_fuse = is_only_reader and can_move and between.name not in kept
            if may_fuse and (joined := _joined(norm, command)):
                del fused[at]
                command = joined
                break
        fused[position] = command
        last_write |= {tensor.name: position for tensor in command.writes}
        last_use |= {tensor.name: position for tensor in command.operands.values()}
    return [*fused.values()]
