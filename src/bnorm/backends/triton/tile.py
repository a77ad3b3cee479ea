"""What a kernel and a family of layouts know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from bnorm.backends.triton.frame import Channels, Frame
from bnorm.backends.triton.source import Value, Variable
from bnorm.core.formulas import Affine, Slope
from bnorm.core.term import fma, where

# The mean of this many normal values is off by a standard deviation once in 16,000 times.
SAMPLES = 16
# 2**10 over the golden ratio: its multiples spread evenly, and follow no period of an image.
_GOLDEN = 633

Coefficients = TypeVar("Coefficients", Affine[Value], Slope[Value])
# What one block adds to a sum: a value, or the product of two.
Addend = Value | tuple[Value, Value]


class Block:
    """A block of every tensor, as `passes.Elements`. Each is loaded once."""

    def __init__(self, frame: Frame, offsets: Callable[[str], Value], inside: Value) -> None:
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

    def counted(self, value: Value | float) -> Value:
        """0 in the lanes that are masked or do not exist, whatever they hold."""
        return where(self._counts, value, 0.0)


class Tile(ABC):
    """One program's share: steps `start` to `stop` of a slab. A block is a run of steps."""

    channels: Channels
    record: Value
    """The number of this tile's record in the scratch, for each of `channels`."""
    step_size: int
    """How many values of a channel a step holds."""

    def __init__(self, frame: Frame, *, backwards: bool = False) -> None:
        """A second sweep goes `backwards`, to start with what the first has left in the cache."""
        self.frame, self._k = frame, frame.k
        slabs = frame.size("slabs")
        program = slabs * frame.size("parts") - 1 - frame.program if backwards else frame.program
        self._slab, self._part = program % slabs, program // slabs
        length = frame.size("run") * frame.form.block[0]
        self._start = self._part * length
        self._stop = (self._start + length).min(frame.size("steps"))
        self._place()
        self._resident = self._block_from(self._start) if frame.form.resident else None

    @abstractmethod
    def _place(self) -> None:
        """Find the slab's channels."""

    @abstractmethod
    def _block(self, steps: Value, inside: Value) -> Block:
        """Both are columns."""

    @abstractmethod
    def total(self, values: Value) -> Value:
        """The sum of a block over each channel."""

    def _along(self, kind: str, axes: int, index: Value, name: str) -> Iterator[Value]:
        """What each "group" or "row" axis adds to the offset of the `index`-th position."""
        for i in range(axes):
            size = self.frame.size(f"{kind}{i}")
            yield (index if i == axes - 1 else index % size) * self.frame.size(f"{kind}{i}_{name}")
            index //= size

    def _offsets(self, name: str, group: Value, row: Value, column: Value) -> Value:
        form = self.frame.form
        first, *others = (
            *self._along("group", form.group_axes, group, name),
            *self._along("row", form.row_axes, row, name),
        )
        if name == "mask" and form.mask_per_row:
            return sum(others, first).like(column)
        return sum(others, first) * form.vector + column

    def _block_from(self, first: Value) -> Block:
        steps = first + self.frame.arange(self.frame.form.block[0]).as_column()
        return self._block(steps, steps < self._stop)

    def each(self, work: Callable[[Block], object]) -> None:
        def body(first: Value) -> None:
            work(self._block_from(first))

        if self._resident:
            work(self._resident)
        else:
            self._k.loop(self._start, self._stop, self.frame.form.block[0], body)

    def sums(self, work: Callable[[Block], Sequence[Addend]], count: int) -> list[Value]:
        """The number of values in each channel, and then the sums of `work`'s `count` addends."""
        frame, masked = self.frame, self.frame.has("mask")
        zeros = self._k.number(0, frame.real, frame.form.block)
        totals = [Variable(zeros) for _ in range(count + masked)]

        def add(block: Block) -> None:
            for total, addend in zip(
                totals, [block.counted(1)] * masked + [*work(block)], strict=True
            ):
                old = total.get()
                total.set(fma(*addend, old) if isinstance(addend, tuple) else old + addend)

        self.each(add)
        size = ((self._stop - self._start) * self.step_size).to(frame.real)
        return [size] * (not masked) + [self.total(total.get()) for total in totals]

    def sample(self) -> Block:
        """A few steps from all over the tile."""
        if self._resident:
            return self._resident
        spread = self.frame.arange(SAMPLES).as_column() * _GOLDEN & 1023
        steps = self._start + spread * (self._stop - self._start) // 1024
        return self._block(steps, steps < self._stop)

    def coefficients(self, values: Coefficients) -> Coefficients:
        """Per-channel values in the type of x's arithmetic."""
        return type(values)(*(value.to(self.frame.real) for value in values))
