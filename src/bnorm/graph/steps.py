"""Lowers a tape's commands to programs with their operands.

The glue, which is every command but a norm, has no kernels of its own. It runs as a norm with one
channel, whose statistics change nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bnorm import backends
from bnorm.core import call, options
from bnorm.core.activation import Activation, Function
from bnorm.core.channels import Channels
from bnorm.core.dtypes import FLOAT64, Shape
from bnorm.core.graph import Node
from bnorm.core.plan import LIMITS, OPERANDS, TENSORS, Plan, Program, Step
from bnorm.graph.commands import Command
from bnorm.utilities.cache import REMEMBERED, Cache

_CONSTANT = Function("constant", (Node("input", value=0), Node("input", value=1)))
# The `formulas.Statistics` that change nothing. Adding -0 keeps the sign of every zero.
_IDENTITY = {"mean": 0.0, "mean_low": 0.0, "inv_std": 1.0, "weight": 1.0, "bias": -0.0}

_programs: Cache[tuple[Any, ...], Program] = Cache(REMEMBERED)


class LoweredCommand(NamedTuple):
    program: Program
    operands: list[Any]
    """The operands in the plan's order."""
    written: list[int]
    """The positions in `operands` that the program writes."""


def _glue_as_norm(command: Command) -> tuple[Command, dict[str, list[Any]]]:
    """Gives a glue command a norm's operands. It returns that with the values of the float64 arrays
    that belong to the command, and not to the workspace."""
    operands = dict(command.operands)
    own: dict[str, list[Any]] = {"statistics": [[v] for v in _IDENTITY.values()]}
    if command.op == "fill":
        operands["x"] = operands["y"]
        command = command._replace(activation=Activation(_CONSTANT, (command.value,)))
    if not command.is_backward:
        own |= {role: [_IDENTITY[role]] for role in ("mean", "inv_std", "bias")}
    if command.op == "scaled_add":
        operands["residual"], own["weight"] = operands["y"], [command.value]
    return command._replace(operands=operands, value=0.0), own


def _plan(step: Step, command: Command, specs: dict[str, call.ArraySpec]) -> Plan:
    """Plans a command. A workspace's arrays suit the kernels, so none is copied."""
    parameters = {r.removeprefix("d"): s.shape for r, s in specs.items() if r not in TENSORS}
    shape = specs["x"].shape
    order = tuple(range(len(shape)))
    channels = Channels.of(shape, command.axes, order, {})
    lined_up = dict.fromkeys(parameters, channels.kept)
    updates = step == "forward" and "mean" in parameters
    chosen = (command.options or options.DEFAULT).in_effect(command.mode, updates)
    arranged = call.Arrangement(
        command.mode, shape, command.axes, channels, parameters, lined_up, chosen
    )
    function = command.activation.function if command.activation else None
    plan, _, copies = call.decide(
        step, specs, {}, arranged, activation=function, accumulate=command.accumulate
    )
    assert not copies
    return plan


def lower(
    command: Command,
    arrays: Mapping[str, Any],
    strides: Mapping[str, Shape],
    backend: str,
    make: Callable[[list[Any]], Any],
) -> LoweredCommand:
    """The program and operands of a command. `strides` has every array's strides, in elements, and
    `make` turns nested floats into a float64 array like those."""
    results = [role for role, tensor in command.operands.items() if tensor in command.writes]
    own: dict[str, list[Any]] = {}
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
        program = _programs.keep(key, backends.prepare(_plan(step, command, specs), backend))

    given = {role: arrays[tensor.name] for role, tensor in operands.items()}
    given |= {role: make(values) for role, values in own.items()}
    given |= {"eps": command.eps, "momentum": command.value, "scale": 1.0}
    given["constants"] = activation.constants if activation else None
    given |= zip(LIMITS, chosen.renorm or (), strict=False)
    slots = OPERANDS[step]
    return LoweredCommand(
        program, [given.get(role) for role in slots], [slots.index(r) for r in results]
    )
