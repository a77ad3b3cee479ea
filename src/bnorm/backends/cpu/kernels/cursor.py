"""The interface between a stage and a family of layouts. The stage describes its `Work`, and the
family calls it with a `Cursor` at each vector. The loops that both families use are here too."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from bnorm.backends.cpu.kernels.frame import OUTPUTS, Frame
from bnorm.backends.vector import CACHE_LINE, Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from bnorm.core.term import fma, where

# How many additions in a row a lane makes in the work's own type before its sum moves to float64.
# In float32 that many can lose 1e-6 of the magnitudes added, at the very worst.
SHORT_SUM = 16
# Aligning a row's stores takes one more masked vector, which pays in a row of this many vectors.
ALIGN_FROM_VECTORS = 4
# Stores that are narrower than a cache line and not streamed straddle two lines only now and then,
# so aligning those pays only in a longer row.
ALIGN_NARROW_STORES_FROM_VECTORS = 16
# Rows that lie a multiple of this apart share their cache sets, and streaming them then stalls.
SAME_SETS_BYTES = 16 << 10

# With these dtypes of dy and dresidual, dy's NaNs are made quiet as they are loaded. It is the one
# way for a signalling NaN to reach the rounding to bfloat16, which takes only quiet ones.
_NAN_QUIETING_DTYPES = FLOAT32, BFLOAT16

# Where the current row starts in each tensor, by the tensor's name.
Starts = dict[str, Pointer]


class Place(NamedTuple):
    """One vector of a row."""

    at: Lanes
    streams: bool = False
    """Whether its outputs are aligned, and are to be stored past the caches."""
    phase: Value | None = None
    """Where the vector starts within a repeating mask, or None if the mask does not repeat."""
    wraps: bool = False
    """Whether the vector passes the end of that mask, and goes on at its start."""


class Cursor:
    """One vector's worth of every tensor, as `passes.Elements`."""

    def __init__(self, frame: Frame, starts: Starts, place: Place) -> None:
        self._frame, self._starts, g = frame, starts, frame.geometry
        self._at, self._streams, phase, wraps = place
        at = self._at
        self.mask: Value | None = None
        if phase is not None:
            mask = starts["mask"]
            self.mask = (
                mask.wrapping(phase, g.inner, at.width) if wraps else mask[Lanes(phase, at.width)]
            )
        elif frame.has("mask"):
            self.mask = starts["mask"][0 if frame.signature.mask_per_row else at].repeated(at.width)
        # Planes are mostly fetched a slab ahead, which is too much for the first level of cache.
        level = 2 if frame.signature.family == "planar" else 1
        for name in frame.signature.prefetched:
            fetched = frame.b.value(at.start)
            if frame.signature.share_of(name)[1] == 2:
                fetched >>= g.fetches_slabs
            (starts[name] + frame.ahead[name] + fetched).prefetch(level)

    def has(self, name: str) -> bool:
        return self._frame.has(name)

    def __getitem__(self, name: str) -> Value:
        if name == "factor":
            return self._starts[name][0].to(self._frame.real).repeated(self._at.width)
        frame, loaded = self._frame, self._starts[name][self._at]
        if (
            name == "dy"
            and frame.has("dresidual")
            and (frame.dtypes["dy"], frame.dtypes["dresidual"]) == _NAN_QUIETING_DTYPES
        ):
            loaded = where(loaded != loaded, math.nan, loaded)
        return loaded.to(frame.real)

    def store(self, name: str, value: Value, *, add: bool = False) -> None:
        if self.mask is not None:
            value = where(self.mask, value, 0.0)
        pointer, at = self._starts[name], self._at
        if add:
            value += pointer[at].to(value.dtype)
        if self._streams and name in self._frame.signature.streamed:
            pointer.stream(at, value)
        else:
            pointer[at] = value

    def _gate_bits(self) -> Lanes:
        return self._at._replace(start=self._starts["gate"].address + self._at.start)

    def gate(self) -> Value:
        return self._frame.gate()[self._gate_bits()]

    def store_gate(self, is_open: Value) -> None:
        is_open = is_open if self.mask is None else is_open & self.mask
        self._frame.gate().set(self._gate_bits(), is_open)

    def counted(self, value: Value) -> Value:
        """Returns `value` with 0 in the lanes that are masked or do not exist."""
        for condition in (self.mask, self._at.valid):
            if condition is not None:
                value = where(condition, value, 0.0)
        return value


# What one vector adds to a sum: a value, or the product of two.
Addend = Value | tuple[Value, Value]


