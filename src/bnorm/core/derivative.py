"""Differentiates a recorded graph, by carrying each derivative forward beside its value.

Forward mode lets `where` select a derivative, so an infinity or NaN in the branch not taken never
reaches the result. At kinks the derivatives follow PyTorch's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from bnorm.core.graph import Graph, record, replay, without_nan_guard
from bnorm.core.term import COMPARISONS, CONNECTIVES, Term, apply, where


def _sigmoid_slope(v: Any) -> Any:
    # s * (1 - s) would round to 0 long before the slope does.
    return apply("sigmoid", abs(v)) * apply("sigmoid", -abs(v))


def _share_if_larger(a: Any, b: Any, t: Any) -> Any:
    """The share of the tangent `t` that `a` passes to `maximum(a, b)`: half at a tie."""
    return where(a < b, 0.0, where(a == b, t * 0.5, t))


def _divide_tangent(t: Any, divisor: Any) -> Any:
    """`t / divisor`, except that a tangent of 0 stays 0 at a pole, as in `sqrt(maximum(v, 0))`."""
    if isinstance(divisor, float):
        return t / divisor
    return t / where((t == 0) & (divisor == 0), 1.0, divisor)


# For each primitive, one rule per operand: (tangent, result, *operands) -> its contribution.
_RULES: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (
        lambda t, y, a, b: _divide_tangent(t, b),
        lambda t, y, a, b: _divide_tangent(t, b) * where((t == 0) & (b == 0), 0.0, -y),
    ),
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: t * a, lambda t, y, a, b, c: t),
    "maximum": (
        lambda t, y, a, b: _share_if_larger(a, b, t),
        lambda t, y, a, b: _share_if_larger(b, a, t),
    ),
    "minimum": (
        lambda t, y, a, b: _share_if_larger(b, a, t),
        lambda t, y, a, b: _share_if_larger(a, b, t),
    ),
    "neg": (lambda t, y, v: -t,),
    "abs": (lambda t, y, v: where(v == 0, 0.0, where(v < 0, -t, t)),),
    "sqrt": (lambda t, y, v: _divide_tangent(t, y + y),),
    "exp": (lambda t, y, v: t * y,),
    "expm1": (lambda t, y, v: t * apply("exp", v),),
    "log": (lambda t, y, v: _divide_tangent(t, v),),
    "log1p": (lambda t, y, v: _divide_tangent(t, 1 + v),),
    "tanh": (lambda t, y, v: t * (4 * _sigmoid_slope(v * 2)),),
    "sigmoid": (lambda t, y, v: t * _sigmoid_slope(v),),
    "softplus": (lambda t, y, v: t * apply("sigmoid", v),),
    "erf": (lambda t, y, v: t * (2 / math.sqrt(math.pi) * apply("exp", -abs(v * v))),),
}


class _Dual(Term):
    """A value and its tangent, which is None where the value is constant."""

    __slots__ = ("tangent", "value")

    def __init__(self, value: Any, tangent: Any = None) -> None:
        self.value = value
        self.tangent = tangent

    def primitive(self, op: str, *operands: Any) -> Self:
        duals = [o if isinstance(o, _Dual) else _Dual(o) for o in operands]
        values = [dual.value for dual in duals]
        result = apply(op, *values)
        if op in COMPARISONS or op in CONNECTIVES or all(d.tangent is None for d in duals):
            return type(self)(result)
        if op == "where":
            sides = [0.0 if dual.tangent is None else dual.tangent for dual in duals[1:]]
            return type(self)(result, where(values[0], *sides))
        first, *others = (
            rule(dual.tangent, result, *values)
            for rule, dual in zip(_RULES[op], duals, strict=True)
            if dual.tangent is not None
        )
        return type(self)(result, sum(others, first))


def clamped(v: Any, low: Any, high: Any) -> Any:
    """`v` within its limits. NaN fails both comparisons and passes, but its gradient does not."""
    return where(v <= low, low, where(v >= high, high, v))


def _inside(v: Any, low: Any, high: Any) -> Any:
    return where((v > low) & (v < high), v, 0.0)


# The graphs of `clamped`, each with one that has its slope and gives NaN none, as PyTorch does.
_FOR_SLOPES = {
    record(clamped, 3)[0]: record(_inside, 3)[0],
    record(lambda v: clamped(v, 0, 6), 1)[0]: record(lambda v: _inside(v, 0, 6), 1)[0],
}


def for_slope(graph: Graph) -> Graph:
    """The graph to differentiate in the place of this one. The two differ only at NaN."""
    # The NaN guard's slope of 1 would hide a NaN that the formula's own derivative shows.
    return _FOR_SLOPES.get(graph) or without_nan_guard(graph)


def chain(graph: Graph, inputs: Sequence[Any], factor: Any) -> Any:
    """`factor` times the derivative of `graph` by its first input, on which it must depend."""
    duals = [_Dual(inputs[0], factor), *map(_Dual, inputs[1:])]
    tangent = replay(for_slope(graph), duals).tangent
    return replay(graph, duals).tangent if tangent is None else tangent
