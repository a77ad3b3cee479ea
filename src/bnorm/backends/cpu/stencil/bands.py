"""The bands of rows that a task takes, and where they lie in its buffers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from bnorm.backends.cpu.kernels.geometry import Words
from bnorm.backends.cpu.links import edges
from bnorm.backends.cpu.links.edges import Stretch
from bnorm.backends.cpu.links.frame import Frame, Rows
from bnorm.backends.cpu.stencil.tiling import Tables, Tiling, buffer_slots
from bnorm.backends.vector import Lanes, Pointer, Value
from bnorm.core.term import where


class Band(NamedTuple):
    block: Value
    sample: Value
    row: Value
    """The band's first row in a plane of the buffer, which is also its first row of the output."""


@dataclass(frozen=True)
class Slotted:
    """A buffer, indexed by the positions of a stretch."""

    first: Pointer
    slots: Pointer
    """Where each position lies, in elements."""
    lanes: int

    def __getitem__(self, position: Value) -> Value:
        return self.first[Lanes(self.slots[position], self.lanes)]

    def __setitem__(self, position: Value, value: Value) -> None:
        self.first[Lanes(self.slots[position], self.lanes)] = value


class Task:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.tiles = frame, Words(frame.tiling, Tiling._fields)
        self.register_lanes = frame.b.target.register_bytes // frame.real.itemsize
        self.first, self.stop = frame.divided.slab()

    def table(self, name: str) -> Pointer:
        """The list of that name in `Tables`. Its slots and offsets are scaled to count elements."""
        return self.frame.tiling + self.tiles.word(len(Tiling._fields) + Tables._fields.index(name))

    def registers(self) -> AbstractContextManager[Any]:
        """Loops over the first lane of each register of a vector, for code that needs many."""
        lanes, width = self.frame.lanes, self.register_lanes
        return nullcontext(0) if width == lanes else self.frame.b.loop(0, lanes, width)

    def _rows(self, name: str, row: Value) -> tuple[Value, Value]:
        """The start and stop of a tensor's rows for the band at `row`. They may lie in padding."""
        t, stop = self.tiles, row + self.tiles.band_rows
        if name != "x":
            return row - t.shared_rows if name == "dy" else row, stop
        end = stop * t.stride
        if self.frame.is_forward:
            end = (stop.min(t.output_rows) - 1) * t.stride + t.spanned_rows
        return row * t.stride - t.top, end - t.top

    def stretch(self, name: str, band: Band) -> tuple[Stretch, Pointer]:
        """The band's stretch of "x", "y" or "dy", and the slots of its positions."""
        t, (first, stop) = self.tiles, self._rows(name, band.row)
        height, width = (t.rows, t.columns) if name == "x" else (t.output_rows, t.output_columns)
        start = first.max(0)
        positions = (stop.min(height) - start).max(0) * width
        slots = self.table("inputs" if name == "x" else "outputs") + (start - first) * width
        return Stretch(band.block, (band.sample * height + start) * width, positions), slots

    def buffer(self, number: int) -> Rows:
        """One of the thread's buffers from its first plane on. `lead` slots precede that."""
        t = self.tiles
        return self.frame.local(buffer_slots(t) * number + t.lead + edges.BUFFERS_AT)

    def slotted(self, buffer: Rows, slots: Pointer) -> Slotted:
        return Slotted(buffer.first, slots, buffer.lanes)

    def clear(self, buffer: Rows, planes: Value | int) -> None:
        t = self.tiles
        with self.frame.b.loop(-t.lead, t.plane * planes + t.lead) as i:
            buffer[i] = 0

    @contextmanager
    def bands(self) -> Iterator[tuple[Band, Value]]:
        """Loops over the part's bands in each of the slab's blocks. It yields each band, and
        whether the buffers may hold stale values where that band has padding."""
        b, t = self.frame.b, self.tiles
        first = self.frame.part * t.part_pieces
        with b.loop(first, t.pieces.min(first + t.part_pieces)) as piece:
            sample, row = piece // t.bands, piece % t.bands * t.band_rows
            stop = row + t.band_rows + t.shared_rows
            is_inside = (row * t.stride >= t.top) & (row >= t.shared_rows) & (stop <= t.output_rows)
            is_inside &= stop * t.stride <= t.top + t.rows
            is_stale = (piece == first) | ((t.bands > 1) & ~is_inside)
            with b.loop(self.first, self.stop) as block:
                yield Band(block, sample, row), is_stale & (block == self.first)

    def after(self, band: Band) -> Band:
        """The band that the task takes next. It may lie past the end."""
        t, is_last = self.tiles, band.block + 1 == self.stop
        row = where(is_last, band.row + t.band_rows, band.row)
        is_in_next_sample = row >= t.bands * t.band_rows
        return Band(
            where(is_last, self.first, band.block + 1),
            where(is_in_next_sample, band.sample + 1, band.sample),
            where(is_in_next_sample, 0, row),
        )
