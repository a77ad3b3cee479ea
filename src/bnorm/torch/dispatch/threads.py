"""Running CPU programs on PyTorch's threads.

Straight after one of its operations they may still be spinning on every core, so a second pool
would have to compete with them.
"""

import functools

from bnorm.backends.cpu.runtime import parallel_for, pool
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
    """The address of the executor on PyTorch's threads, or 0 if they cannot be reached."""
    loop = compat.symbol("torch_parallel_for")
    return loop and parallel_for.executor(loop)


def uses_pytorchs() -> bool:
    """Whether PyTorch's threads can be used. A forked child would wait for ones that are gone."""
    return not _forked and _pytorchs() != 0


@functools.cache
def executor(threads: int) -> int:
    """The address of the executor that runs a program: on PyTorch's threads, or else bnorm's."""
    return _pytorchs() if uses_pytorchs() else pool.executor(threads)
