"""Tiles whose rows hold one channel each. Coefficients and sums stay in registers."""

from bnorm.backends.cpu.kernels.cursor import RUN, Cursor, Run, Work
from bnorm.backends.cpu.kernels.frame import Frame, Tile
from bnorm.backends.cpu.vector import Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    b, g = frame.b, frame.geometry
    frame.ahead = lambda name: g.ahead
    with b.loop(0, frame.channels) as channel:
        coefficients = [
            c.to(work.dtype).repeated(frame.lanes) for c in work.coefficients(Lanes(channel))
        ]
        totals = [Variable(b.value(0, FLOAT64, frame.lanes)) for _ in work.sums]
        done = b.variable(0)
        with b.loop_while(lambda: done.value < tile.rows):
            first, rows = tile.locate(done.value)
            with b.loop(0, rows) as row:
                starts = {
                    name: start + (channel * g.stride("span", name) + row * g.stride("row", name))
                    for name, start in first.items()
                }
                _row(frame, starts, tile.length, work, coefficients, totals)
            done.value += rows
        for destination, total in zip(work.sums, totals, strict=True):
            destination[channel] = total.value.sum()


def _row(
    frame: Frame,
    starts: dict[str, Pointer],
    length: Value,
    work: Work,
    coefficients: list[Value],
    totals: list[Variable],
) -> None:
    b, lanes = frame.b, frame.lanes
    whole = length & -lanes

    def finish(run: Run) -> None:
        for total, part in zip(totals, run.totals(), strict=True):
            total.value += part

    step = RUN * lanes if work.sums else whole
    with b.loop(0, whole, step) as first:
        run = Run(frame, work)
        with b.loop(first, whole.min(first + step), lanes) as start:
            run.add(work.vector(Cursor(frame, starts, Lanes(start, lanes)), coefficients))
        finish(run)
    with b.when(whole < length):
        run = Run(frame, work)
        run.add(work.vector(Cursor(frame, starts, b.partial(whole, length, lanes)), coefficients))
        finish(run)
