"""What a stage and a family of layouts know of each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bnorm.backends.cpu.kernels.frame import Frame
from bnorm.backends.cpu.vector import Lanes, Pointer, Value, Variable
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.term import fma, where

# How many terms a lane adds up in their own type before the sum moves to float64. In float32 that
# many can lose 1e-6 of their magnitudes at the very worst.
RUN = 16


class Cursor:
    """One vector's worth of every tensor."""

    def __init__(self, frame: Frame, starts: dict[str, Pointer], at: Lanes) -> None:
        self._frame = frame
        self._starts = starts
        self._at = at
        self.mask: Value | None = None
        if frame.has("mask"):
            self.mask = starts["mask"][0 if frame.signature.mask_per_row else at].repeated(at.count)

    def __getitem__(self, name: str) -> Value:
        if self._at.valid is None and PREFETCH:
            g = self._frame.geometry
            (self._starts[name] + self._at.start + self._frame.ahead(name)).prefetch(PREFETCH)
        return self._starts[name][self._at].to(self._frame.real)

    def store(self, name: str, value: Value, *, add: bool = False, again: bool = False) -> None:
        """Masked positions get 0. `again` says that the pass will read the result."""
        if self.mask is not None:
            value = where(self.mask, value, 0.0)
        pointer, at = self._starts[name], self._at
        if add:
            value += pointer[at].to(value.dtype)
        if add or again or at.valid is not None:
            pointer[at] = value
            return
        b = self._frame.b
        obstacles = where(
            self._frame.geometry.stream != 0, b.value(at.count * pointer.dtype.itemsize - 1), -1
        )
        for streams in b.either((pointer + at.start).address & obstacles == 0):
            if streams:
                pointer.stream(at, value)
            else:
                pointer[at] = value

    def counted(self, value: Value) -> Value:
        """0 in the lanes that are masked or do not exist, whatever they hold."""
        for condition in (self.mask, self._at.valid):
            if condition is not None:
                value = where(condition, value, 0.0)
        return value


import os

PREFETCH = int(os.environ.get("PF", 0))

# What one vector adds to a sum: a value, or the product of two.
Addend = Value | tuple[Value, Value]


class Work(NamedTuple):
    """What is done with a tile."""

    coefficients: Callable[[Lanes], Sequence[Value]]
    """For some channels of the slab, in float64."""
    vector: Callable[[Cursor, list[Value]], Sequence[Addend]]
    """Given the coefficients of its lanes, in `dtype`. Returns an addend for each sum."""
    dtype: DType
    sums: Sequence[Pointer] = ()
    """Where the sums of each channel go."""


class Run:
    """Short sums in the work's own type, which stay in registers."""

    def __init__(self, frame: Frame, work: Work) -> None:
        self._sums = [Variable(frame.b.value(0, work.dtype, frame.lanes)) for _ in work.sums]

    def add(self, addends: Sequence[Addend]) -> None:
        for total, addend in zip(self._sums, addends, strict=True):
            if isinstance(addend, tuple):
                total.value = fma(*addend, total.value)
            else:
                total.value += addend

    def totals(self) -> list[Value]:
        return [total.value.to(FLOAT64) for total in self._sums]
