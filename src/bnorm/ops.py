"""The primitives that your own activations are written with.

    lambda v: v * ops.sigmoid(1.702 * v)

Beside these, a function may use `+ - * / **`, `abs`, comparisons, and `& | ~` between conditions.
Every primitive also works on numbers and NumPy arrays.
"""

from typing import Any

import numpy as _np

from bnorm.core import term as _term

__all__ = [
    "abs",
    "clip",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "sigmoid",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Selects one of two values, with its derivative. The other value may be infinite or NaN."""
    if isinstance(condition, bool | _np.bool_):
        return if_true if condition else if_false
    return _term.where(condition, if_true, if_false)


def minimum(a: Any, b: Any) -> Any:
    """The smaller value. NaN passes, and at a tie each side takes half of the derivative."""
    return _term.apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger value. NaN passes, and at a tie each side takes half of the derivative."""
    return _term.apply("maximum", a, b)


def clip(v: Any, low: Any, high: Any) -> Any:
    """`v` limited to [low, high]. The derivative at the bounds is 1."""
    return _term.clip(v, low, high)


def abs(v: Any) -> Any:
    """The magnitude. The derivative at 0 is 0."""
    return _term.apply("abs", v)


def sqrt(v: Any) -> Any:
    """The square root."""
    return _term.apply("sqrt", v)


def exp(v: Any) -> Any:
    """`e ** v`."""
    return _term.apply("exp", v)


def expm1(v: Any) -> Any:
    """`exp(v) - 1`, accurate near 0."""
    return _term.apply("expm1", v)


def log(v: Any) -> Any:
    """The natural logarithm."""
    return _term.apply("log", v)


def log1p(v: Any) -> Any:
    """`log(1 + v)`, accurate near 0."""
    return _term.apply("log1p", v)


def tanh(v: Any) -> Any:
    """The hyperbolic tangent."""
    return _term.apply("tanh", v)


def sigmoid(v: Any) -> Any:
    """`1 / (1 + exp(-v))`, without overflow."""
    return _term.apply("sigmoid", v)


def softplus(v: Any) -> Any:
    """`log(1 + exp(v))`, without overflow."""
    return _term.apply("softplus", v)


def erf(v: Any) -> Any:
    """The error function."""
    return _term.apply("erf", v)
