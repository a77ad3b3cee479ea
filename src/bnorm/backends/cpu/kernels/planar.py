"""Tiles whose rows hold one channel each. Coefficients and sums stay in registers."""

from bnorm.backends.cpu.kernels.cursor import (
    RUN,
    Cursor,
    Run,
    Starts,
    Work,
    places,
    rows,
    stretches,
)
from bnorm.backends.cpu.kernels.frame import Frame, Tile
from bnorm.backends.cpu.vector import Lanes, Value, Variable
from bnorm.core.dtypes import FLOAT64


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    b, g = frame.b, frame.geometry
    with b.loop(0, frame.channels) as channel:
        coefficients = [
            c.to(work.dtype).repeated(frame.lanes) for c in work.coefficients(Lanes(channel))
        ]
        totals = [Variable(b.value(0, FLOAT64, frame.lanes)) for _ in work.sums]
        done = b.variable(0)
        with b.loop_while(lambda: done.value < tile.rows):
            slab, count = tile.locate(done.value)
            first = {name: p + channel * g.stride("span", name) for name, p in slab.items()}
            with rows(first, tile.row_bytes(1), count) as starts:
                _row(frame, work, starts, tile.length, coefficients, totals)
            done.value += count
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
        span = RUN * lanes if work.sums else length
        with b.loop(start, stop, span) as first:
            run = Run(frame, work)
            for place in places(frame, starts, first, stop.min(first + span)):
                run.add(work.vector(Cursor(frame, starts, place), coefficients))
            for total, part in zip(totals, run.sums(), strict=True):
                total.value += part.to(FLOAT64)
