"""What a stage sees: its operands, its slab and tile, and its scratch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bnorm.backends.cpu import tiling
from bnorm.backends.cpu.kernels.geometry import Geometry
from bnorm.backends.vector import INT, Bits, Builder, Lanes, Pointer, Value
from bnorm.backends.vector.target import Target
from bnorm.core import formulas
from bnorm.core.dtypes import BOOL, FLOAT64, DType, compute_dtype
from bnorm.core.plan import OPERANDS, TENSORS, Step
from bnorm.core.term import clip, where

# Per-channel arithmetic is in float64.
CHANNEL_LANES = tiling.line_elements(FLOAT64)

# The shared scratch holds this many per-channel vectors for each part. A run of a ghost batch
# that has a leak leaves one more, over the second part's record, which is no longer needed by then.
RECORD_FIELDS = 4

# A sweep that prefetches for itself looks about this many bytes ahead. It looks within the same row
# if that is over `LONG_ROW` times as long, and otherwise into a later row.
PREFETCH_BYTES = 1024
LONG_ROW = 16

OUTPUTS = ("y", "dx", "dresidual")


class Signature(NamedTuple):
    """What a stage's code is specialized for, apart from the stage's own options."""

    step: Step
    dtypes: tuple[tuple[str, DType], ...]
    """The names and dtypes of x, and of the other tensors and vectors that the stage uses."""
    family: str | None = None
    """The layout's family, "planar" or "interleaved", or None for a stage that sweeps no tile."""
    mask_per_row: bool = False
    mask_repeats: bool = False
    streamed: tuple[str, ...] = ()
    """The outputs that are stored past the caches, if aligned and not written in place."""
    prefetched: tuple[str, ...] = ()
    """The tensors that are fetched ahead of their use."""
    share: tuple[int, int] = (0, 1)
    """This sweep's index, and how many sweeps (one or two) share the fetching of the next slab."""

    def share_of(self, name: str) -> tuple[int, int]:
        """The `share` for one tensor. Forward's first sweep knows nothing of the residual, so the
        second fetches all of it."""
        return (0, 1) if (self.step, name) == ("forward", "residual") else self.share

    def lanes(self, target: Target) -> int:
        """How many elements a vector has: a cache line of x, or of float32 for a 16-bit x.

        Only AVX-512's registers have room to widen a whole line of 16-bit values, and they do so
        unless the mask repeats.
        """
        x = dict(self.dtypes)["x"]
        roomy = "avx512f" in target.features and not self.mask_repeats
        return tiling.line_elements(x if roomy else compute_dtype(x))

    def fills_lines(self, target: Target) -> bool:
        """Whether one vector of x is a whole cache line, and not half of one."""
        return self.lanes(target) == tiling.line_elements(dict(self.dtypes)["x"])


class Record:
    """Several float64 vectors over the channels, one after another."""

    def __init__(self, first: Pointer, channels: Value, fields: int) -> None:
        self.fields = [first + channels * i for i in range(fields)]

    def __getitem__(self, at: Lanes) -> list[Value]:
        return [field[at] for field in self.fields]

    def __setitem__(self, at: Lanes, values: Iterable[Value]) -> None:
        for field, value in zip(self.fields, values, strict=True):
            field[at] = value


