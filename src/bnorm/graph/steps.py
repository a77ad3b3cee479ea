"""Lowers a tape's commands to programs with their operands.

The glue, which is every command but a norm, has no kernels of its own. It runs as a norm with one
channel, whose statistics change nothing.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bnorm import backends
from bnorm.core import call, options
from bnorm.core.activation import Activation, Function
from bnorm.core.channels import Channels
from bnorm.core.dtypes import FLOAT64, Shape
from bnorm.core.graph import Node
from bnorm.core.plan import LIMITS, OPERANDS, TENSORS, Program, Step
from bnorm.graph.commands import Command
from bnorm.utilities.cache import REMEMBERED, Cache

_CONSTANT = Function("constant", (Node("input", value=0), Node("input", value=1)))
# The `formulas.Statistics` that change nothing. Adding -0 keeps the sign of every zero.
_IDENTITY = {"mean": 0.0, "mean_low": 0.0, "inv_std": 1.0, "weight": 1.0, "bias": -0.0}

_programs: Cache[tuple[Any, ...], Program] = Cache(REMEMBERED)


class Own(NamedTuple):
    """A float64 array that belongs to the step, and not to the workspace."""

    values: tuple[Any, ...]


class LoweredCommand(NamedTuple):
    program: Program
    operands: list[Any]
    """The operands in the plan's order. An array of the workspace appears as its name."""
    written: list[int]
    """The positions in `operands` that the program writes."""


def _glue_as_norm(command: Command) -> tuple[Command, dict[str, Own]]:
    """Gives a glue command a norm's operands, and returns it with the arrays that it owns."""
    operands = dict(command.operands)
    own = {"statistics": Own(tuple((v,) for v in _IDENTITY.values()))}
    if command.op == "fill":
        operands["x"] = operands["y"]
        command = command._replace(activation=Activation(_CONSTANT, (command.value,)))
    if not command.is_backward:
        own |= {role: Own((_IDENTITY[role],)) for role in ("mean", "inv_std", "bias")}
    if command.op == "scaled_add":
        operands["residual"], own["weight"] = operands["y"], Own((command.value,))
    return command._replace(operands=operands, value=0.0), own


def _program(
    step: Step,
    command: Command,
    specs: dict[str, call.ArraySpec],
    parameters: dict[str, Shape],
    backend: str,
) -> Program:
    """Plans and prepares a command. A workspace's arrays suit the kernels, so none is copied."""
    shape = specs["x"].shape
    order = tuple(range(len(shape)))
    channels = Channels.of(shape, command.axes, order, {})
    lined_up = dict.fromkeys(parameters, channels.kept)
    updates = step == "forward" and "mean" in parameters
    chosen = (command.options or options.DEFAULT).in_effect(command.mode, updates)
    arranged = call.Arrangement(
        command.mode, shape, command.axes, channels, parameters, lined_up, chosen
    )
    plan, _, copies = call.decide(
        step,
        specs,
        {},
        arranged,
        activation=command.activation.function if command.activation else None,
        accumulate=command.accumulate,
    )
    assert not copies
    return backends.prepare(plan, backend)


def lower(command: Command, strides: Mapping[str, Shape], backend: str) -> LoweredCommand:
    """The program and operands of a command. `strides` has every array's strides, in elements."""
    results = [role for role, tensor in command.operands.items() if tensor in command.writes]
    own: dict[str, Own] = {}
    if not command.is_norm:
        command, own = _glue_as_norm(command)
    step: Step = "backward" if command.is_backward else "forward"
    operands, activation = command.operands, command.activation
    specs = {role: call.ArraySpec.dense((1,), FLOAT64) for role in own if role != "statistics"}
    for role, tensor in operands.items():
        if role != "statistics":
            steps = strides[tensor.name] if tensor.shape else (1,)
            specs[role] = call.ArraySpec(tensor.shape or (1,), steps, tensor.dtype)
    function = activation and activation.function
    chosen = command.options or options.DEFAULT
    choices = command.mode, command.axes, function, chosen.without_limits(), command.accumulate
    key = backend, step, *choices, *specs.items()
    if (program := _programs.get(key)) is None:
        parameters = {r.removeprefix("d"): s.shape for r, s in specs.items() if r not in TENSORS}
        program = _programs.keep(key, _program(step, command, specs, parameters, backend))

    given: dict[str, Any] = {role: tensor.name for role, tensor in operands.items()} | own
    given |= {"eps": command.eps, "momentum": command.value, "scale": 1.0}
    given["constants"] = activation.constants if activation else None
    given |= zip(LIMITS, chosen.renorm or (), strict=False)
    slots = OPERANDS[step]
    return LoweredCommand(
        program, [given.get(role) for role in slots], [slots.index(r) for r in results]
    )


def with_arrays(
    lowered: LoweredCommand, arrays: Mapping[str, Any], make: Any = np.array
) -> list[Any]:
    """The operands as the program takes them. `make` turns nested floats into a float64 array."""
    return [
        arrays[o] if type(o) is str else make(o.values) if type(o) is Own else o
        for o in lowered.operands
    ]
