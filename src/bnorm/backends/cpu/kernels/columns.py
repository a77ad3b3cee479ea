"""Tables with an entry for each column of an interleaved row, in the thread's own scratch."""

from bnorm.backends.cpu.kernels.frame import CHANNEL_LANES, Frame
from bnorm.backends.cpu.vector import Pointer, Value
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.term import where

# The most that any stage needs: four coefficients, and two tables for each of three sums.
TABLES = 10


class Columns:
    """Each table has a spare vector at its end, so that whole vectors can be read and written."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self.width = frame.channels * frame.geometry.inner
        self.folded_width = self.width * frame.geometry.fold

    def table(self, index: Value | int, dtype: DType) -> Pointer:
        return Pointer.at(self._frame.local + self._frame.geometry.table_bytes * index, dtype)

    def spread(self, table: Pointer) -> None:
        """Turn a table of channels into one of columns."""
        b, g, lanes = self._frame.b, self._frame.geometry, self._frame.lanes
        with b.loop(0, where(g.inner > 1, self._frame.channels, 0)) as from_last:
            channel = self._frame.channels - 1 - from_last
            value = table[channel]
            for at in b.vectors(g.inner, lanes):
                (table + channel * g.inner)[at] = value
        filled = b.variable(self.width)
        with b.loop_while(lambda: filled.value < self.folded_width):
            more = filled.value.min(self.folded_width - filled.value)
            with b.masked_vectors(more, lanes) as at:
                (table + filled.value)[at] = table[at]
            filled.value += more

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
