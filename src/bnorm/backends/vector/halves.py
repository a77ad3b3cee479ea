"""Conversions between float32 and the bits of the 16-bit floats, rounding to nearest even.

LLVM would call helpers that a JIT lacks, for bfloat16 everywhere and for float16 on old x86.
"""

from bnorm.backends.vector.types import INT, INT16, INT32
from bnorm.backends.vector.value import Value
from bnorm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from bnorm.core.term import where

_DROPPED_BITS = 23 - 10
_REBIAS = (127 - 15) << 23


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def widen(half: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (half.to(INT32) << 16).view(FLOAT32)
    if half.b.target.converts_float16:
        return half.view(FLOAT16).to(FLOAT32)
    bits = half.to(INT32)
    magnitude = bits & 0x7FFF
    moved = (magnitude << _DROPPED_BITS) + _REBIAS
    normal = where(magnitude >= 0x7C00, moved + _REBIAS, moved).view(FLOAT32)
    value = where(magnitude < 0x0400, magnitude.to(FLOAT32) * 2.0**-24, normal)
    return value.with_sign_of((bits << 16).view(FLOAT32))


def _raised(high: Value, by: Value | int) -> Value:
    """Adds 0 or 1, but leaves a NaN whose bits are all ones, with either sign, as it is."""
    return high.primitive("unsigned_max", high.primitive("saturating_add", high, by), high)


def _rounded(low: Value, high: Value) -> Value:
    """The high 16 bits of float32 values, rounded by their low 16 bits."""
    if "avx512f" in low.b.target.features:  # Its masks make a choice free.
        return where((low | high & 1).to(INT32) > 0x8000, _raised(high, 1), high)
    # The top bit of `low` rounds up. Taking 1 off first, if `high` is even, leaves its ties alone.
    return _raised(high, low.primitive("unsigned_saturating_sub", low, ~high & 1) >> 15)


def _to_bfloat16(value: Value) -> Value:
    pieces = value.view(INT16)
    register_bytes = value.b.target.register_bytes
    fills_two_registers = value.lanes * FLOAT32.itemsize == 2 * register_bytes
    if not (register_bytes == 32 and fills_two_registers):
        return _rounded(*(pieces.pick([*range(first, pieces.lanes, 2)]) for first in (0, 1)))
    # AVX2 shuffles cheaply only within 16 bytes. So each four values gather their low bits in one
    # int64 and their high bits in the next, and those come into order only at the end. Without the
    # fence, LLVM would rework these five shuffles into nine.
    order = [start + i for start in range(0, pieces.lanes, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    fours = pieces.pick(order).view(INT).fenced()
    low, high = (fours.pick([first + i for i in (0, 4, 2, 6)]).view(INT16) for first in (0, 1))
    return _rounded(low, high).view(INT).pick([0, 2, 1, 3]).view(INT16)


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds a float32 value to the bits of the 16-bit `dtype`. A NaN in it must be quiet."""
    if dtype == BFLOAT16:
        return _to_bfloat16(value)
    if value.b.target.converts_float16:
        return value.to(FLOAT16).view(INT16)
    bits, magnitude = value.view(INT32), abs(value)
    normal = _round_off(magnitude.view(INT32) - _REBIAS, _DROPPED_BITS).min(0x7C00)
    # Adding 0.5 does the rounding, since float32 then has the spacing of float16's subnormals.
    subnormal = (magnitude + 0.5).view(INT32) & 0x07FF
    unsigned = where(value != value, 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (unsigned | ((bits >> 16) & 0x8000)).to(INT16)
