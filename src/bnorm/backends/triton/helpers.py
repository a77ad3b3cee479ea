"""The functions that a kernel's text calls beside Triton's own, for each kind of device."""

# Triton reads an annotation as the type of a kernel's argument, so these functions have none.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any

import triton
import triton.language as tl


@triton.JITFunction
def _opaque_add(a, b):
    if a.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "add.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], a.dtype, True, 1
        )
    elif a.dtype == tl.float64:  # noqa: RET505  (Triton compiles what follows a return too.)
        return tl.inline_asm_elementwise(
            "add.rn.f64 $0, $1, $2;", "=d,d,d", [a, b], a.dtype, True, 1
        )
    else:
        return a + b


@triton.JITFunction
def _opaque_sum(values, axis: tl.constexpr):
    """`tl.sum`, in additions that LLVM cannot see. The machine code is the same.

    LLVM's SLP vectorizer takes a chain of additions for a reduction that it may rebuild. In Triton
    3.8 and 3.9 it ends the process where the addends come from a loop that it has already
    vectorized, and no option of a compile turns it off.
    """
    return tl.reduce(values, axis, _opaque_add)


@triton.JITFunction
def _quick_reciprocal(value):
    """Good to 1e-12, in three float64 instructions where a division takes nine.

    It gives NaN for 0 and for infinity. The formulas divide by counts and by powers of two, and
    drop the quotient by a count of 0.
    """
    seed = tl.inline_asm_elementwise(
        "rcp.approx.ftz.f64 $0, $1;", "=d,d", [value], tl.float64, True, 1
    )
    error = tl.fma(-value, seed, tl.full([], 1.0, tl.float64))
    return tl.fma(seed, error, seed)


@triton.JITFunction
def _quick_inverse_sqrt(value):
    """Good to the last bit or so. Unlike `tl.rsqrt` it has no subroutine for subnormal numbers."""
    seed = tl.inline_asm_elementwise(
        "rsqrt.approx.ftz.f64 $0, $1;", "=d,d", [value], tl.float64, True, 1
    )
    error = tl.fma(-value * seed, seed, tl.full([], 1.0, tl.float64))
    series = tl.fma(error, tl.full([], 0.375, tl.float64), tl.full([], 0.5, tl.float64))
    # A seed of 0 or infinity is right already, and would turn into NaN.
    exponent = (seed.to(tl.int64, bitcast=True) >> 52).to(tl.int32)
    is_final = (exponent == 0) | (exponent == 0x7FF)
    return tl.where(is_final, seed, tl.fma(seed * error, series, seed))


def _sum(values, axis: tl.constexpr):
    return tl.sum(values, axis)


def _reciprocal(value):
    return tl.full([], 1.0, tl.float64) / value


def _inverse_sqrt(value):
    return tl.rsqrt(value)


_PLAIN = {"total": _sum, "reciprocal": _reciprocal, "inverse_sqrt": _inverse_sqrt}
_BY_BACKEND: dict[str, dict[str, Any]] = {
    "cuda": {
        "total": _opaque_sum,
        "reciprocal": _quick_reciprocal,
        "inverse_sqrt": _quick_inverse_sqrt,
    },
    "hip": {name: triton.JITFunction(function) for name, function in _PLAIN.items()},
    "interpreter": _PLAIN,
}


def for_backend(backend: str) -> dict[str, Any]:
    """The globals of a kernel for Triton's "cuda" or "hip" back end, or for its "interpreter"."""
    return {"tl": tl, **_BY_BACKEND[backend]}
