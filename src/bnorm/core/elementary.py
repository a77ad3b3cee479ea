"""Primitives in terms of simpler ones, for the back ends that have no such instruction.

Each keeps its relative accuracy near 0 and passes NaN. Most polynomials are fitted when a kernel
is built, from the functions written here.
"""

# mypy does not see that `!=` on a type variable bound to Term gives a Term.
# mypy: disable-error-code="comparison-overlap"

import functools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import numpy as np

from bnorm.core.term import T, clip, fma, magnitude, where

# erf is 1 in float64 from here on.
_ERF_SATURATES = 6.0
# With this bend in the variable of the fit `_ERF`, erf's remainder is nearly polynomial.
_ERF_BEND = 2.5
# The series for exp holds up to this magnitude, which is a little more than half of ln 2.
EXP_SERIES_UP_TO = 0.35


# In float32 erf is 1 from here on, and before that v P(v**2) / Q(v**2). P and Q were fitted for the
# least relative error, 2.5e-8, by reweighted least squares.
_ERF32_SATURATES = 4.0
_ERF32_P = (1.12837914, 0.193546311, 0.0531019178, 0.00388340051, 0.000284567689, 1.98677894e-6)
_ERF32_Q = (1.0, 0.504858507, 0.115350523, 0.0152073623, 0.0011855859, 3.74202343e-5)


def _polynomial(coefficients: Sequence[float], v: T) -> T:
    *lower, second, highest = coefficients
    result = fma(v, highest, second)
    for coefficient in reversed(lower):
        result = fma(result, v, coefficient)
    return result


class _Fit(NamedTuple):
    """A polynomial that approximates `function` between `low` and `high`."""

    function: Callable[[float], float]
    low: float
    high: float

    def __call__(self, v: T, degree: int) -> T:
        return _polynomial(_coefficients(self, degree), v)


@functools.cache
def _coefficients(fit: _Fit, degree: int) -> list[float]:
    from numpy.polynomial import Chebyshev, Polynomial

    series = Chebyshev.interpolate(np.vectorize(fit.function), degree, (fit.low, fit.high))
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def _exp_remainder(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(20))


def _erf_remainder(s: float) -> float:
    a = _ERF_BEND * s / (1 - s)
    # Two forms of one difference, each where it does not cancel.
    rest = math.erf(a) + math.expm1(-a * a) if a < 1 else math.exp(-a * a) - math.erfc(a)
    return rest * math.exp(a * a) / s


# (exp(r) - 1 - r) / r**2
_EXP = _Fit(_exp_remainder, -EXP_SERIES_UP_TO, EXP_SERIES_UP_TO)
# (2 atanh(s) - 2 s) / s**3, in s**2
_LOG = _Fit(lambda s2: sum(2 * s2**k / (2 * k + 3) for k in range(20)), 0, 0.03)
# (1 - erfc(a) exp(a**2)) / s, in s = a / (a + bend)
_ERF = _Fit(_erf_remainder, 0, _ERF_SATURATES / (_ERF_SATURATES + _ERF_BEND))


def expm1_near_zero(r: T, wide: bool) -> T:
    return fma(r * r, _EXP(r, 9 if wide else 4), r)


def exp_as_ratio(r: T, wide: bool) -> tuple[T, T]:
    """The numerator and denominator of `exp(r)` after Padé, up to `EXP_SERIES_UP_TO`."""
    n = 6 if wide else 3
    terms = [math.comb(n, k) / math.perm(2 * n, k) for k in range(n + 1)]
    even, odd = (_polynomial(terms[first::2], r * r) for first in (0, 1))
    return fma(r, odd, even), fma(-r, odd, even)


def log_near_one(s: T, wide: bool) -> T:
    """`log(m)` from `s = (m - 1) / (m + 1)`, for an `m` between sqrt(1/2) and sqrt(2)."""
    return s * fma(s * s, _LOG(s * s, 6 if wide else 2), 2)


def extreme(op: str, a: T, b: T) -> T:
    """The minimum or the maximum of `a` and `b`, as `op` says. NaN passes."""
    return where((a < b if op == "minimum" else a > b) | (a != a), a, b)


class Elementary(Generic[T]):
    """Builds primitives from a term's own `exp` and `log`, each in the method of its name.

    A back end overrides the helpers where it can do them better. `wide` means float64 terms.
    """

    def __init__(self, wide: bool) -> None:
        self.wide = wide

    def falling_exp(self, v: T) -> T:
        """`exp(v)` for a `v` that is not positive."""
        return v.primitive("exp", v)

    def falling_expm1(self, v: T) -> T:
        return self.expm1(v)

    def with_sign(self, size: T, of: T) -> T:
        """The magnitude of `size` with the sign of `of`."""
        return where(of < 0, -magnitude(size), magnitude(size))

    def expm1(self, v: T) -> T:
        return where(
            magnitude(v) < EXP_SERIES_UP_TO,
            expm1_near_zero(v, self.wide),
            v.primitive("exp", v) - 1,
        )

    def log1p(self, v: T) -> T:
        series = log_near_one(v / (2 + v), self.wide)
        return where((v > 0.5**0.5 - 1) & (v < 2**0.5 - 1), series, v.primitive("log", 1 + v))

    def sigmoid(self, v: T) -> T:
        e = self.falling_exp(-magnitude(v))
        larger = 1 / (1 + e)
        return where(v < 0, e * larger, larger)

    def tanh(self, v: T) -> T:
        m = self.falling_expm1(-magnitude(v * 2))
        return self.with_sign(m / (2 + m), v)

    def softplus(self, v: T) -> T:
        return where(v < 0, 0.0, v) + self.log1p(self.falling_exp(-magnitude(v)))

    def erf(self, v: T) -> T:
        if not self.wide:
            # Beyond the fit, the ratio is held and `near` only grows.
            square = where(v * v > _ERF32_SATURATES**2, _ERF32_SATURATES**2, v * v)
            near = v * _polynomial(_ERF32_P, square) / _polynomial(_ERF32_Q, square)
            return clip(near, -1.0, 1.0)
        a = where(magnitude(v) > _ERF_SATURATES, _ERF_SATURATES, magnitude(v))
        s = a / (a + _ERF_BEND)
        exponent = -magnitude(v * v)
        remainder = self.falling_exp(exponent) * s
        return self.with_sign(fma(remainder, _ERF(s, 16), -self.falling_expm1(exponent)), v)
