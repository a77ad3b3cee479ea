"""Prefetching what a task will read or write next, while it computes.

A thread would otherwise wait for memory and compute in turns. So a task lists the cache lines of
its next step, and each of its inner loops asks for one of them in every turn.
"""

from typing import NamedTuple

from bnorm.backends.cpu.links.frame import CHUNK, Frame, SideOfFrame
from bnorm.backends.vector import CACHE_LINE, INT, WORD, Lanes, Pointer, Value

# A list has at most so many lines, which is half of a small L2.
_MAX_LINES = 4096
_AT_ONCE = CACHE_LINE // WORD
# It is followed by a chunk's worth of an address that is in cache, so that a loop over a chunk need
# not test for its end. This is its room in a thread's scratch, in vectors.
ROOM = (_MAX_LINES + CHUNK) // _AT_ONCE + 2


class Patch(NamedTuple):
    """Consecutive rows of consecutive blocks."""

    block: Value
    blocks: Value
    row: Value
    rows: Value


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

    def add(self, name: str, side: SideOfFrame, patch: Patch) -> None:
        """Lists the lines of a patch in the order of memory. With channels first, those of a second
        sample are missed."""
        frame, b, tensor = self._frame, self._frame.b, self._frame.vector(name)
        (block, blocks, row, rows), lanes = patch, frame.lanes
        with b.when(frame.sizes.fetches != 0):
            offset = b.variable(block * side.block_step + row * side.row_step)
            # These are the number and the distance of the runs, and then of the lines in each.
            walk = [*map(b.variable, (blocks, side.block_step, rows, side.row_step))]

            def walk_by(*values: Value | int) -> None:
                for variable, value in zip(walk, values, strict=True):
                    variable.value = b.value(value)

            with b.when((side.row_step > side.block_step) & (blocks > 1)):
                walk_by(rows, side.row_step, blocks, side.block_step)
            with b.when(side.plane != 1):
                channel = row // side.plane * side.channels + block * lanes
                offset.value = channel * side.plane + row % side.plane
                walk_by(blocks * lanes, side.plane, (rows + (lanes - 1)) // lanes, lanes)
            runs, run_step, count, step = (variable.value for variable in walk)
            lines = b.positions(_AT_ONCE).to(INT) * (step * tensor.dtype.itemsize)
            with b.loop(0, runs) as run:
                room = (self._start + _MAX_LINES * WORD - self.end.value) // WORD
                with b.loop(0, count.min(room), _AT_ONCE) as i:
                    first = tensor + (offset.value + run * run_step + i * step)
                    Pointer.at(self.end.value, INT)[Lanes(i, _AT_ONCE)] = lines + first.address
                self.end.value += count.min(room) * WORD

    def close(self) -> None:
        """Ends the list, which may then be followed."""
        with self._frame.b.loop(0, CHUNK, _AT_ONCE) as i:
            Pointer.at(self.end.value, INT)[Lanes(i, _AT_ONCE)] = self._start
