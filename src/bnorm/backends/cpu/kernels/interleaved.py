"""Tiles whose rows hold many channels.

Coefficients and sums are laid out in tables with one entry per column. A block of rows is taken
one vector of columns at a time, so that each entry is loaded once for the block.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from bnorm.backends.cpu.kernels.cursor import Cursor, Run, Work
from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame, Tile
from bnorm.backends.cpu.vector import Lanes, Pointer, Value
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.term import where

# The most tables that any stage needs: four coefficients and three sums.
TABLES = 7


class _Tables:
    """Sums come first, then coefficients. Each has a spare vector at its end."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.width = frame.channels * frame.geometry.inner

    def at(self, index: Value | int, dtype: DType) -> Pointer:
        return Pointer.at(self._frame.local + self._frame.geometry.table_bytes * index, dtype)

    def spread(self, index: Value, dtype: DType) -> None:
        """Turn a table of channels into one of columns."""
        b, g, lanes = self._frame.b, self._frame.geometry, self._frame.lanes
        table = self.at(index, dtype)
        with b.loop(0, where(g.inner > 1, self._frame.channels, 0)) as from_last:
            channel = self._frame.channels - 1 - from_last
            value = table[channel]
            for at in b.vectors(g.inner, lanes):
                (table + channel * g.inner)[at] = value
        with b.loop(self.width, self.width * g.fold) as column:
            table[column] = table[column - self.width]

    def collect(self, index: int, destination: Pointer) -> None:
        """Add up the columns of each channel."""
        b, g = self._frame.b, self._frame.geometry
        table = self.at(index, FLOAT64)
        with b.loop(1, g.fold) as repeat, b.loop(0, self.width) as column:
            table[column] += table[repeat * self.width + column]
        for one_column_each in b.either(g.inner == 1):
            if one_column_each:
                with b.masked_vectors(self.width, CHANNEL_LANES) as at:
                    destination[at] = table[at]
                continue
            with b.loop(0, self._frame.channels) as channel:
                total = b.variable(b.value(0, FLOAT64, CHANNEL_LANES))
                with b.masked_vectors(g.inner, CHANNEL_LANES) as at:
                    total.value += (table + channel * g.inner)[at]
                destination[channel] = total.value.sum()


@contextmanager
def _blocks(
    frame: Frame, tile: Tile, width: Value
) -> Iterator[tuple[dict[str, Pointer], Value, Value]]:
    """Loops over the tile. Yields a block's start, its number of folded rows, and their width."""
    b, g = frame.b, frame.geometry
    done = b.variable(0)
    with b.loop_while(lambda: done.value < tile.rows):
        first, available = tile.locate(done.value)
        # Rows left over from folding come last, as one shorter row.
        fold = available.min(g.fold)
        rows = available // fold
        with b.loop(0, rows, g.block_rows) as row:
            starts = {n: start + row * fold * g.stride("row", n) for n, start in first.items()}
            yield starts, (rows - row).min(g.block_rows), width * fold
        done.value += rows * fold


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    b, g, lanes = frame.b, frame.geometry, frame.lanes
    frame.ahead = lambda name: g.ahead * g.fold * g.stride("row", name)
    tables = _Tables(frame)
    sums = [tables.at(i, FLOAT64) for i in range(len(work.sums))]
    with b.masked_vectors(frame.channels, CHANNEL_LANES) as at:
        values = work.coefficients(at)
        used = len(sums) + len(values)
        assert used <= TABLES
        for index, value in enumerate(values, len(sums)):
            tables.at(index, work.dtype)[at._replace(valid=None)] = value.to(work.dtype)
    with b.loop(len(sums), used) as table:
        tables.spread(table, work.dtype)
    with b.loop(0, tables.width * g.fold, lanes) as column:
        for total in sums:
            total[Lanes(column, lanes)] = 0

    with _blocks(frame, tile, tables.width) as (first, rows, width):
        for at in b.vectors(width, lanes):
            entries = at._replace(valid=None)
            coefficients = [tables.at(i, work.dtype)[entries] for i in range(len(sums), used)]
            run = Run(frame, work)
            with b.loop(0, rows) as row:
                starts = {n: s + row * (g.fold * g.stride("row", n)) for n, s in first.items()}
                run.add(work.vector(Cursor(frame, starts, at), coefficients))
            for total, part in zip(sums, run.totals(), strict=True):
                total[entries] += part

    for index, destination in enumerate(work.sums):
        tables.collect(index, destination)
