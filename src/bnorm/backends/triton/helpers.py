"""The functions that a kernel's text calls beside Triton's own, as each kind of device gets them."""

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
    elif a.dtype == tl.float64:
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


def for_backend(backend: str) -> dict[str, Any]:
    """The globals of a kernel for Triton's "cuda" or "hip" back end, or for its "interpreter"."""
    return {"tl": tl, "total": _opaque_sum if backend == "cuda" else tl.sum}
