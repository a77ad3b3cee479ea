"""The memory that calls use again in every step, so that the system need not clear new pages.

Each thread has one scratch. The pool for what backward needs grows only while it has nothing free,
so it never holds more than has been in use at once. Results are ordinary tensors, so for them the
heap is kept from shrinking. All of it goes back once every model that has used it is gone.
"""

import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm.core.dtypes import Array
from bnorm.core.plan import LENT_FROM_BYTES
from bnorm.torch import compat
from bnorm.utilities import heap, system
from bnorm.utilities.system import CACHE_LINE

# A block may be this many times as large as what it is lent for.
_SLACK = 1.5
# From two huge pages on, at least one lies whole within the tensor.
HUGE_PAGES_FROM_BYTES = 4 << 20

_users: dict[int, "weakref.ref[Any]"] = {}


class _Scratch:
    """A thread's calls follow each other, so one block serves them all."""

    block: Array | None = None


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.scratch = _Scratch()
        _scratches.add(self.scratch)


_scratches: weakref.WeakSet[_Scratch] = weakref.WeakSet()
_of_thread = _OfThread()
# These hold the blocks for what is kept, by their ids. They take no lock: each step is one atomic
# operation on a dict.
_free: dict[int, Array] = {}
_loans: dict[int, "weakref.ref[Array]"] = {}


def _take(size: int) -> Array:
    """The smallest free block that fits well, or else a new one in the place of free ones."""
    sizes = sorted((len(block), key) for key, block in _free.copy().items())
    for own, key in sizes:
        if size <= own <= size * _SLACK and (block := _free.pop(key, None)) is not None:
            return block
    dropped = 0
    for own, key in reversed(sizes):
        if dropped < size and _free.pop(key, None) is not None:
            dropped += own
    return np.empty(size, np.uint8)


def _lend(size: int) -> Array:
    """Aligned memory, which comes back when the array that is returned dies."""
    block = _take(size + CACHE_LINE)
    start, key = -block.ctypes.data % CACHE_LINE, id(block)

    def come_back(_: Any) -> None:
        del _loans[key]
        if _users:
            _free[key] = block

    lent = block[start : start + size]
    _loans[key] = weakref.ref(lent, come_back)
    return lent


def release_memory() -> None:
    """Hand back the memory that bnorm keeps for reuse. Later calls allocate it again."""
    _free.clear()
    for own in [*_scratches]:
        own.block = None
    heap.release()


def note_user(user: object) -> None:
    """Keep the memory for as long as this norm or storage lives, or any other user."""
    if (key := id(user)) in _users:
        return

    def leave(_: Any) -> None:
        _users.pop(key, None)
        if not _users:
            release_memory()

    _users[key] = weakref.ref(user, leave)


def result(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    """A large tensor for the caller to keep."""
    tensor = compat.empty_on_cpu(shape, strides, dtype)
    address, size = tensor.data_ptr(), tensor.nbytes
    if not (_users and heap.hold(address, size)) and size >= HUGE_PAGES_FROM_BYTES:
        system.advise_huge_pages(address, size)
    return tensor


def _from_pytorch(size: int) -> Tensor:
    return compat.empty_on_cpu((size,), (1,), torch.uint8)


def kept(size: int) -> Tensor:
    """Bytes for a backward pass to read. A profiler sees only what PyTorch allocates."""
    if size < LENT_FROM_BYTES or compat.may_be_profiling():
        return _from_pytorch(size)
    return torch.from_numpy(_lend(size))


def scratch(size: int) -> Tensor | Array:
    if compat.may_be_profiling():
        return _from_pytorch(size)
    own = _of_thread.scratch
    if (block := own.block) is None or len(block) < size:
        block = own.block = None
        block = own.block = np.empty(size, np.uint8)
    return block
