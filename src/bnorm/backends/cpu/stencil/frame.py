"""What a stage of the convolution sees: its operands, its slab and part, and its scratch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from bnorm.backends.cpu.kernels.frame import Record, SlabVectors, narrowed
from bnorm.backends.cpu.kernels.geometry import Words
from bnorm.backends.cpu.stencil.tiling import TAPS_AT_ONCE, Tables, Tiling
from bnorm.backends.vector import INT, Builder, Lanes, Pointer, Value
from bnorm.core import depthwise
from bnorm.core.dtypes import FLOAT64, DType, compute_dtype
from bnorm.core.formulas import Affine, Statistics
from bnorm.core.term import where

# Forward takes one more operand: the batch's moments, which a plain norm's "reduce" finds first.
OPERANDS = depthwise.OPERANDS | {"forward": (*depthwise.OPERANDS["forward"], "moments")}

# These are the slots of the coefficients of a vector of channels: the `Affine` of the norm before
# the convolution and of the one after it, the kernel's bias, and then one weight for each tap.
BEFORE, AFTER, KERNEL_BIAS = 0, len(Affine._fields), 2 * len(Affine._fields)
WEIGHTS = KERNEL_BIAS + 1
# A backward pass has no second norm, so the `Slope` takes that norm's slots.
SLOPE = AFTER
# These are the slots of its sums in each part. From `TAP_SUMS` on there is one for each tap.
SUM_G, SUM_GU, SUM_DY, TAP_SUMS = range(4)
# Positions are brought in and out this many at a time, and so no sum over them is longer.
CHUNK = 64


class Signature(NamedTuple):
    step: str
    dtypes: tuple[tuple[str, DType], ...]
    is_channels_last: bool
    lanes: int
    has_norm: bool


class Scratch(NamedTuple):
    """The scratch's sizes, in vectors. Kernels and their program both compute them with `of`."""

    coefficients: Any
    """How many coefficients each vector of channels has."""
    sums: Any
    """How many sums each vector of channels has in each part."""
    buffer: Any
    """How many slots each of a thread's buffers has."""

    @staticmethod
    def of(tiles: Any) -> "Scratch":
        buffer = tiles.lead + tiles.planes * tiles.plane + tiles.lead
        return Scratch(WEIGHTS + tiles.taps, TAP_SUMS + tiles.taps + TAPS_AT_ONCE, buffer)


class ChannelBlock(NamedTuple):
    """One vector of channels."""

    channel: Value
    coefficients: Pointer
    number: Value


class Band(NamedTuple):
    sample: Value
    row: Value
    """The band's first row in a plane of the buffer, which is also its first row of the output."""


class Stretch(NamedTuple):
    """The rows of a tensor that a band reads or writes, for one vector of channels."""

    first: Pointer
    length: Value
    """How many positions the rows have."""
    slots: Pointer
    """Where each position lies in a buffer."""
    plane: Value
    """How many positions a whole sample has."""