class Operands(ABC):
    """What every stage knows of its job's operands, whichever way it walks its tensors."""

    lanes: int

    def __init__(
        self, b: Builder, names: tuple[str, ...], dtypes: tuple[tuple[str, DType], ...]
    ) -> None:
        """`names` are those of all operands in their order, and `dtypes` of the present ones."""
        self.b, self._names, self.dtypes = b, names, dict(dtypes)
        self.real = compute_dtype(self.dtypes["x"])
        self._operands = Pointer.at(b.arguments[1], INT)

    def has(self, name: str) -> bool:
        return name in self.dtypes

    def word(self, name: str) -> Value:
        return self._operands[self._names.index(name)]

    def scalar(self, name: str) -> Value:
        return self.word(name).view(FLOAT64)

    def constants(self, count: int, prefix: str = "") -> list[Value]:
        """An activation's constants, unless a leak stands for them."""
        values = Pointer.at(self.word(prefix + "constants"), FLOAT64)
        count = 0 if self.has(prefix + "leak") else count
        return [values[i].to(self.real).repeated(self.lanes) for i in range(count)]

    def vector(self, name: str) -> Pointer:
        return Pointer.at(self.word(name), self.dtypes[name])

    @abstractmethod
    def record(self, name: str, fields: int) -> Record:
        """The operand of that name, which has several float64 vectors."""

    def count_batch(self) -> None:
        """Adds 1 to any "counter", if this is the stage's first task."""
        if self.has("counter"):
            *_, slab, part = self.b.arguments
            with self.b.when((slab | part) == 0):
                self.vector("counter")[0] += 1

    def narrow(self, value: Value) -> Value:
        """Rounds float64 to the nearest finite value of `real`. This is a `formulas.Narrow`."""
        largest = float(np.finfo(self.real).max)
        return clip(value, -largest, largest).to(self.real).to(FLOAT64)


