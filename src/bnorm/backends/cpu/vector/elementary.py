"""Transcendental functions in plain vector arithmetic, where LLVM would call a scalar library.

Each keeps its relative accuracy near 0 and passes NaN. Their polynomials are fitted when a kernel
is built, from the functions written here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bnorm.backends.cpu.vector.types import same_size_integer
from bnorm.core.dtypes import FLOAT32
from bnorm.core.term import fma, where

if TYPE_CHECKING:
    from bnorm.backends.cpu.vector.value import Value

_LN2 = math.log(2)
# A leading part of ln 2 with so few bits that its product with any exponent is exact, and the rest.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4

# erf is 1 in float64 from here on. The bend makes its remainder nearly polynomial.
_ERF_SATURATES = 6.0
_ERF_BEND = 2.5


class _Fit(NamedTuple):
    function: Callable[[float], float]
    low: float
    high: float
    degree32: int
    degree64: int

    def __call__(self, v: Value) -> Value:
        *lower, highest = _coefficients(
            self, self.degree32 if v.dtype == FLOAT32 else self.degree64
        )
        result = v.b.value(highest, v.dtype, v.lanes)
        for coefficient in reversed(lower):
            result = fma(result, v, coefficient)
        return result


@functools.cache
def _coefficients(fit: _Fit, degree: int) -> list[float]:
    from numpy.polynomial import Chebyshev, Polynomial

    series = Chebyshev.interpolate(np.vectorize(fit.function), degree, (fit.low, fit.high))
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def _erf_remainder(s: float) -> float:
    a = _ERF_BEND * s / (1 - s)
    # Two forms of one difference, each where it does not cancel.
    rest = math.erf(a) + math.expm1(-a * a) if a < 1 else math.exp(-a * a) - math.erfc(a)
    return rest * math.exp(a * a) / s


# (exp(r) - 1 - r) / r**2
_EXP = _Fit(lambda r: sum(r**k / math.factorial(k + 2) for k in range(20)), -0.35, 0.35, 4, 9)
# (2 atanh(s) - 2 s) / s**3, in s**2
_LOG = _Fit(lambda s2: sum(2 * s2**k / (2 * k + 3) for k in range(20)), 0, 0.03, 2, 6)
# (1 - erfc(a) exp(a**2)) / s, in s = a / (a + bend)
_ERF = _Fit(_erf_remainder, 0, _ERF_SATURATES / (_ERF_SATURATES + _ERF_BEND), 7, 16)


def _exponent_bias(v: Value) -> int:
    return int(np.finfo(v.dtype).maxexp) - 1


def _split_exp(v: Value) -> tuple[Value, Value]:
    """`scale` and `rest` with `exp(v) = scale * (1 + rest)`, for a `v` that does not overflow.

    Where the result would be subnormal, `scale` is 0.
    """
    bits, bias = int(np.finfo(v.dtype).nmant), _exponent_bias(v)
    v = where(v < -bias * _LN2, -bias * _LN2, v)
    # At this magnitude adding rounds to a whole number, and leaves the biased exponent in the
    # lowest bits.
    rounder = 1.5 * 2**bits + bias
    shifted = fma(v, 1 / _LN2, rounder)
    exponent = shifted - rounder
    r = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, v))
    scale = (shifted.view(same_size_integer(v.dtype)) << bits).view(v.dtype)
    return scale, fma(r * r, _EXP(r), r)


def _finite_exp(v: Value) -> Value:
    scale, rest = _split_exp(v)
    return fma(scale, rest, scale)


def _finite_expm1(v: Value) -> Value:
    scale, rest = _split_exp(v)
    return fma(scale, rest, scale - 1)


def _overflowing(function: Callable[[Value], Value], v: Value) -> Value:
    return where(v > (_exponent_bias(v) + 0.499) * _LN2, math.inf, function(v))


def _exp(v: Value) -> Value:
    return _overflowing(_finite_exp, v)


def _expm1(v: Value) -> Value:
    return _overflowing(_finite_expm1, v)


def _log(v: Value) -> Value:
    info, integer = np.finfo(v.dtype), same_size_integer(v.dtype)
    bits, bias = int(info.nmant), _exponent_bias(v)
    subnormal = v < float(info.smallest_normal)
    normal = where(subnormal, v * 2.0**bits, v)
    # v = m * 2**exponent with m between sqrt(1/2) and sqrt(2).
    one, root_half = (int(np.array(c, v.dtype).view(integer)) for c in (1, 0.5**0.5))
    shifted = normal.view(integer) + (one - root_half)
    m = ((shifted & (2**bits - 1)) + root_half).view(v.dtype)
    exponent = ((shifted >> bits) - bias).to(v.dtype)
    exponent = where(subnormal, exponent - bits, exponent)
    s = (m - 1) / (m + 1)
    result = fma(exponent, _LN2, s * fma(s * s, _LOG(s * s), 2))
    special = where(v == 0, -math.inf, where(v < 0, math.nan, v))
    return where((v > 0) & (v < math.inf), result, special)


def _log1p(v: Value) -> Value:
    total = 1 + v
    rounded_away = (v - (total - 1)) / total
    return _log(total) + where((total > 0) & (total < math.inf), rounded_away, 0.0)


def _sigmoid(v: Value) -> Value:
    e = _finite_exp(-abs(v))
    larger = 1 / (1 + e)
    return where(v < 0, e * larger, larger)


def _tanh(v: Value) -> Value:
    m = _finite_expm1(-abs(v * 2))
    return (m / (2 + m)).with_sign_of(v)


def _softplus(v: Value) -> Value:
    return where(v < 0, 0.0, v) + _log1p(_finite_exp(-abs(v)))


def _erf(v: Value) -> Value:
    a = where(abs(v) > _ERF_SATURATES, _ERF_SATURATES, abs(v))
    s = a / (a + _ERF_BEND)
    exponent = -abs(v * v)
    tail = fma(_finite_exp(exponent) * s, _ERF(s), -_finite_expm1(exponent))
    return tail.with_sign_of(v)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "softplus": _softplus,
    "erf": _erf,
}
