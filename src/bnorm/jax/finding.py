"""Finds the steps in one jaxpr that the kernels can take. It changes nothing and runs nothing."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from bnorm.core.convolutions import MIN_DEPTHWISE_CHANNELS, Depthwise, Pointwise, Window
from bnorm.jax import paths, primitives, recognizing
from bnorm.jax.norm import NormOperation

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Norm(NamedTuple):
    """One of bnorm's norms, with the add and the activation that join it."""

    equation: JaxprEqn
    indices: tuple[int, ...]
    """The indices of all equations that the step replaces."""
    position: int
    """The one of those at which its operands exist, and none of its results has been read."""
    y: Var
    residual: Var | None = None
    activation: recognizing.Recognized | None = None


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


class _Finder:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._equations: list[JaxprEqn] = jaxpr.eqns
        self._made = {v: i for i, equation in enumerate(jaxpr.eqns) for v in equation.outvars}
        # The indices at which each value is read, ascending. A result is read after the last one.
        self._reads: dict[Var, list[int]] = defaultdict(list)
        for index, atoms in enumerate([*(e.invars for e in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if not isinstance(atom, Literal):
                    self._reads[atom].append(index)
        self._joined_adds: set[int] = set()

    def _first_reader(self, value: Var) -> int | None:
        return next((i for i in self._reads[value] if i < len(self._equations)), None)

    def _with_add(self, norm: Norm) -> Norm:
        index = self._first_reader(norm.y)
        if index is None or len(self._reads[norm.y]) > 1 or index in self._joined_adds:
            return norm
        add, running = self._equations[index], norm.equation.outvars[2:]
        if add.primitive.name != "add":
            return norm
        (residual,) = (atom for atom in add.invars if atom is not norm.y)
        if isinstance(residual, Literal) or residual.aval.update(weak_type=False) != norm.y.aval:
            return norm
        # The norm has to wait for a residual that is made after it, and so do its other results.
        position = index if self._made.get(residual, -1) > norm.position else norm.position
        if any(read <= position for value in running for read in self._reads[value]):
            return norm
        self._joined_adds.add(index)
        self._made |= dict.fromkeys(running, position)
        return Norm(norm.equation, (*norm.indices, index), position, add.outvars[0], residual)

    def _with_activation(self, norm: Norm) -> Norm:
        if (start := self._first_reader(norm.y)) is None:
            return norm
        mapped = norm.equation.params["site"].mapped
        if not (found := recognizing.activation_of(norm.y, self._equations[start:], mapped)):
            return norm
        indices = range(start, start + found.length)
        *hidden, y = norm.y, *(v for i in indices for v in self._equations[i].outvars)
        if any(read not in indices for value in hidden for read in self._reads[value]):
            return norm
        return norm._replace(indices=(*norm.indices, *indices), y=y, activation=found)

    def _reason_alone(self, y: Var) -> str:
        if len(self._equations) in self._reads[y]:
            return "its output is returned"
        names = [recognizing.name_of(self._equations[index]) for index in self._reads[y]]
        return f"its output is read by {' and '.join(names) or 'nothing'}"

    def norm(self, equation: JaxprEqn, index: int) -> Norm | Left:
        site, (y, statistics, *_) = equation.params["site"], equation.outvars
        if site.operation.settings.activation is not None:
            return Left("it has an activation of its own")
        if "mask" in site.primals:
            return Left("its mask would also zero what follows")
        if self._reads[statistics]:
            return Left("it is already differentiated; put fuse inside grad")
        norm = Norm(equation, (index,), index, y)
        norm = self._with_activation(norm if "residual" in site.primals else self._with_add(norm))
        return norm if len(norm.indices) > 1 else Left(self._reason_alone(y))


def kind_of(equation: JaxprEqn) -> str | None:
    """Whether the equation is a "norm" of bnorm's or a "convolution" of XLA's, or None. A
    matrix product counts as a convolution."""
    if equation.primitive is primitives.forward.primitive:
        return "norm" if isinstance(equation.params["site"].operation, NormOperation) else None
    is_convolution = equation.primitive.name in ("conv_general_dilated", "dot_general")
    return "convolution" if is_convolution else None


def norms(jaxpr: Jaxpr) -> dict[int, Norm | Left]:
    """What joins each of the jaxpr's own norms, by its equation's index."""
    finder, equations = _Finder(jaxpr), enumerate(jaxpr.eqns)
    return {i: finder.norm(equation, i) for i, equation in equations if kind_of(equation) == "norm"}
