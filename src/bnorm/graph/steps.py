"""Commands as plans with their operands.

The glue has no kernels of its own: it is a norm with one channel, whose statistics change nothing.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bnorm import backends
from bnorm.core import checks
from bnorm.core.activation import Activation, Function
from bnorm.core.cache import REMEMBERED, Cache
from bnorm.core.dtypes import FLOAT64, Shape, in_plan
from bnorm.core.graph import Node
from bnorm.core.layout import classify
from bnorm.core.plan import OPERANDS, TENSORS, Plan, Program, Step
from bnorm.graph.commands import Command

_CONSTANT = Function("constant", (Node("input", value=0), Node("input", value=1)))
# The fields of `formulas.Statistics`. Adding -0 keeps the sign of every zero.
_IDENTITY = {"mean": 0.0, "mean_low": 0.0, "inv_std": 1.0, "weight": 1.0, "bias": -0.0}

_programs: Cache[tuple[Any, ...], Program] = Cache(REMEMBERED)


class Own(NamedTuple):
    """A float64 array that belongs to the step, and not to the workspace."""

    values: tuple[Any, ...]


class Call(NamedTuple):
    program: Program
    operands: list[Any]
    """In the plan's order, with the name of each array of the workspace."""
    written: list[int]
    """Positions in `operands`."""


def _glue(command: Command) -> tuple[Command, dict[str, Own]]:
    operands, own = (
        dict(command.operands),
        {"statistics": Own(tuple((v,) for v in _IDENTITY.values()))},
    )
    if command.op == "fill":
        operands["x"] = operands["y"]
        command = command._replace(activation=Activation(_CONSTANT, (command.value,)))
    if not command.is_backward:
        own |= {role: Own((_IDENTITY[role],)) for role in ("mean", "inv_std", "bias")}
    if command.op == "scaled_add":
        operands["residual"], own["weight"] = operands["y"], Own((command.value,))
    return command._replace(operands=operands, value=0.0), own


@functools.lru_cache(REMEMBERED)
def _lined_up(shape: Shape, strides: Shape, rank: int) -> Shape:
    moving = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + moving


def lower(command: Command, strides: Mapping[str, Shape], backend: str) -> Call:
    """`strides` has those of every array, in elements."""
    results = [role for role, tensor in command.operands.items() if tensor in command.writes]
    own: dict[str, Own] = {}
    if not command.is_norm:
        command, own = _glue(command)
    step: Step = "backward" if command.is_backward else "forward"
    operands, activation, shape = command.operands, command.activation, command.main.shape or (1,)
    roles = [role for role in OPERANDS[step] if role != "statistics"]
    dtypes = {role: in_plan(operands[role].dtype) for role in roles if role in operands}
    dtypes |= {role: FLOAT64 for role in roles if role in own}
    steps = {
        role: _lined_up(operands[role].shape, strides[operands[role].name], len(shape))
        for role in TENSORS
        if role in operands
    }
    function = activation.function if activation else None
    rule = checks.update_rule(
        command.mode, "mean" in operands, command.unbiased, command.skip_nonfinite
    )
    options = function, *rule, command.accumulate
    key = (
        backend,
        step,
        command.mode,
        shape,
        command.axes,
        *dtypes.items(),
        *steps.items(),
        *options,
    )
    if (program := _programs.get(key)) is None:
        layout = classify(shape, command.axes, tuple(range(len(shape))), steps)
        plan = Plan(step, command.mode, layout, dtypes, *options)
        program = _programs.keep(key, backends.prepare(plan, backend))

    given: dict[str, Any] = {role: tensor.name for role, tensor in operands.items()} | own
    given |= {"eps": command.eps, "momentum": command.value, "scale": 1.0}
    given["constants"] = activation.constants if activation else None
    slots = OPERANDS[step]
    return Call(program, [given.get(role) for role in slots], [slots.index(r) for r in results])


def with_arrays(call: Call, arrays: Mapping[str, Any], make: Any = np.array) -> list[Any]:
    """The operands as the program takes them. `make` turns nested floats into a float64 array."""
    return [
        arrays[o] if type(o) is str else make(o.values) if type(o) is Own else o
        for o in call.operands
    ]
