"""Finds the steps in one jaxpr that the kernels can take. It changes nothing and runs nothing."""

from collections import defaultdict
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from bnorm.core.depthwise import MIN_CHANNELS, Window
from bnorm.jax import paths, primitives, recognizing
from bnorm.jax.convolution import ConvolutionOperation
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
    """A depthwise convolution."""

    equation: JaxprEqn
    operation: ConvolutionOperation


class Left(NamedTuple):
    """A convolution that stays XLA's, or a norm that nothing joins."""

    reason: str


def _reason_against_convolution(equation: JaxprEqn) -> str | None:
    x, kernel, y = (atom.aval for atom in (*equation.invars, *equation.outvars))
    params = equation.params
    of_x, _, of_y = params["dimension_numbers"]
    types = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in (x, kernel))
    if reason := paths.reason_when_traced(dict(zip(("x", "kernel"), types, strict=True))):
        return reason
    channels = x.shape[of_x[1]]
    reasons = {
        "it is transposed, or the gradient of another": params["batch_group_count"] != 1
        or any(dilation != 1 for dilation in params["lhs_dilation"]),
        "it is not depthwise": params["feature_group_count"] != channels,
        "it has several outputs for each channel": y.shape[of_y[1]] != channels,
        f"it has fewer than {MIN_CHANNELS} channels": channels < MIN_CHANNELS,
        f"it slides along {x.ndim - 2} axes": x.ndim not in (3, 4),
        f"it takes {x.dtype} to {y.dtype}": x.dtype.name not in _FLOATS
        or not x.dtype == kernel.dtype == y.dtype,
        "its padding is negative": any(min(pair) < 0 for pair in params["padding"]),
        "its kernel or its output is empty": 0 in (*kernel.shape, *y.shape),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _convolution(equation: JaxprEqn) -> Convolution | Left:
    if reason := _reason_against_convolution(equation):
        return Left(reason)
    params = equation.params
    of_x, of_kernel, _ = params["dimension_numbers"]
    sizes = [equation.invars[1].aval.shape[axis] for axis in of_kernel[2:]]
    axes = zip(sizes, params["window_strides"], params["rhs_dilation"], strict=True)
    windows = [Window(*map(int, (*a, *p))) for a, p in zip(axes, params["padding"], strict=True)]
    rows, columns, *_ = *windows, Window()  # A sequence is an image of one column.
    operation = ConvolutionOperation((rows, columns), of_x[1] != 1, params["precision"])
    return Convolution(equation, operation)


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
    """Whether the equation is a "norm" of bnorm's or a "convolution" of XLA's, or None."""
    if equation.primitive is primitives.forward.primitive:
        return "norm" if isinstance(equation.params["site"].operation, NormOperation) else None
    return "convolution" if equation.primitive.name == "conv_general_dilated" else None


def steps(jaxpr: Jaxpr) -> dict[int, Norm | Convolution | Left]:
    """What becomes of each of the jaxpr's own norms and convolutions, by its equation's index."""
    finder = _Finder(jaxpr)
    return {
        index: finder.norm(equation, index) if kind == "norm" else _convolution(equation)
        for index, equation in enumerate(jaxpr.eqns)
        if (kind := kind_of(equation))
    }
