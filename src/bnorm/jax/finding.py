"""Reads a jaxpr: which equations the kernels can take, and what reads each value."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from bnorm.core.convolutions import MIN_DEPTHWISE_CHANNELS, Depthwise, Pointwise, Window
from bnorm.jax import paths, primitives, recognizing
from bnorm.jax.norm import NormOperation

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Convolution(NamedTuple):
    """A convolution or a matrix product that a region can hold."""

    kind: Depthwise | Pointwise
    precision: Any
    of_x: tuple[int, ...]
    of_kernel: tuple[int, ...]
    of_y: tuple[int, ...]
    """These three say where the axes lie, as XLA's dimension numbers do."""


class Left(NamedTuple):
    """A convolution that stays XLA's, or a norm that nothing joins."""

    reason: str


def _product(equation: JaxprEqn) -> Convolution | Left:
    """A dense layer multiplies the last axis of x with a matrix."""
    x, kernel = (atom.aval for atom in equation.invars)
    (of_x, of_kernel), batched = equation.params["dimension_numbers"]
    if any(batched) or of_x != (x.ndim - 1,) or kernel.ndim != 2 or x.ndim not in (2, 3, 4):
        return Left("it is no dense layer")
    axes, outputs = (0, x.ndim - 1, *range(1, x.ndim - 1)), 1 - of_kernel[0]
    kind, precision = Pointwise(kernel.shape[outputs]), equation.params["precision"]
    return Convolution(kind, precision, axes, (outputs, of_kernel[0]), axes)


def _sliding(equation: JaxprEqn) -> Convolution | Left:
    params, (x, kernel) = equation.params, (atom.aval for atom in equation.invars)
    of_x, of_kernel, of_y = map(tuple, params["dimension_numbers"])
    channels, (outputs, _, *sizes) = x.shape[of_x[1]], (kernel.shape[axis] for axis in of_kernel)
    axes = zip(sizes, params["window_strides"], params["rhs_dilation"], strict=True)
    windows = [Window(*map(int, (*a, *p))) for a, p in zip(axes, params["padding"], strict=True)]
    is_pointwise = params["feature_group_count"] == 1 and set(windows) == {Window()}
    reasons = {
        "it is transposed, or the gradient of another": params["batch_group_count"] != 1
        or any(dilation != 1 for dilation in params["lhs_dilation"]),
        f"it slides along {x.ndim - 2} axes": x.ndim not in (3, 4),
    }
    if not is_pointwise:
        reasons |= {
            "it is neither depthwise nor pointwise": params["feature_group_count"] != channels,
            "it has several outputs for each channel": outputs != channels,
            f"it has fewer than {MIN_DEPTHWISE_CHANNELS} channels": channels
            < MIN_DEPTHWISE_CHANNELS,
            "its padding is negative": any(min(pair) < 0 for pair in params["padding"]),
        }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        return Left(reason)
    rows, columns, *_ = *windows, Window()  # A sequence is an image of one column.
    kind = Pointwise(outputs) if is_pointwise else Depthwise((rows, columns))
    return Convolution(kind, params["precision"], of_x, of_kernel, of_y)


def convolution(equation: JaxprEqn) -> Convolution | Left:
    x, kernel, y = (atom.aval for atom in (*equation.invars, *equation.outvars))
    types = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in (x, kernel))
    if reason := paths.reason_when_traced(dict(zip(("x", "kernel"), types, strict=True))):
        return Left(reason)
    if x.dtype.name not in _FLOATS or not x.dtype == kernel.dtype == y.dtype:
        return Left(f"it takes {x.dtype} to {y.dtype}")
    if 0 in (*kernel.shape, *y.shape):
        return Left("its kernel or its output is empty")
    return (_product if equation.primitive.name == "dot_general" else _sliding)(equation)


class Flow:
    """Where the values of some equations are made and read."""

    def __init__(self, equations: Sequence[JaxprEqn], results: Sequence[Any]) -> None:
        self.maker = {v: equation for equation in equations for v in equation.outvars}
        # None stands for the caller, which reads the results.
        self.readers: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        for reader, atoms in (*((e, e.invars) for e in equations), (None, results)):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.readers[atom].append(reader)
        self.joined_adds: set[JaxprEqn] = set()
        self._equations = equations

    def is_read_once(self, atom: Any) -> bool:
        return isinstance(atom, Var) and len(self.readers[atom]) == 1

    def only_reader(self, value: Var, name: str) -> tuple[JaxprEqn | None, Any]:
        """The binary primitive of that name and its other operand, if it alone reads the value and
        keeps its dtype."""
        reader = self.readers[value][0] if self.is_read_once(value) else None
        if reader is None or reader.primitive.name != name:
            return None, None
        (other,) = (atom for atom in reader.invars if atom is not value)
        return (reader, other) if reader.outvars[0].aval.dtype == value.aval.dtype else (None, None)

    def activation(self, value: Var, mapped: int) -> recognizing.Recognized | None:
        """The activation that alone reads the value, if nothing else reads its inner values."""
        if (first := next(iter(self.readers[value]), None)) is None:
            return None
        after = self._equations[self._equations.index(first) :]
        for found in recognizing.activations_of(value, after, mapped):
            *hidden, _ = value, *(v for equation in found.equations for v in equation.outvars)
            if all(reader in found.equations for v in hidden for reader in self.readers[v]):
                return found
        return None


def kind_of(equation: JaxprEqn) -> str | None:
    """Whether the equation is a "norm" of bnorm's or a "convolution" of XLA's, or None. A
    matrix product counts as a convolution."""
    if equation.primitive is primitives.forward.primitive:
        return "norm" if isinstance(equation.params["site"].operation, NormOperation) else None
    is_convolution = equation.primitive.name in ("conv_general_dilated", "dot_general")
    return "convolution" if is_convolution else None