class Frame(Operands):
    """What one call of a stage works on. Its vectors and records start at its first channel.

    A stage without a family sweeps no tile. Its `part` is some of the slab's channels.
    """

    def __init__(self, b: Builder, signature: Signature) -> None:
        super().__init__(b, OPERANDS[signature.step], signature.dtypes)
        self.signature = signature
        self.lanes = signature.lanes(b.target)
        geometry, _, shared, self.local, slab, self.part = b.arguments
        with b.at_entry():
            self.geometry = g = Geometry(Pointer.at(geometry, INT))
        self._shared = Pointer.at(shared, FLOAT64)
        self.may_stream = self._overwrites_nothing()
        """False if a streamed output turns out to be an input. Its lines have just been read, and
        streaming would first have to evict them. A vector streams all its outputs or none."""
        self.ahead = {name: self._prefetch_distance(name) for name in signature.prefetched}

        self._group = slab // g.slabs_per_group
        self._first_in_span = slab % g.slabs_per_group * g.slab_channels
        self.channels = (g.size("span") - self._first_in_span).min(g.slab_channels)
        if signature.family is None:
            skipped = self.part * g.merge_channels
            self._first_in_span += skipped
            self.channels = (self.channels - skipped).min(g.merge_channels).max(0)
        self._first_channel = self._group * g.size("span") + self._first_in_span

    def _prefetch_distance(self, name: str) -> Value:
        g, signature = self.geometry, self.signature
        row = g.piece if signature.family == "planar" else g.slab_channels * g.inner
        sweep, sweeps = signature.share_of(name)
        next_slab = g.slab_channels * g.stride("span", name) + row * sweep // sweeps
        row *= g.fold
        elements = self.b.value(PREFETCH_BYTES // self.dtypes["x"].itemsize)
        later_row = g.stride("row", name) * g.fold * (elements // row + 1)
        soon = where(row > LONG_ROW * elements, elements, later_row)
        if signature.family == "planar" and signature.step == "forward" and signature.share[1] == 1:
            # In place, a lone sweep over planes is faster if the hardware alone looks ahead. Its
            # prefetches then ask for the line that it is about to read anyway.
            soon = where(self.may_stream, soon, 0)
        return where(g.fetches_slabs != 0, next_slab, soon)

    def _overwrites_nothing(self) -> Value:
        """Front ends let an output be exactly an input, but refuse any other overlap."""
        differ = self.b.value(True, BOOL)
        for output in self.signature.streamed:
            for name in TENSORS:
                if name != output and self.has(name):
                    differ &= self.word(name) != self.word(output)
        return differ

    def gate(self) -> Bits:
        return Bits(self.word("gate"))

    def vector(self, name: str) -> Pointer:
        first = self._first_channel % self.geometry.channels_of_a_run
        return super().vector(name) + first

    def record(self, name: str, fields: int, number: Value | int = 0) -> Record:
        start = self.geometry.channels * number * fields + self._first_channel
        first = Pointer.at(self.word(name), FLOAT64) + start
        return Record(first, self.geometry.channels, fields)

    def statistics(self, fields: int = len(formulas.Statistics._fields)) -> Record:
        return self.record("statistics", fields)

    def scratch(self, part: Value | int, fields: int, skipped: Value | int = 0) -> Record:
        """A part's record in the shared scratch, from `skipped` channels after the first."""
        channels = self.geometry.channels
        first = self._shared + (channels * part * RECORD_FIELDS + self._first_channel + skipped)
        return Record(first, channels, fields)

    @contextmanager
    def each_run(self, fields: int) -> Iterator[Record]:
        """Loops over a ghost batch's runs, and yields the first part's record in each. The frame
        must be that of a slab of the first run."""
        with self.b.loop(0, self.geometry.channels, self.geometry.channels_of_a_run) as skipped:
            yield self.scratch(0, fields, skipped)


class SlabVectors:
    """One vector's worth of the slab's channels, as `passes.ChannelVectors`."""

    def __init__(self, frame: Operands, at: Lanes, prefix: str = "") -> None:
        """`prefix` comes before the names of the operands, where a job has two norms."""
        self._frame, self._at, self._prefix, self.narrow = frame, at, prefix, frame.narrow

    def has(self, name: str) -> bool:
        return self._frame.has(self._prefix + name)

    def scalar(self, name: str) -> Value:
        return self._frame.scalar(self._prefix + name)

    def _vector(self, name: str) -> Pointer:
        return self._frame.vector(self._prefix + name)

    def __getitem__(self, name: str) -> Value:
        return self._vector(name)[self._at].to(FLOAT64)

    def statistics(self, name: str) -> formulas.Statistics[Value]:
        fields = len(formulas.Statistics._fields)
        return formulas.Statistics(*self._frame.record(self._prefix + name, fields)[self._at])

    def write(self, values: Mapping[str, Value]) -> None:
        for name, value in values.items():
            self._vector(name)[self._at] = value

    def as_stored(self, name: str, value: Value) -> Value:
        return self._vector(name).as_stored(value)

    def number(self, value: float) -> Value:
        return self._frame.b.value(value, FLOAT64, self._at.width)


class Tile:
    """The frame's part of its slab: `rows` rows from `first_row`, `length` elements a channel.

    The last parts of a shorter run have no rows, and start within the next run.
    """

    def __init__(self, frame: Frame) -> None:
        self._geometry = g = frame.geometry
        self.first_row = frame.part // g.pieces * g.part_rows
        is_last_run = frame._first_channel >= g.channels - g.channels_of_a_run
        row_count = where(is_last_run, g.row_count, g.rows_of_a_run)
        self.rows = (row_count - self.first_row).min(g.part_rows).max(0)
        start = frame.part % g.pieces * g.piece
        self.length = (g.inner - start).min(g.piece)

        self.tensors = [name for name in TENSORS if frame.has(name)]
        group = g.offsets("groups", frame._group, self.tensors)
        self._origins = {}
        for name in self.tensors:
            offset = group[name] + frame._first_in_span * g.stride("span", name)
            if name != "factor" and (name != "mask" or not frame.signature.mask_per_row):
                offset += start
            # A gate's "address" counts its bits from the start.
            first = frame.b.value(0) if name == "gate" else frame.word(name)
            self._origins[name] = Pointer.at(first, frame.dtypes[name]) + offset

    def row_bytes(self, rows: Value | int) -> dict[str, Value]:
        """How far each tensor moves over that many evenly spaced rows."""
        return {
            name: self._geometry.stride("row", name) * rows * origin.dtype.itemsize
            for name, origin in self._origins.items()
        }

    def locate(self, row: Value) -> tuple[dict[str, Pointer], Value]:
        """Returns where the tile's `row`-th row starts in each tensor, and how many rows lie evenly
        spaced from there."""
        g, index = self._geometry, self.first_row + row
        within = index % g.size("row")
        outer = g.offsets("outer_rows", index // g.size("row"), self.tensors)
        starts = {
            name: origin + (outer[name] + within * g.stride("row", name))
            for name, origin in self._origins.items()
        }
        return starts, (g.size("row") - within).min(self.rows - row)
