"""Allocates dense arrays, aligned where that pays. NumPy asks for huge pages for large ones."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from bnorm.core.dtypes import Array, DType, Shape
from bnorm.core.layout import dense_strides
from bnorm.utilities.system import CACHE_LINE, PAGE

# A store that straddles two cache lines costs double, and cannot stream. Aligning takes about a
# microsecond, which arrays below this size would not earn back.
ALIGN_FROM_BYTES = 64 << 10
# Stores that run a line or two ahead of the loads, counted within a page, look to the core like
# the same addresses and stall them. Arrays therefore start at a few places well apart in a page.
_starts = itertools.cycle((1024, 2048, 3072))


def allocator(
    shape: Shape, dtype: DType, order: tuple[int, ...] | None = None
) -> Callable[[], Array]:
    """A function that makes an uninitialized array whose axes lie in `order`, outermost first."""
    plain = tuple(range(len(shape)))
    size = math.prod(shape) * dtype.itemsize
    strides = tuple(stride * dtype.itemsize for stride in dense_strides(shape, order or plain))

    def aligned() -> Array:
        memory = np.empty(size + PAGE, np.uint8)
        offset = (next(_starts) - memory.ctypes.data) % PAGE
        return np.ndarray(shape, dtype, memory, offset, strides)

    if size >= ALIGN_FROM_BYTES:
        return aligned
    if order in (None, plain) or size == 0:
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


def aligned_zeros(shape: Shape, dtype: DType) -> Array:
    """Zeros for a long-lived array, where aligning pays at any size. Its pages come on demand."""
    size = math.prod(shape) * dtype.itemsize
    start, period = (next(_starts), PAGE) if size >= ALIGN_FROM_BYTES else (0, CACHE_LINE)
    memory = np.zeros(size + period, np.uint8)
    return np.ndarray(shape, dtype, memory, (start - memory.ctypes.data) % period)