class Frame:
    """What one call of a stage works on. Its vectors start at channel 0, and not at the slab.

    With the `prefix` "after_", the operands are those of the norm after the convolution.
    """

    def __init__(self, b: Builder, signature: Signature, prefix: str = "") -> None:
        self.b, self.signature, self._prefix = b, signature, prefix
        self.dtypes, self.lanes = dict(signature.dtypes), signature.lanes
        self.real = compute_dtype(self.dtypes["x"])
        self.register_lanes = min(self.lanes, b.target.register_bytes // self.real.itemsize)
        geometry, operands, self._shared, self._local, slab, self.part = b.arguments
        with b.at_entry():
            self._geometry = Pointer.at(geometry, INT)
        self.tiles = t = Words(self._geometry, Tiling._fields)
        self._operands, self._sizes = Pointer.at(operands, INT), Scratch.of(t)
        self.first_channel = slab * t.slab_channels
        is_last = slab == t.slabs - 1
        self.stop_channel = where(is_last, t.channels, self.first_channel + t.slab_channels)
        self._blocks = (t.channels + (self.lanes - 1)) // self.lanes

    def has(self, name: str) -> bool:
        return self._prefix + name in self.dtypes

    def _word(self, name: str) -> Value:
        return self._operands[OPERANDS[self.signature.step].index(self._prefix + name)]

    def scalar(self, name: str) -> Value:
        return self.b.value(1, FLOAT64) if name == "scale" else self._word(name).view(FLOAT64)

    def constants(self, count: int) -> list[Value]:
        values = Pointer.at(self._word("constants"), FLOAT64)
        return [values[i].to(self.real).repeated(self.lanes) for i in range(count)]

    def vector(self, name: str) -> Pointer:
        return Pointer.at(self._word(name), self.dtypes[self._prefix + name])

    def record(self, name: str, fields: int) -> Record:
        return Record(Pointer.at(self._word(name), FLOAT64), self.tiles.channels, fields)

    def statistics(self) -> Record:
        return self.record("statistics", len(Statistics._fields))

    def narrow(self, value: Value) -> Value:
        return narrowed(value, self.real)

    def table(self, name: str) -> Pointer:
        """The list of that name in `Tables`. Its slots and offsets are scaled to count elements."""
        return self._geometry + self.tiles.word(len(Tiling._fields) + Tables._fields.index(name))

    def slot(self, index: Value | int) -> Lanes:
        return Lanes(index * self.lanes, self.lanes)

    def registers(self) -> AbstractContextManager[Any]:
        """Loops over the first lane of each register of a vector, for code that needs many."""
        is_one = self.register_lanes == self.lanes
        return nullcontext(0) if is_one else self.b.loop(0, self.lanes, self.register_lanes)

    @contextmanager
    def blocks(self) -> Iterator[ChannelBlock]:
        """Loops over the slab's vectors of channels. The last overlaps the one before it, so that
        none is masked."""
        with self.b.loop(self.first_channel, self.stop_channel, self.lanes) as start:
            channel = start.min(self.stop_channel - self.lanes)
            yield ChannelBlock(channel, self.coefficients(start), start // self.lanes)

    def coefficients(self, start: Value) -> Pointer:
        """The coefficients of the vector that would start at `start` if it did not overlap."""
        offset: Value = start * self._sizes.coefficients
        return Pointer.at(self._shared, self.real) + offset

    def _rows(self, name: str, row: Value) -> tuple[Value, Value]:
        """The start and stop of a tensor's rows for the band at `row`. They may lie in padding."""
        t, stop = self.tiles, row + self.tiles.band_rows
        if name in ("y", "dy"):
            return row - t.shared_rows if name == "dy" else row, stop
        end = stop * t.stride
        if self.signature.step == "forward":
            end = (stop.min(t.output_rows) - 1) * t.stride + t.spanned_rows
        return row * t.stride - t.top, end - t.top

    def stretch(self, name: str, channel: Value, band: Band) -> Stretch:
        t, is_input, rows = self.tiles, name in ("x", "dx"), self._rows(name, band.row)
        height, width = (t.rows, t.columns) if is_input else (t.output_rows, t.output_columns)
        start = rows[0].max(0)
        length, plane = (rows[1].min(height) - start).max(0) * width, height * width
        if self.signature.is_channels_last:
            offset = (band.sample * plane + start * width) * t.channels + channel
        else:
            offset = (band.sample * t.channels + channel) * plane + start * width
        slots = self.table("inputs" if is_input else "outputs") + (start - rows[0]) * width
        return Stretch(self.vector(name) + offset, length, slots, plane)

    def affine(self, block: ChannelBlock, first: int) -> Affine[Value]:
        return Affine(
            *(block.coefficients[self.slot(first + i)] for i in range(len(Affine._fields)))
        )

    def sums(self, block: ChannelBlock, part: Value) -> Pointer:
        first = (
            Pointer.at(self._shared, FLOAT64) + self._blocks * self._sizes.coefficients * self.lanes
        )
        offset: Value = (part * self._blocks + block.number) * self._sizes.sums
        sums: Pointer = first + offset * self.lanes
        return sums

    def clear_sums(self, block: ChannelBlock) -> None:
        sums = self.sums(block, self.part)
        with self.b.loop(0, self._sizes.sums) as i:
            sums[self.slot(i)] = 0

    def chunk(self) -> Pointer:
        """The thread's room for `CHUNK` transposed positions, which comes before its buffers."""
        return Pointer.at(self._local, self.real)

    def buffer(self, number: int) -> Pointer:
        """The start of the first plane of one of the thread's buffers. `lead` slots precede it."""
        offset: Value = self._sizes.buffer * number + self.tiles.lead + CHUNK
        return self.chunk() + offset * self.lanes

    def clear(self, buffer: Pointer, planes: Value | int) -> None:
        t = self.tiles
        with self.b.loop(-t.lead, t.plane * planes + t.lead) as i:
            buffer[self.slot(i)] = 0

    @contextmanager
    def pieces(self) -> Iterator[tuple[Band, Value]]:
        """Loops over the part's bands. It yields each band, and whether the buffers may hold stale
        values where that band has padding."""
        t = self.tiles
        first = self.part * t.part_pieces
        with self.b.loop(first, t.pieces.min(first + t.part_pieces)) as piece:
            row = piece % t.bands * t.band_rows
            stop = row + t.band_rows + t.shared_rows
            is_inside = (row * t.stride >= t.top) & (row >= t.shared_rows) & (stop <= t.output_rows)
            is_inside &= stop * t.stride <= t.top + t.rows
            yield Band(piece // t.bands, row), (piece == first) | ((t.bands > 1) & ~is_inside)


def channels(frame: Any, at: Lanes) -> SlabVectors:
    """The channels `at` as a plain norm's `SlabVectors`, which work with a stencil's frame too."""
    return SlabVectors(frame, at)
