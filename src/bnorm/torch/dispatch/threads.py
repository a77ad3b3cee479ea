"""Running CPU programs on PyTorch's threads.

Straight after one of its operations they are still spinning on every core, so a second pool would
have to compete with them.
"""

import functools

import torch

from bnorm.backends.cpu.runtime import openmp, pool
from bnorm.torch import compat
from bnorm.utilities import system

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    executor.cache_clear()


system.at_fork(after_in_child=_after_fork)


@functools.cache
def _openmp() -> int | None:
    has_openmp = torch.backends.openmp.is_available()  # type: ignore[no-untyped-call]
    return openmp.executor(compat.LIBRARY) if has_openmp and compat.LIBRARY else None


def uses_openmp() -> bool:
    """Whether PyTorch's threads can be used. A forked child would wait for ones that are gone."""
    return not _forked and _openmp() is not None


@functools.cache
def executor(threads: int) -> int:
    """The address of the executor that runs a program: OpenMP's, or else that of bnorm's pool."""
    return (uses_openmp() and _openmp()) or pool.executor(threads)
