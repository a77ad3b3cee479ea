"""Tables with an entry for each channel or interleaved column, in the thread's own scratch."""

from collections.abc import Callable, Sequence

from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame
from bnorm.backends.vector import Lanes, Pointer, Value
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.term import where

# No stage needs more tables than for six coefficients, before and after they are spread to columns.
# Each sum takes two tables, but comes with fewer coefficients.
TABLES = 12
# The same goes for the five that `passes.further_coefficients` may add.
FURTHER_TABLES = 10


class Columns:
    """The tables of one slab. Each ends in a spare vector, so that whole vectors can be used."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.width = frame.channels * frame.geometry.inner
        self.folded_width = self.width * frame.geometry.fold

    def table(self, index: Value | int, dtype: DType) -> Pointer:
        return Pointer.at(self._frame.local + self._frame.geometry.table_bytes * index, dtype)

    def spare(self, count: int, dtype: DType) -> list[Pointer]:
        """Returns `count` tables that a sweep with one coefficient and `count` sums leaves free."""
        assert 1 + 3 * count <= TABLES
        return [self.table(i, dtype) for i in range(TABLES - count, TABLES)]

    def of_channels(
        self, compute: Callable[[Lanes], Sequence[Value]], dtype: DType, aside: Value | None = None
    ) -> list[Pointer]:
        """Fills a table for each value of `compute`, by channel, and returns the first tables.

        If `aside` is true at run time, the values go to the tables after the returned ones instead,
        for `spread` to read.
        """
        b = self._frame.b
        with b.masked_vectors(self._frame.channels, CHANNEL_LANES) as at:
            values = compute(at)
            first = 0 if aside is None else where(aside, b.value(len(values)), 0)
            for index, value in enumerate(values):
                self.table(first + index, dtype)[at.whole] = value.to(dtype)
        return [self.table(index, dtype) for index in range(len(values))]

    def spread(self, sources: list[Pointer], tables: list[Pointer]) -> None:
        """Copies each channel's entry in `sources` to its `inner` columns in `tables`. What a
        vector writes too far, the next channel overwrites."""
        b, inner, lanes = self._frame.b, self._frame.geometry.inner, self._frame.lanes
        with b.loop(0, self._frame.channels) as channel:
            values = [source[channel] for source in sources]
            with b.loop(channel * inner, (channel + 1) * inner, lanes) as column:
                for table, value in zip(tables, values, strict=True):
                    table[Lanes(column, lanes)] = value

    def repeat(self, table: Pointer) -> None:
        """Repeats the columns once for each of the joined rows, and clears the spare vector."""
        b, lanes = self._frame.b, self._frame.lanes
        filled = b.variable(self.width)
        with b.loop_while(lambda: filled.value < self.folded_width):
            more = filled.value.min(self.folded_width - filled.value)
            with b.masked_vectors(more, lanes) as at:
                (table + filled.value)[at] = table[at]
            filled.value += more
        # Whatever lay here could be subnormal, and cost some processors 150 cycles in every row.
        table[Lanes(self.folded_width, lanes)] = 0

    def collect(self, table: Pointer, destination: Pointer) -> None:
        """Add up the columns of each channel."""
        b, g = self._frame.b, self._frame.geometry
        repeats = b.variable(g.fold)
        with b.loop_while(lambda: repeats.value > 1):
            half = repeats.value // 2
            repeats.value -= half
            with b.masked_vectors(half * self.width, CHANNEL_LANES) as at:
                table[at] += (table + repeats.value * self.width)[at]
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
