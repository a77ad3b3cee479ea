"""Follows the recipes of `bnorm.core.sizes` in generated code, at a few nanoseconds a step."""

import struct
from collections.abc import Callable

from bnorm.backends.vector import INT, WORD, Builder, Module, Value, python
from bnorm.core.sizes import FIELD_BITS, OPERATIONS, RecipeHeader
from bnorm.core.term import where

# A recipe may have this many values, and a forward pass takes about 400. They lie in one static
# array, which is only used while the GIL is held.
MAX_VALUES = 4096
_FIELD = (1 << FIELD_BITS) - 1


def can_follow(words: bytes) -> bool:
    header = RecipeHeader(*struct.unpack_from(f"{len(RecipeHeader._fields)}q", words))
    return header.inputs + header.constants + header.steps <= MAX_VALUES


def _magnitude(value: Value) -> Value:
    return value.max(-value)


def _floor_quotient(a: Value, b: Value) -> Value:
    """Python's `a // b`, but a zero divisor counts as 1. A recipe's conditions rule zero out, but
    the processor would end the process if one got through."""
    b = where(b == 0, 1, b)
    quotient, remainder = a.primitive("sdiv", a, b), a.primitive("srem", a, b)
    return quotient - ((remainder != 0) & ((remainder < 0) != (b < 0))).to(INT)


def _gcd(first: Value, second: Value) -> Value:
    b = first.b
    larger, smaller = b.variable(_magnitude(first)), b.variable(_magnitude(second))
    with b.loop_while(lambda: smaller.value != 0):
        larger.value, smaller.value = smaller.value, larger.value % smaller.value
    return larger.value


def _bit_length(value: Value) -> Value:
    b = value.b
    rest, length = b.variable(_magnitude(value)), b.variable(0)
    with b.loop_while(lambda: rest.value != 0):
        rest.value, length.value = rest.value >> 1, length.value + 1
    return length.value


def _follow(b: Builder) -> None:
    _, arguments, _ = python.arguments(b)
    recipe, numbers = python.words_of(arguments[0]), python.words_of(arguments[1])
    inputs, constants, steps, outputs = (recipe[i] for i in range(len(RecipeHeader._fields)))
    values = b.static(MAX_VALUES)
    first_constant = recipe + len(RecipeHeader._fields)
    with b.loop(0, inputs) as i:
        values[i] = numbers[i]
    with b.loop(0, constants) as i:
        values[inputs + i] = first_constant[i]

    with b.loop(0, steps) as i:
        step = first_constant[constants + i]
        code, *places = (step >> FIELD_BITS * field & _FIELD for field in range(4))
        x, y, z = (values[place] for place in places)
        with b.when((code == 0) & ((x != 0) != (y != 0))):
            python.return_none(b)
        # Computing every quick operation and picking one is faster than a mispredicted branch.
        quick = {
            "add": x + y,
            "sub": x - y,
            "mul": x * y,
            "and": x & y,
            "less": (x < y).to(INT),
            "equal": (x == y).to(INT),
            "minimum": x.min(y),
            "maximum": x.max(y),
            "choose": where(x != 0, y, z),
            "lshift": x << (y & 63),
        }
        slow: dict[str, Callable[[], Value]] = {
            "floordiv": lambda: _floor_quotient(x, y),
            "gcd": lambda: _gcd(x, y),
            "bit_length": lambda: _bit_length(x),
        }
        assert [*OPERATIONS] == ["require", *quick, *slow]
        results = b.stack(len(OPERATIONS))
        for position, value in enumerate([x, *quick.values()]):
            results[position] = value
        for position, work in enumerate(slow.values(), 1 + len(quick)):
            with b.when(code == position):
                results[position] = work()
        values[inputs + constants + i] = results[code]

    result = b.call("PyBytes_FromStringAndSize", 0, outputs * WORD)
    with b.when(result != 0):
        written = python.words_of(result)
        with b.loop(0, outputs) as i:
            written[i] = values[first_constant[constants + steps + i]]
    b.leave(result)


def define(module: Module) -> None:
    """Defines `follow(recipe, numbers)`, which returns the recipe's outputs as bytes, or None if
    the numbers fail one of its conditions."""
    with module.function("follow", 3) as b:
        _follow(b)
