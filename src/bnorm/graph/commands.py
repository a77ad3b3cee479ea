"""What a tape holds, and the checks that all of it passes, whether recorded or loaded."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bnorm.core import call, checks, dtypes
from bnorm.core.activation import Activation
from bnorm.core.dtypes import BOOL, FLOAT64, DType, Shape, is_float
from bnorm.core.options import DEFAULT, Mode, Options
from bnorm.core.plan import PARAMETER_GRADIENTS, PARAMETERS, TENSORS

MAX_NAME_BYTES = 1024
MAX_ELEMENTS = 2**40
GRAD = "/grad"


@dataclass(frozen=True, slots=True)
class Tensor:
    """The name of an array in a workspace, with its shape and dtype. Any tape can use it."""

    name: str
    shape: Shape
    dtype: DType
    initial: float | None = field(default=None, compare=False)
    """The value that a workspace fills the array with. With None the array starts at 0, and a tape
    that reads it will not add it to a workspace unasked."""

    def __post_init__(self) -> None:
        name = self.name
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}, but must be a string")
        # Names reach terminals, and safetensors keeps one for itself.
        if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
            raise ValueError(
                f"name is {name[:50]!r}, but must be 1 to {MAX_NAME_BYTES} printable bytes"
            )
        if name == "__metadata__":
            raise ValueError(f"name is {name!r}, which is reserved")
        object.__setattr__(self, "shape", checks.integers("shape", self.shape))
        object.__setattr__(self, "dtype", dtypes.named(self.dtype))
        if self.initial is not None:
            object.__setattr__(self, "initial", checks.finite("initial", self.initial))
        if len(self.shape) > checks.MAX_RANK or min(self.shape, default=0) < 0:
            raise ValueError(
                f"{name} has shape {self.shape}, but needs up to {checks.MAX_RANK} sizes from 0 on"
            )
        if math.prod(max(size, 1) for size in self.shape) > MAX_ELEMENTS:
            raise ValueError(f"{name} has shape {self.shape}, which is more than 2**40 elements")
        if not (self.dtype == BOOL or (is_float(self.dtype) and self.dtype.isnative)):
            raise TypeError(f"{name} has dtype {self.dtype}, but must hold native floats or bool")
        with np.errstate(over="ignore"):
            if self.initial and np.isinf(self.dtype.type(self.initial)):
                raise ValueError(f"initial is {self.initial}, which is beyond {self.dtype}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, name: str, initial: float | None = None) -> "Tensor":
        """Another tensor of the same shape and dtype."""
        return Tensor(name, self.shape, self.dtype, initial)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class _Roles(NamedTuple):
    """The operands that a command needs and those that it may have, named as in `core.plan`."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


GRADIENTS = ("dx", "dresidual", *PARAMETER_GRADIENTS)
RUNNING = ("mean", "var", "count")
OPS = {
    "batch_norm": _Roles(("x", "y", "statistics"), ("mask", "residual", *PARAMETERS, "count")),
    "activation": _Roles(("x", "y")),
    "add": _Roles(("x", "residual", "y")),
    "fill": _Roles(("y",)),
    "copy": _Roles(("x", "y")),
    "scaled_add": _Roles(("x", "y")),
    "batch_norm_backward": _Roles(("x", "dy", "statistics"), ("mask", "residual", *GRADIENTS)),
    "activation_backward": _Roles(("x", "dy", "dx")),
}
# The fields of a `Command` that each op may set, beside `activation` and `accumulate`.
_OPTIONS = {
    "batch_norm": ("value", "mode", "axes", "eps", "options"),
    "batch_norm_backward": ("mode", "axes", "options"),
    "fill": ("value",),
    "scaled_add": ("value",),
}


class Command(NamedTuple):
    op: str
    operands: Mapping[str, Tensor]
    """The tensors by their role, which is an operand's name in `core.plan`."""
    activation: Activation | None = None
    value: float = 0.0
    """A norm's momentum, the value of a fill, or the scale of a scaled add."""
    mode: Mode = "given"
    axes: tuple[int, ...] = ()
    eps: float = 0.0
    options: Options | None = None
    """A norm's options. A backward command keeps those that change it, or None if none do."""
    accumulate: frozenset[str] = frozenset()

    @property
    def options_for_backward(self) -> Options | None:
        chosen = (self.options or DEFAULT).in_effect(self.mode, False).for_backward()
        return None if chosen == DEFAULT else chosen

    @property
    def is_norm(self) -> bool:
        return self.op.startswith("batch_norm")

    @property
    def is_backward(self) -> bool:
        return self.op.endswith("_backward")

    def _updates(self, role: str) -> bool:
        if self.op == "batch_norm":
            return role in RUNNING and self.mode != "given"
        return role in self.accumulate or (self.op, role) == ("scaled_add", "y")

    def _produces(self, role: str) -> bool:
        return role in (GRADIENTS if self.is_backward else ("y", "statistics"))

    @property
    def results(self) -> dict[str, Tensor]:
        """The tensors that the command is run for, by role. Statistics are not among them."""
        return {r: t for r, t in self.operands.items() if self._produces(r) and r != "statistics"}

    @property
    def reads(self) -> list[Tensor]:
        return [t for r, t in self.operands.items() if self._updates(r) or not self._produces(r)]

    @property
    def writes(self) -> list[Tensor]:
        return [t for r, t in self.operands.items() if self._updates(r) or self._produces(r)]

    @property
    def vectors(self) -> list[Tensor]:
        """The per-channel operands, which kernels take only as dense arrays."""
        return [t for role, t in self.operands.items() if role not in TENSORS]

    @property
    def main(self) -> Tensor:
        """The tensor that gives the command its shape and arithmetic."""
        return self.operands["y" if self.op == "fill" else "x"]