class Work(NamedTuple):
    """What a stage does with a tile. The family decides in which order the vectors come."""

    coefficients: Callable[[Lanes], Sequence[Value]]
    """Computes the coefficients of some channels of the slab, in float64."""
    vector: Callable[[Cursor, list[Value]], Sequence[Addend]]
    """Processes one vector, given its lanes' coefficients in `dtype`. Returns each sum's addend."""
    dtype: DType
    sums: Sequence[Pointer] = ()
    """Where the sums of each channel go."""


class ShortSums:
    """The sums of a short run of vectors, kept in registers in the work's own type."""

    def __init__(self, frame: Frame, work: Work) -> None:
        self._sums = [Variable(frame.b.value(0, work.dtype, frame.lanes)) for _ in work.sums]

    def add(self, addends: Sequence[Addend]) -> None:
        for total, addend in zip(self._sums, addends, strict=True):
            if isinstance(addend, tuple):
                total.value = fma(*addend, total.value)
            else:
                total.value += addend

    def sums(self) -> list[Value]:
        return [total.value for total in self._sums]


@contextmanager
def rows(first: Starts, strides: dict[str, Value], count: Value) -> Iterator[Starts]:
    """Loops `count` times, moving each tensor on by its stride in bytes."""
    addresses = {name: Variable(pointer.address) for name, pointer in first.items()}
    with count.b.loop(0, count):
        yield {name: Pointer.at(addresses[name].value, p.dtype) for name, p in first.items()}
        for name, address in addresses.items():
            address.value += strides[name]


@contextmanager
def stretches(
    frame: Frame, work: Work, starts: Starts, length: Value
) -> Iterator[tuple[Value, Value]]:
    """Loops over the start and stop of up to two stretches of a row, the second of them aligned.

    Work with sums gets the row whole, because addresses must not decide the order of a sum.
    """
    b = frame.b
    if work.sums:
        yield b.value(0), length
        return
    output = next(starts[name] for name in OUTPUTS if name in starts)
    head = -output.address // output.dtype.itemsize % (CACHE_LINE // output.dtype.itemsize)
    is_narrow = b.target.register_bytes < CACHE_LINE and not frame.signature.streamed
    vectors = ALIGN_NARROW_STORES_FROM_VECTORS if is_narrow else ALIGN_FROM_VECTORS
    start = b.variable(0)
    stop = b.variable(where((head > 0) & (length >= vectors * frame.lanes), head, length))
    with b.loop_while(lambda: start.value < length):
        yield start.value, stop.value
        start.value, stop.value = stop.value, length


class RowBlock(NamedTuple):
    """Rows that take turns at each vector."""

    strides: dict[str, Value]
    """How many bytes apart they lie in each tensor."""
    rows: Value

    def can_stream(self, frame: Frame, name: str) -> Value:
        """Whether all rows of that tensor can be streamed, if its first one can."""
        if not frame.signature.fills_lines(frame.b.target):
            # Half of a line would leave the core while the other rows have their turn.
            return self.rows == 1
        stride = self.strides[name]
        return (self.rows == 1) | ((stride % CACHE_LINE == 0) & (stride % SAME_SETS_BYTES != 0))


def is_whole_lines(first: Pointer, length: Value) -> Value:
    """Whether so many elements fill whole cache lines. Vectors of half a line stream only then: a
    line that is streamed in part, and stored in the rest, stalls both."""
    return (first.address | length * first.dtype.itemsize) % CACHE_LINE == 0


def places(
    frame: Frame, starts: Starts, start: Value, stop: Value, block: RowBlock | None = None
) -> Iterator[Place]:
    """Emits the loops over a stretch of one row, or of a `block` of rows.

    It yields once for each kind of vector: streamed, whole, and the masked tail. The caller emits
    its loop body each time.
    """
    b, lanes = frame.b, frame.lanes
    aligned = b.value(True, BOOL)
    for name in frame.signature.streamed:
        first = starts[name] + start
        if lanes * first.dtype.itemsize < CACHE_LINE:
            aligned &= is_whole_lines(first, stop - start)
        else:
            aligned &= first.address % CACHE_LINE == 0
        if block is not None:
            aligned &= block.can_stream(frame, name)
    for streams in b.either(aligned & frame.may_stream) if frame.signature.streamed else [False]:
        with b.whole_vectors(start, stop, lanes) as at:
            yield Place(at, streams)
    with b.tail(start, stop, lanes) as at:
        yield Place(at)
