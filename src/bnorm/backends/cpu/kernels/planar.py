"""Sweeps a tile whose rows hold one channel each. Coefficients and sums stay in registers."""

from bnorm.backends.cpu.kernels.columns import Columns
from bnorm.backends.cpu.kernels.cursor import (
    SHORT_SUM,
    Cursor,
    ShortSums,
    Starts,
    Work,
    places,
    rows,
    stretches,
)
from bnorm.backends.cpu.kernels.frame import Frame, Tile
from bnorm.backends.vector import Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    b, g = frame.b, frame.geometry
    # Both of these are done once for all channels, because a small plane takes less time than one
    # channel's coefficients, or than the divisions of `locate`.
    tables = Columns(frame).of_channels(work.coefficients, work.dtype)
    origins, evenly_spaced = tile.locate(b.value(0))
    with b.loop(0, frame.channels) as channel:
        coefficients = [table[channel].repeated(frame.lanes) for table in tables]
        totals = [Variable(b.value(0, FLOAT64, frame.lanes)) for _ in work.sums]
        slab = {name: Variable(origin.address) for name, origin in origins.items()}
        done, count = b.variable(0), Variable(evenly_spaced)
        with b.loop_while(lambda: done.value < tile.rows):
            first = {
                name: Pointer.at(slab[name].value, p.dtype) + channel * g.stride("span", name)
                for name, p in origins.items()
            }
            with rows(first, tile.row_bytes(1), count.value) as starts:
                _row(frame, work, starts, tile.length, coefficients, totals)
            done.value += count.value
            with b.when(done.value < tile.rows):
                later, count.value = tile.locate(done.value)
                for name, pointer in later.items():
                    slab[name].value = pointer.address
        for destination, total in zip(work.sums, totals, strict=True):
            destination[channel] = total.value.sum()


def _row(
    frame: Frame,
    work: Work,
    starts: Starts,
    length: Value,
    coefficients: list[Value],
    totals: list[Variable],
) -> None:
    b, lanes = frame.b, frame.lanes
    with stretches(frame, work, starts, length) as (start, stop):
        span = SHORT_SUM * lanes if work.sums else length
        with b.loop(start, stop, span) as first:
            run = ShortSums(frame, work)
            for place in places(frame, starts, first, stop.min(first + span)):
                run.add(work.vector(Cursor(frame, starts, place), coefficients))
            for total, part in zip(totals, run.sums(), strict=True):
                total.value += part.to(FLOAT64)
