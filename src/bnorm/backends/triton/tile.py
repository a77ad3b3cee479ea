"""The interface between a kernel and a family of layouts. The kernel walks a `Tile` in `Block`s,
and `planar` and `interleaved` say where those lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bnorm.backends.triton.frame import Frame, SlabVectors
from bnorm.backends.triton.source import INT32, Value, Variable
from bnorm.core.plan import GATE_BITS_IN_A_BYTE
from bnorm.core.term import where

# The mean of 16 normal values is off by a standard deviation once in 16,000 times, and that of 32
# once in 65 million. One tile that sums again can double the time of a launch.
FEWEST_SAMPLES, MOST_SAMPLES = 16, 64
# 2**10 over the golden ratio: its multiples spread evenly, and follow no period of an image.
_GOLDEN = 633
_GATE_BITS = GATE_BITS_IN_A_BYTE["triton"]

# Such a function takes a tensor's name, and gives the offsets of a block in that tensor.
Offsets = Callable[[str], Value]


class Block:
    """A block of every tensor, as `passes.Elements`. Each tensor is loaded at most once."""

    def __init__(self, frame: Frame, offsets: Offsets, inside: Value, vector: int) -> None:
        """Each row of the block is made of aligned runs of `vector` elements."""
        self._has_whole_bytes = vector % _GATE_BITS == 0
        self._frame, self._offsets, self._inside = frame, offsets, inside
        self._loaded: dict[str, Value] = {}
        self.has = frame.has
        self._counts = inside
        if frame.has("mask"):
            self._counts = inside & self._load("mask")

    def _load(self, name: str) -> Value:
        if name not in self._loaded:
            self._loaded[name] = self._frame.pointer(name).load(self._offsets(name), self._inside)
        return self._loaded[name]

    def __getitem__(self, name: str) -> Value:
        return self._load(name).to(self._frame.real)

    def store(self, name: str, value: Value, *, add: bool = False) -> None:
        if self.has("mask"):
            value = self.counted(value)
        value = value + self[name] if add else value
        self._frame.pointer(name).store(self._offsets(name), self._inside, value)

    def _by_byte(self, values: Value) -> Value:
        """The block with an axis for the bits of one byte of the gate."""
        height, width = self._frame.form.block
        return values.like(self._offsets("gate")).reshaped(height, width // _GATE_BITS, _GATE_BITS)

    def _bytes(self) -> tuple[Value, Value]:
        """Returns the offsets of the block's bytes in the gate, and which of those bytes exist."""
        is_first = self._frame.arange(_GATE_BITS) == 0
        offsets = where(is_first, self._by_byte(self._offsets("gate")), 0).sum(2)
        exist = where(is_first, self._by_byte(self._inside).to(INT32), 0).sum(2) != 0
        return offsets >> (_GATE_BITS.bit_length() - 1), exist

    def gate(self) -> Value:
        frame, pointer = self._frame, self._frame.pointer("gate")
        if not self._has_whole_bytes:
            offsets = self._offsets("gate")
            loaded = pointer.load(offsets // _GATE_BITS, self._inside).to(frame.index)
            return (loaded >> (offsets % _GATE_BITS) & 1) != 0
        loaded = pointer.load(*self._bytes()).to(frame.index).with_last_axis()
        return (loaded >> frame.arange(_GATE_BITS) & 1).reshaped(*frame.form.block) != 0

    def store_gate(self, is_open: Value) -> None:
        frame, is_open = self._frame, is_open & self._counts
        if self._has_whole_bytes:
            bits = self._by_byte(is_open).to(frame.index) << frame.arange(_GATE_BITS)
            frame.pointer("gate").store(*self._bytes(), bits.sum(2))
            return
        offsets = self._offsets("gate")
        byte = offsets // _GATE_BITS
        place = (byte % INT32.itemsize * 8 + offsets % _GATE_BITS).to(INT32)
        # Given two axes, Triton may lay an atomic's threads along the rows, and then repeat the
        # float64 work of every column in each thread.
        operands = byte // INT32.itemsize, is_open, is_open.to(INT32) << place
        frame.pointer("gate").set_bits(*(each.like(offsets).flattened() for each in operands))

    def counted(self, value: Value | float) -> Value:
        """Returns `value` with 0 in the lanes that are masked or do not exist."""
        return where(self._counts, value, 0.0)


class Walk(NamedTuple):
    """A tile's steps of one kind, from `start` to `stop`. A block is a run of them."""

    start: Value
    stop: Value
    step_size: int
    """How many values of a channel a step holds."""
    block: Callable[[Value, Value], Block]
    """Makes a block from a column of steps, and a column that says which of them exist."""


class Tile(ABC):
    """One program's share of a slab."""

    channels: SlabVectors
    record: Value
    """The number of this tile's record among those of each of `channels`."""
    _first_channel: Value
    """The first channel of this slab, or of any other slab in the same run."""
    _walks: list[Walk]
    _thread_sums_shape: tuple[int, ...]
    _sampled_steps = FEWEST_SAMPLES

    def __init__(self, frame: Frame, *, backwards: bool = False) -> None:
        """A second sweep goes `backwards`, to start with what the first has left in the cache."""
        self.frame, self._k = frame, frame.k
        slabs = frame.size("slabs")
        program = slabs * frame.size("parts") - 1 - frame.program if backwards else frame.program
        self._slab, self._part = program % slabs, program // slabs
        self._place()

    @abstractmethod
    def _place(self) -> None:
        """Finds the slab's channels, and sets the attributes that are declared above."""

    @abstractmethod
    def _thread_sums(self, values: Value) -> Value:
        """Adds up those values of a block that one thread holds of one channel."""

    @abstractmethod
    def total(self, values: Value) -> Value:
        """The sum over each channel of a block, or of its `_thread_sums`."""

    def _share(self, kind: str) -> tuple[Value, Value]:
        """Where this tile starts and stops among the slab's "steps" or "edge_steps"."""
        count, each = self.frame.size(kind), self.frame.size(f"{kind}_in_a_tile")
        if self.frame.form.has_runs:
            last_run = self.frame.size("channels") - self.frame.size("channels_of_a_run")
            shorter = self.frame.size(f"{kind}_of_a_run")
            count = where(self._first_channel >= last_run, count, shorter)
        start = (self._part * each).min(count)
        return start, (start + each).min(count)

    def _along(self, kind: str, axes: int, index: Value, name: str) -> Iterator[Value]:
        """What each "group" or "row" axis adds to the offset of the `index`-th position."""
        for i in range(axes):
            position = index
            if i < axes - 1:
                index, position = self.frame.divide(index, f"{kind}{i}")
            yield position * self.frame.size(f"{kind}{i}_{name}")

    def _row_start(self, name: str, group: Value, row: Value) -> Value:
        """The offset of a row in the tensor `name`, in the unit of that tensor's strides."""
        first, *others = (
            *self._along("group", self.frame.form.group_axes, group, name),
            *self._along("row", self.frame.form.row_axes, row, name),
        )
        return sum(others, first)

    def each(self, work: Callable[[Block], object], *, backwards: bool = True) -> None:
        """Walks the tile, by default from its end, where a walk for its sums has just been."""
        height = self.frame.form.block[0]
        for walk in self._walks:
            with self._k.loop(walk.start, walk.stop, height) as first:
                if backwards:
                    first = walk.start + (walk.stop - 1 - first) // height * height
                steps = first + self.frame.arange(height).as_column()
                work(walk.block(steps, steps < walk.stop))

    def sums(self, work: Callable[[Block], Sequence[Value]], count: int) -> list[Value]:
        """The number of values in each channel, and then the sums of `work`'s `count` addends."""
        frame, masked = self.frame, self.frame.has("mask")
        zeros = self._k.number(0, frame.real, self._thread_sums_shape)
        totals = [Variable(zeros) for _ in range(count + masked)]

        def add(block: Block) -> None:
            addends = [block.counted(1)] * masked + [*work(block)]
            for total, addend in zip(totals, addends, strict=True):
                total.set(total.get() + self._thread_sums(addend))

        self.each(add, backwards=False)
        first, *others = ((walk.stop - walk.start) * walk.step_size for walk in self._walks)
        size = sum(others, first).to(frame.real)
        return [size] * (not masked) + [self.total(total.get()) for total in totals]

    def sample(self) -> Block:
        """A block of a few steps from all over the tile, for a first guess at the mean."""
        start, stop, _, block = self._walks[0]
        spread = self.frame.arange(self._sampled_steps).as_column() * _GOLDEN & 1023
        steps = start + (spread * (stop - start) >> 10)
        return block(steps, steps < stop)