def first_reads(commands: Iterable[Command]) -> list[Tensor]:
    """The tensors that are read before anything writes them."""
    written: set[Tensor] = set()
    found: dict[Tensor, None] = {}
    for command in commands:
        found |= {tensor: None for tensor in command.reads if tensor not in written}
        written.update(command.writes)
    return list(found)


def names_in(commands: Iterable[Command]) -> set[str]:
    return {tensor.name for command in commands for tensor in command.operands.values()}


def statistics_of(
    name: str, x: Tensor, axes: tuple[int, ...], mode: Mode, chosen: Options
) -> Tensor:
    """Declares the tensor in which a norm of `x` saves its statistics."""
    parameters = {"mean": tuple(x.shape[a] for a in axes)}
    arranged = call.arrange(mode, x.shape, axes, tuple(range(len(x.shape))), parameters, chosen)
    return Tensor(name, arranged.statistics_shape, FLOAT64)


def _label(role: str, tensor: Tensor) -> str:
    return f"{role} ({tensor.name})"


def _check_norm(command: Command) -> None:
    operands, x, mode = command.operands, command.main, command.mode
    axes = checks.channel_axes(command.axes, x.shape)
    if axes != command.axes:
        raise ValueError(f"axis is {command.axes}, but a tape counts axes from 0")
    checks.eps(command.eps)
    checks.momentum(command.value)
    chosen = (command.options or DEFAULT).validated()
    if command.is_backward and command.options != command.options_for_backward:
        raise ValueError(f"{command.op} takes no options but those that change it")
    channels = tuple(x.shape[a] for a in axes)
    for role, tensor in operands.items():
        if role == "statistics":
            if tensor != statistics_of(tensor.name, x, axes, mode, chosen):
                raise ValueError(f"{tensor} cannot hold the statistics of {x}")
        elif role not in TENSORS:
            label = _label(role, tensor)
            checks.same_shape(label, tensor.shape, f"the channel axis of {x.name}", channels)
    if "mask" in operands:
        checks.mask_shape(operands["mask"].shape, x.shape, axes)
    elif mode == "batch":
        checks.enough_to_train(x.shape, axes, chosen.ghost)
    if not command.is_backward:
        checks.statistics({role: t.dtype for role, t in operands.items()}, mode)
        chosen.check_running_statistics(mode == "given" or "mean" in operands)
    elif mode != "given" and not {"dmean", "dvar", "dinv_std"}.isdisjoint(operands):
        raise ValueError("only given statistics have gradients")


def _check_tensors(command: Command) -> None:
    operands, main = command.operands, command.main
    for role, tensor in operands.items():
        label = _label(role, tensor)
        if (tensor.dtype == BOOL) != (role == "mask"):
            expected = "bool" if role == "mask" else "floats"
            raise TypeError(f"{label} has dtype {tensor.dtype}, but must hold {expected}")
        if role in TENSORS and role != "mask":
            checks.same_shape(label, tensor.shape, main.name, main.shape)
            like = operands.get("residual") if role == "dresidual" else main
            if like is None:
                raise ValueError(f"{label} is given without a residual")
            if tensor.dtype != like.dtype and not (command.is_norm and role == "residual"):
                raise TypeError(f"{label} has dtype {tensor.dtype}, but {like.name} {like.dtype}")
    names = [tensor.name for tensor in operands.values()]
    for tensor in command.writes:
        if names.count(tensor.name) > 1:
            raise ValueError(f"{tensor.name} is written by {command.op}, and cannot be used twice")


def check(command: Command) -> None:
    """Checks all that the kernels take for granted of a command."""
    (needed, optional), op = OPS[command.op], command.op
    if not {*needed} <= command.operands.keys() <= {*needed, *optional}:
        raise ValueError(f"{op} has {', '.join(command.operands)}, but needs {', '.join(needed)}")
    if not command.accumulate <= command.operands.keys() & GRADIENTS:
        raise ValueError(f"{op} accumulates what is not one of its gradients")
    _check_tensors(command)
    (checks.finite if op == "scaled_add" else checks.number)("the value or scale", command.value)
    allowed = *_OPTIONS.get(op, ()), "activation", "accumulate"
    for option, default in Command._field_defaults.items():
        if option not in allowed and getattr(command, option) != default:
            raise ValueError(f"{op} takes no {option}")
    if command.is_norm:
        _check_norm(command)
    elif (command.activation is None) == op.startswith("activation"):
        fault = "has no" if command.activation is None else "takes no"
        raise ValueError(f"{op} {fault} activation")
