"""A bounded cache whose hits cost no more than a dict's."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How many different calls each function of a front end remembers, and how many kernels a process.
REMEMBERED = 1024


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
