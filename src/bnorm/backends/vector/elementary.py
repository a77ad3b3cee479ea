"""Transcendental functions in plain vector arithmetic, where LLVM would call a scalar library."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bnorm.backends.vector.types import same_size_integer
from bnorm.core.dtypes import FLOAT64
from bnorm.core.elementary import Elementary, exp_as_ratio, expm1_near_zero, log_near_one
from bnorm.core.term import fma, magnitude, where

if TYPE_CHECKING:
    from bnorm.backends.vector.value import Value

_LN2 = math.log(2)
# ln 2 is split in two. The high part has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4


def _exponent_bias(v: Value) -> int:
    return int(np.finfo(v.dtype).maxexp) - 1


def _split_exp(v: Value) -> tuple[Value, Value]:
    """Returns a power of two and a small `r` with `exp(v) = scale * exp(r)`, short of overflow.

    Where the result would be subnormal, `scale` is 0.
    """
    bits, bias = int(np.finfo(v.dtype).nmant), _exponent_bias(v)
    v = where(v < -bias * _LN2, -bias * _LN2, v)
    # At this magnitude adding rounds to a whole number, and leaves the biased exponent in the
    # lowest bits.
    rounder = 1.5 * 2**bits + bias
    shifted = fma(v, 1 / _LN2, rounder)
    exponent = shifted - rounder
    if v.b.target.fuses_multiply_add and v.dtype != FLOAT64:
        # This saves a step. Rounding ln 2 then costs up to 2.4e-7, at the ends of the range.
        r = fma(exponent, -_LN2, v)
    else:
        r = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, v))
    return (shifted.view(same_size_integer(v.dtype)) << bits).view(v.dtype), r


def _finite_exp(v: Value) -> Value:
    scale, r = _split_exp(v)
    return fma(scale, expm1_near_zero(r, v.dtype == FLOAT64), scale)


def _finite_expm1(v: Value) -> Value:
    scale, r = _split_exp(v)
    return fma(scale, expm1_near_zero(r, v.dtype == FLOAT64), scale - 1)


def _with_overflow(function: Callable[[Value], Value], v: Value) -> Value:
    return where(v > (_exponent_bias(v) + 0.499) * _LN2, math.inf, function(v))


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
    result = fma(exponent, _LN2, log_near_one(s, v.dtype == FLOAT64))
    special = where(v == 0, -math.inf, where(v < 0, math.nan, v))
    return where((v > 0) & (v < math.inf), result, special)


class _Functions(Elementary["Value"]):
    falling_exp = staticmethod(_finite_exp)
    falling_expm1 = staticmethod(_finite_expm1)
    log = staticmethod(_log)

    def with_sign(self, size: Value, of: Value) -> Value:
        return size.with_sign_of(of)

    def exp(self, v: Value) -> Value:
        return _with_overflow(_finite_exp, v)

    def expm1(self, v: Value) -> Value:
        return _with_overflow(_finite_expm1, v)

    def sigmoid(self, v: Value) -> Value:
        """`1 / (1 + exp(-v))`. The exponential is a ratio that shares this division, which shortens
        the chain of operations that a core waits on."""
        scale, r = _split_exp(-magnitude(v))
        numerator, denominator = exp_as_ratio(r, self.wide)
        smaller = scale * numerator / fma(scale, numerator, denominator)
        return where(v < 0, smaller, 1 - smaller)

    def log1p(self, v: Value) -> Value:
        total = 1 + v
        rounded_away = (v - (total - 1)) / total
        return _log(total) + where((total > 0) & (total < math.inf), rounded_away, 0.0)


def lower(op: str, v: Value) -> Value:
    result: Value = getattr(_Functions(v.dtype == FLOAT64), op)(v)
    return result
