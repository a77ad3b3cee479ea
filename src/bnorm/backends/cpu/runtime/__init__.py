"""The compiled code that runs kernels: the entry from Python, the work loop and the worker pool."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from bnorm.backends.cpu.runtime import entry, job, recipes
from bnorm.backends.vector import Module, load_forever, python
from bnorm.backends.vector.target import Target


class Builtins(NamedTuple):
    """The generated functions that Python calls. See `entry.define` and `recipes.define`."""

    launch: Callable[..., None]
    replay: Callable[[int, int], None]
    follow: Callable[[bytes, bytes], bytes | None]


def build(target: Target) -> Module:
    module = Module(target)
    entry.define(module)
    recipes.define(module)
    return module


@functools.cache
def builtins() -> Builtins:
    addresses = load_forever("runtime", build, job.SYMBOLS)
    return Builtins(*(python.as_builtin(n, addresses[n], "data_ptr") for n in Builtins._fields))
