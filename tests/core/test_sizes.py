"""A recipe gives what its Python would, for any numbers that it accepts."""

import itertools
import operator
import random

import pytest

from bnorm.backends.kinds import MAX_RECIPES, Kinds
from bnorm.core import sizes

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    sizes.minimum,
    sizes.maximum,
    sizes.gcd,
    min,
    lambda a, b: a // b if b else 0,
    lambda a, b: a % b if b else 1,
    lambda a, b: abs(a) << (b & 3),
    lambda a, b: a.bit_length() - b,
    lambda a, b: a if a == b else -a,
    lambda a, b: (a <= b) + (a != b) * 2 + (a >= 3) * 4,
    lambda a, b: sizes.choose(a < b, a, 2 * b),
    lambda a, b: [a, b, 5][b % 3],
    lambda a, b: {0: a, 1: b}[a & 1],
]


def random_program(seed):
    def program(numbers):
        choices, values = random.Random(seed), [*numbers, 0, 1, 3]
        for _ in range(6):
            values.append(choices.choice(STEPS)(*choices.choices(values, k=2)))
        return values[-1], [values[-2], {"packed": sizes.packed(values[-4:])}]

    return program


def through(kinds, program, numbers):
    """The result, and whether a recipe gave it."""
    found = kinds.fill("kind", sizes.pack(*numbers))
    return found or kinds.decide("kind", sizes.pack(*numbers), program, "cpu"), found is not None


def test_random_programs():
    filled = 0
    for seed in range(150):
        kinds, program = Kinds(), random_program(seed)
        for numbers in itertools.product((4, -3, 0, 1, 9), repeat=3):
            result, was_filled = through(kinds, program, numbers)
            assert result == program(numbers), (seed, numbers)
            filled += was_filled
    assert filled > 150 * 125 * 0.9


def test_only_a_branch_that_goes_the_other_way_decides_again():
    def program(numbers):
        return ("large", numbers[0] // 2) if numbers[0] > 10 else ("small", numbers[0])

    kinds = Kinds()
    filled = [through(kinds, program, [n])[1] for n in (20, 2**40, 3, 11, 10)]
    assert filled == [False, True, False, True, True]


def test_a_kind_keeps_a_bounded_number_of_recipes():
    kinds = Kinds()
    for n in range(MAX_RECIPES + 1):
        through(kinds, lambda numbers: (len(range(numbers[0])),), [n])
    assert kinds.fill("kind", sizes.pack(0)) is None
    assert kinds.fill("kind", sizes.pack(1)) == (1,)


def test_a_size_cannot_be_used_after_its_recording():
    kept = []
    sizes.record(kept.extend, [5])
    with pytest.raises(RuntimeError, match="after its recording"):
        kept[0] + 1
