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
def _builtins() -> dict[str, Callable[..., None]]:
    addresses = build(widest_target()).compile_forever()
    return {name: entry.as_builtin(addresses[name]) for name in ("launch", "replay")}


def launcher() -> Callable[..., None]:
    """`launch(executor, table, scratch_bytes, *operands)`; see `entry`."""
    return _builtins()["launch"]


def replayer() -> Callable[..., None]:
    """`replay(executor, address)`; see `entry`."""
    return _builtins()["replay"]
