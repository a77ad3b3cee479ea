"""The moments of a tile, and their merge.

Both sum deviations from a pivot. If that proves far from the mean, they sum again about the mean
that they have just found.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bnorm.backends.triton.families import tile_of
from bnorm.backends.triton.frame import Frame
from bnorm.backends.triton.records import Records
from bnorm.backends.triton.source import INT32, Value, Variable
from bnorm.backends.triton.tile import Block, Tile
from bnorm.core import formulas
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.formulas import Moments
from bnorm.core.term import where

# A pivot may be this far from the mean, as `formulas.is_far` measures it.
NEAR = 1.0
# Each attempt brings the pivot at least five digits closer, until it is the nearest float.
ATTEMPTS = 4


class About(NamedTuple):
    """Sums about a pivot, as `formulas.moments_about` takes them. This is a tile's record."""

    pivot: Value
    size: Value
    deviations: Value
    squares: Value

    def moments(self) -> Moments[Value]:
        return formulas.moments_about(*(value.to(FLOAT64) for value in self))


FIELDS = len(About._fields)


def _settled(
    guess: Value, dtype: DType, sums: Callable[[Value], Sequence[Value]]
) -> tuple[About, Moments[Value]]:
    """Sums again until the pivot is near the mean, and returns the last sums and their moments.

    The first pivot is `guess`. `sums` takes a pivot, and gives `About`'s other fields in `dtype`.
    """
    k = guess.k
    next_pivot = Variable(guess)
    fields = [Variable(k.number(0, dtype).like(guess)) for _ in About._fields + Moments._fields]
    attempts, limit = Variable(k.number(0, INT32)), k.number(ATTEMPTS, INT32)
    with k.loop_while(attempts, limit) as attempt:
        pivot = next_pivot.get()
        about = About(pivot.to(dtype), *(value.like(pivot) for value in sums(pivot)))
        m = formulas.moments_about(*about)
        for field, value in zip(fields, (*about, *m), strict=True):
            field.set(value)
        mean = m.mean.to(pivot.dtype)
        next_pivot.set(mean)
        # The mean may lie so near to a midpoint of two floats that either of them counts as far.
        again = formulas.is_far(about.pivot, m, NEAR) & (mean != pivot)
        attempts.set(where(k.any(again), attempt + 1, limit))
    values = [field.get() for field in fields]
    return About(*values[:FIELDS]), Moments(*values[FIELDS:])


def of_tile(tile: Tile) -> About:
    sample = tile.sample()
    size = tile.total(sample.counted(1))
    guess = tile.total(sample.counted(sample["x"])) / where(size == 0, 1.0, size)

    def sums(pivot: Value) -> Sequence[Value]:
        def addends(block: Block) -> Sequence[Value]:
            d = block.counted(block["x"] - pivot)
            return d, d * d

        return tile.sums(addends, 2)

    return _settled(guess, guess.dtype, sums)[0]


def merged(records: Records) -> Moments[Value]:
    def about(values: list[Value]) -> About:
        if not records.given:
            return About(*values)
        size, mean, mean_low, var = values
        return About(mean, size, size * mean_low, size * (var + mean_low * mean_low))

    def sums(pivot: Value) -> Sequence[Value]:
        def addends(values: list[Value]) -> Sequence[Value]:
            own, size, deviations, squares = about(values)
            step = where(size == 0, 0.0, own - pivot)
            moved = deviations + size * step
            return size, moved, squares + step * (deviations + moved)

        return records.sums(FIELDS, addends, FIELDS - 1)

    return _settled(about(records.first(FIELDS)).pivot, FLOAT64, sums)[1]


def reduce(frame: Frame) -> None:
    tile = tile_of(frame)
    tile.channels.write_own_record(of_tile(tile), tile.record)


def finish(frame: Frame) -> None:
    records = Records(frame)
    records.channels.write_record("moments", merged(records))
