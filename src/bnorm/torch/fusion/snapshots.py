"""Telling whether dicts still hold the very same objects, by their addresses.

Python's own comparison would touch each of those objects, and between two convolutions none of them
is in cache.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from bnorm.backends.vector import INT, INT32, Module, load_forever, python
from bnorm.backends.vector.target import Target
from bnorm.core import sizes


def build(target: Target) -> Module:
    module = Module(target)
    with module.function("matches", 3) as b:
        _, arguments, count = python.arguments(b)
        expected, at, found = python.words_of(arguments[0]), b.variable(0), b.stack(3)
        places = [(found + i).address for i in range(3)]
        with b.loop(1, count) as i:
            with b.when(b.call("PyDict_Size", arguments[i]) != expected[at.value]):
                python.return_none(b)
            found[0], at.value = 0, at.value + 1
            with b.loop_while(
                lambda: b.call("PyDict_Next", arguments[i], *places, returns=INT32) != 0
            ):
                key, value, kind = (expected[at.value + field] for field in range(3))
                with b.when((found[1] != key) | (found[2] != value)):
                    python.return_none(b)
                with b.when(kind != 0), b.when(python.type_of(value) != kind):
                    python.return_none(b)
                at.value += 3
        b.leave(b.call("PyBool_FromLong", b.value(1, INT)))
    return module


@functools.cache
def matcher() -> Callable[..., bool | None]:
    """The function `matches(snapshot, *dicts)`, which takes as many dicts as the snapshot had."""
    return python.as_builtin("matches", load_forever("snapshots", build)["matches"])


def take(dicts: Iterable[dict[Any, Any]], typed: Any) -> bytes:
    """The addresses of all keys and values, and of the classes of the values that are `typed`.

    It keeps nothing alive. Whatever the caller does not hold either may give way to another object
    at the same address.
    """
    words = []
    for own in dicts:
        words.append(len(own))
        for key, value in own.items():
            words += id(key), id(value), id(type(value)) * isinstance(value, typed)
    return sizes.pack(*words)
