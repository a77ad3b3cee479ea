"""The compiled code that runs kernels: the entry from Python, the work loop and the worker pool."""

import functools
from collections.abc import Callable

from bnorm.backends.cpu.runtime import entry, job
from bnorm.backends.cpu.vector import Module
from bnorm.backends.cpu.vector.jit import widest_target
from bnorm.backends.cpu.vector.target import Target


def build(target: Target) -> Module:
    module = Module(target)
    job.define(module)
    entry.define(module)
    return module


@functools.cache
def launcher() -> Callable[..., None]:
    """`launch(executor, table, scratch_bytes, *operands)`; see `entry`."""
    return entry.as_builtin(build(widest_target()).compile_forever()["launch"])
