"""The moments of each tile, and their merge.

A tile sums deviations from a pivot, which is exact enough when the pivot is near the mean. That is
checked afterwards, and a channel that fails is summed again about the mean that it has just found.
"""

from collections.abc import Callable, Sequence
from functools import partial

from bnorm.backends.cpu.kernels.columns import Columns
from bnorm.backends.cpu.kernels.cursor import Addend, Cursor, Work
from bnorm.backends.cpu.kernels.families import sweep
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame, Record, Tile
from bnorm.backends.vector import Lanes, Value
from bnorm.core import formulas
from bnorm.core.dtypes import BOOL, FLOAT32, FLOAT64, DType
from bnorm.core.formulas import Moments
from bnorm.core.term import where

FIELDS = len(Moments._fields)

# A pivot may be this far from the mean, as `formulas.is_far` measures it. The first limit is for
# sums in the type of the data's arithmetic, and the second for sums in a wider type.
NEAR = 1.0
NEAR_ENOUGH_WHEN_WIDER = 1e4
# Each attempt brings the pivot some twelve digits closer, so the third starts at the nearest float.
ATTEMPTS = 3
# Float32 squares below 1e-38 lose digits, which shows unless the variance or eps is far larger.
SMALLEST_SAFE_VARIANCE = 1e-30

# A record has this as its size while it holds only a pivot, and no moments yet.
_UNSETTLED = -1

# 2**16 over the golden ratio: its multiples spread evenly, and follow no period of an image.
_GOLDEN = 40503


def _sample_pivots(frame: Frame, tile: Tile, pivots: Record) -> None:
    """Sets each channel's pivot to the mean of a few values from all over the tile."""
    b, g = frame.b, frame.geometry
    size, total, _, _ = pivots.fields
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        size[at], total[at] = _UNSETTLED, 0
    taken = b.variable(0)
    with b.loop(0, g.samples) as i:
        starts, _ = tile.locate((i * _GOLDEN & 0xFFFF) * tile.rows >> 16)
        column = (i * 2 + 1) * tile.length // (g.samples * 2)
        x, step = starts["x"] + column, g.stride("span", "x")
        usable = tile.rows > 0
        if frame.has("mask"):
            usable &= starts["mask"][0 if frame.signature.mask_per_row else column]
        with b.when(usable):
            taken.value += 1
            whole = where(step == 1, frame.channels & -CHANNEL_LANES, 0)
            with b.loop(0, whole, CHANNEL_LANES) as channel:
                at = Lanes(channel, CHANNEL_LANES)
                total[at] += x[at].to(FLOAT64)
            with b.loop(whole, frame.channels) as channel:
                total[channel] += x[channel * step].to(FLOAT64)
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        total[at] = total[at] / taken.value.max(1).to(FLOAT64)


def _attempt(frame: Frame, tile: Tile, record: Record, dtype: DType, last: Value) -> Value:
    """Sums in `dtype`, replaces the pivots in `record` by moments, and returns whether to retry.

    A channel keeps its first good result, so that its bits do not depend on its neighbours.
    """
    b, mean = frame.b, record.fields[1]
    deviations, squares, size = Columns(frame).spare(3, FLOAT64)
    masked = frame.has("mask")

    def pivot(at: Lanes) -> Value:
        return mean[at].to(dtype).to(FLOAT64)

    def vector(cursor: Cursor, coefficients: list[Value]) -> Sequence[Addend]:
        d = cursor.counted(cursor["x"].to(dtype) - coefficients[0])
        ones = [cursor.counted(b.value(1, dtype, frame.lanes))] if masked else []
        return d, (d, d), *ones

    sums = [deviations, squares, size] if masked else [deviations, squares]
    sweep(frame, tile, Work(lambda at: [pivot(at)], vector, dtype, sums))

    failed = b.variable(b.value(False, BOOL, CHANNEL_LANES))
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        count = size[at] if masked else (tile.rows * tile.length).to(FLOAT64)
        old = pivot(at)
        m = formulas.moments_about(old, count, deviations[at], squares[at])
        fails = formulas.is_far(old, m, NEAR if dtype == frame.real else NEAR_ENOUGH_WHEN_WIDER)
        if dtype == FLOAT32:
            overflowed = ~formulas.is_finite(m.var)
            fails |= overflowed | (m.var + frame.scalar("eps") < SMALLEST_SAFE_VARIANCE)
            m = m._replace(mean=where(overflowed, old, m.mean))
        before = Moments(*record[at])
        unsettled = before.size == _UNSETTLED
        fails &= unsettled & ~last
        m = m._replace(size=where(fails, _UNSETTLED, m.size))
        record[at] = (where(unsettled, new, kept) for new, kept in zip(m, before, strict=True))
        failed.value |= fails
    return failed.value.any()


def reduce(frame: Frame, has_float32_sums: bool) -> None:
    """The stage that leaves a tile's moments in its part's record of the shared scratch."""
    b, tile = frame.b, Tile(frame)
    record = frame.scratch(frame.part, FIELDS)
    _sample_pivots(frame, tile, record)
    if has_float32_sums:
        with (
            b.when(frame.geometry.float32_sums != 0),
            b.when(~_attempt(frame, tile, record, FLOAT32, b.value(False, BOOL))),
        ):
            b.leave()
    with (
        b.loop(0, ATTEMPTS) as n,
        b.when(~_attempt(frame, tile, record, FLOAT64, n == ATTEMPTS - 1)),
    ):
        b.leave()


def merge_all(count: Value, record_of: Callable[[Value], Record], at: Lanes) -> Moments[Value]:
    """Merges the moments in so many records, in their order."""
    b = count.b
    fields = [b.variable(b.value(0, FLOAT64, at.width)) for _ in range(FIELDS)]
    with b.loop(0, count) as number:
        so_far = Moments(*(field.value for field in fields))
        m = formulas.merge(so_far, Moments(*record_of(number)[at]))
        for field, value in zip(fields, m, strict=True):
            field.value = value
    return Moments(*(field.value for field in fields))


def merged(frame: Frame, at: Lanes, *, given: bool = False) -> Moments[Value]:
    """Merges the moments of all parts, or if `given` the records in the operand "moments"."""
    if given:
        return merge_all(frame.geometry.records, partial(frame.record, "moments", FIELDS), at)
    return merge_all(frame.geometry.parts, lambda part: frame.scratch(part, FIELDS), at)


def finish(frame: Frame) -> None:
    """The stage that writes the merged moments to the operand "moments"."""
    result = frame.record("moments", FIELDS)
    with frame.b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        result[at] = merged(frame, at)
