"""The memory that regions use again in every step, so that the system need not clear new pages.

A pool grows only while it has nothing free, so it never holds more than has been in use at once.
All of it goes back once the weights of every region that has used it are gone.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm.core.dtypes import Array
from bnorm.core.plan import LENT_FROM_BYTES
from bnorm.torch import compat
from bnorm.utilities.system import CACHE_LINE

_users: dict[int, "weakref.ref[Any]"] = {}


class _Pool:
    """It takes no lock: each step is one atomic operation on a dict."""

    def __init__(self, slack: float) -> None:
        """A block may be `slack` times as large as what it is lent for."""
        self._slack = slack
        self.free: dict[int, Array] = {}
        self._loans: dict[int, weakref.ref[Array]] = {}

    def _take(self, size: int) -> Array:
        listed = sorted(self.free.copy().items(), key=lambda item: len(item[1]))
        for key, block in listed:
            if size <= len(block) <= size * self._slack and self.free.pop(key, None) is not None:
                return block
        dropped = 0
        for key, block in reversed(listed):
            if dropped < size and self.free.pop(key, None) is not None:
                dropped += len(block)
        del listed
        return np.empty(size, np.uint8)

    def lend(self, size: int) -> Array:
        """Aligned memory, which comes back when the array that is returned dies."""
        block = self._take(size + CACHE_LINE)
        start, key = -block.ctypes.data % CACHE_LINE, id(block)

        def come_back(_: Any) -> None:
            del self._loans[key]
            if _users:
                self.free[key] = block

        lent = block[start : start + size]
        self._loans[key] = weakref.ref(lent, come_back)
        return lent


# Much is kept at once and for long, and so must fit well. Only one scratch is in use in a thread.
_kept, _scratch = _Pool(slack=1.5), _Pool(slack=float("inf"))


def release_memory() -> None:
    """Hand back the memory that bnorm keeps for reuse. Later calls allocate it again."""
    _kept.free.clear()
    _scratch.free.clear()


def note_user(weight: Tensor) -> None:
    """Keep the pools for as long as this tensor's memory lives, or any other user's."""
    if (key := id(storage := weight.untyped_storage())) in _users:
        return

    def leave(_: Any) -> None:
        del _users[key]
        if not _users:
            release_memory()

    _users[key] = weakref.ref(storage, leave)


def _from_pytorch(size: int) -> Tensor:
    return compat.empty_on_cpu((size,), (1,), torch.uint8)


def kept(size: int) -> Tensor:
    """Bytes for a backward pass to read. A profiler sees only what PyTorch allocates."""
    if size < LENT_FROM_BYTES or compat.may_be_profiling():
        return _from_pytorch(size)
    return torch.from_numpy(_kept.lend(size))


def scratch(size: int) -> Tensor | Array:
    return _from_pytorch(size) if compat.may_be_profiling() else _scratch.lend(size)
