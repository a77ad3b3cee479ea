"""Bounded caches for decided calls, whose hits are as fast as a dict's, and for compiled code."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from bnorm.utilities import system

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How many different calls each function of a front end remembers.
REMEMBERED = 1024
# The built-in activations come to some 130 kernels for each dtype.
RECENT_KERNELS = 1024


class Cache(dict[K, V]):
    """Read with `get`, fill with `keep`. When full, it drops its older half.

    It takes no lock, so that it survives `fork`: each step is one atomic dict operation, and two
    threads that miss together only do the same work twice.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            for old in list(self.copy())[: (len(self) + 1) // 2]:
                self.pop(old, None)
        self[key] = value
        return value


def of_runners() -> Cache[Any, Any]:
    """A cache for calls that are bound to threads. A forked child lacks those, and empties it."""
    cache: Cache[Any, Any] = Cache(REMEMBERED)
    system.at_fork(after_in_child=cache.clear)
    return cache


class CodeCache(Generic[K, V]):
    """Compiles no code that still exists, since LLVM keeps some memory of each compile for good.

    Code is found for as long as any program holds it. The code of recent kernels also outlasts its
    programs, which new shapes keep pushing out of their caches.
    """

    def __init__(self) -> None:
        self.recent: Cache[K, V] = Cache(RECENT_KERNELS)
        self._alive: WeakValueDictionary[K, V] = WeakValueDictionary()
        self._renew_lock()
        system.at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._compiling = threading.RLock()

    def get(self, key: K, compile: Callable[[], V]) -> V:
        if (code := self._alive.get(key)) is None:
            with self._compiling:
                code = self._alive[key] = self._alive.get(key) or compile()
        return self.recent.get(key) or self.recent.keep(key, code)
