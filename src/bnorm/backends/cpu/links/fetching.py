"""Prefetching what a task will read or write next, while it computes.

A thread would otherwise wait for memory and compute in turns. So a task lists the cache lines of
its next step, and each of its inner loops asks for one of them in every turn.
"""

from bnorm.backends.cpu.links.frame import CHUNK, Frame, SideOfFrame
from bnorm.backends.vector import CACHE_LINE, INT, WORD, Lanes, Pointer, Value
from bnorm.core.term import where

# A list has at most so many lines, which is a quarter of a small L2.
_MAX_LINES = 2048
_AT_ONCE = CACHE_LINE // WORD
# It is followed by a chunk's worth of an address that is in cache, so that a loop over a chunk need
# not test for its end. This is its room in a thread's scratch, in vectors.
ROOM = (_MAX_LINES + CHUNK) // _AT_ONCE + 2


class Cursor:
    """A place in a list of lines that ends at the address `end`."""

    def __init__(self, place: Value, end: Value) -> None:
        self.place, self.end = place.b.variable(place), place.b.variable(end)

    def before_chunk(self) -> None:
        """Call this before every `CHUNK` calls of `fetch_one`."""
        self.place.value = self.place.value.min(self.end.value)

    def fetch_one(self) -> None:
        Pointer.at(Pointer.at(self.place.value, INT)[0], INT).prefetch(2)
        self.place.value += WORD


class Queue(Cursor):
    """The list at the start of a thread's scratch."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._start = frame, frame.local(0).first.address
        super().__init__(self._start, self._start)
        self.close()

    def clear(self) -> None:
        self.place.value = self.end.value = self._start

    def add(self, name: str, side: SideOfFrame, block: Value, row: Value, rows: Value) -> None:
        """Lists the lines of some rows of a block. With channels first, that is only roughly so."""
        frame, b, tensor = self._frame, self._frame.b, self._frame.vector(name)
        size, lanes, is_planar = tensor.dtype.itemsize, frame.lanes, side.plane != 1
        room = (self._start + _MAX_LINES * WORD - self.end.value) // WORD
        with b.when(frame.sizes.fetches != 0):
            offset = b.variable(block * side.block_step + row * side.row_step)
            with b.when(is_planar):
                channel = row // side.plane * side.channels + block * lanes
                offset.value = channel * side.plane + row % side.plane
            first, step = (tensor + offset.value).address, side.row_step * size
            between = where(is_planar, side.plane * size, step)
            lines = b.positions(_AT_ONCE).to(INT) * between + first
            with b.loop(0, rows.min(room), _AT_ONCE) as i:
                # With channels first, the same rows of each channel make a line.
                further = (i & -lanes) * step + (i & lanes - 1) * between
                Pointer.at(self.end.value, INT)[Lanes(0, _AT_ONCE)] = lines + further
                self.end.value += CACHE_LINE

    def close(self) -> None:
        """Ends the list, which may then be followed."""
        with self._frame.b.loop(0, CHUNK, _AT_ONCE) as i:
            Pointer.at(self.end.value, INT)[Lanes(i, _AT_ONCE)] = self._start
