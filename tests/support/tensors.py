"""Arrays in awkward places."""

import ctypes
import mmap
import sys

import ml_dtypes
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16
DTYPES = [np.float16, BFLOAT16, np.float32, np.float64]


def in_order(array, order):
    """A dense copy whose axes lie in memory in `order`."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def channels_last(array):
    return in_order(array, (0, *range(2, array.ndim), 1))


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype)


def padded(array, pad=3):
    """A copy whose last axis is followed by NaN."""
    wide = poisoned((*array.shape[:-1], array.shape[-1] + pad), array.dtype)
    view = wide[..., : array.shape[-1]]
    view[...] = array
    return view


def shifted(array, offset):
    """A copy with the same strides, `offset` bytes past a cache line."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(array, at_end=True):
    """A copy of a dense array that touches a page which faults on any access."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in (0, page + inside):
        _forbid(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page))
    start = page + inside - array.nbytes if at_end else page
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
