"""Tests whether arrays share memory, with each other or between their own elements."""

import numpy as np

from bnorm.core.dtypes import Array, Shape

# The exact question is NP-hard. Views that take more steps than this count as overlapping.
_MAX_WORK = 100_000


def overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def identical(a: Array, b: Array) -> bool:
    """Whether both are the same elements in the same arrangement."""
    return a is b or (
        (a.shape, a.dtype, a.ctypes.data) == (b.shape, b.dtype, b.ctypes.data)
        and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
    )


def repeats(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements may share an address, as after `broadcast_to` or `as_strided`."""
    extent = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < extent and 0 not in shape:
            return True
        extent += stride * (size - 1)
    return False
