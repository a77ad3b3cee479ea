"""Running CPU programs on PyTorch's threads.

Straight after one of its operations they may still be spinning on every core, so a second pool
would have to compete with them.
"""

import functools

from bnorm import backends
from bnorm.torch import compat
from bnorm.utilities import system

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    executor.cache_clear()


system.at_fork(after_in_child=_after_fork)


@functools.cache
def _pytorchs() -> int:
    """The address of PyTorch's parallel loop, or 0 if that cannot be reached."""
    return compat.symbol("torch_parallel_for")


def uses_pytorchs() -> bool:
    """Whether PyTorch's threads can be used. A forked child would wait for ones that are gone."""
    return not _forked and _pytorchs() != 0


@functools.cache
def executor(threads: int) -> int:
    """The address of the executor that runs a program: on PyTorch's threads, or else bnorm's."""
    return backends.executor(threads, _pytorchs() if uses_pytorchs() else 0)
