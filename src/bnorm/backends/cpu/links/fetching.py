"""Prefetching what a task will read or write next, while it computes.

A thread would otherwise wait for memory and compute in turns. So a task lists the cache lines of
its next step, and its inner loops ask for one in every turn, moving through the list at an even
pace. Lines that were asked for all at once would stall the core as loads do.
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


_FRACTION_BITS = 8


class Patch(NamedTuple):
    """Consecutive rows of consecutive blocks."""

    block: Value
    blocks: Value
    row: Value
    rows: Value


class Cursor:
    """A place in a list of lines. It and the others count fractions of a word from address 0."""

    def __init__(self, place: Value, end: Value, pace: Value) -> None:
        self.place, self.end, self.pace = map(place.b.variable, (place, end, pace))

    @property
    def words(self) -> tuple[Value, Value, Value]:
        """What another function needs to go on from here."""
        return self.place.value, self.end.value, self.pace.value

    def before_chunk(self) -> None:
        """Call this before every `CHUNK` calls of `fetch_one`."""
        self.place.value = self.place.value.min(self.end.value)

    def fetch_one(self) -> None:
        entry = Pointer.at((self.place.value >> _FRACTION_BITS) * WORD, INT)
        Pointer.at(entry[0], INT).prefetch(2)
        self.place.value += self.pace.value


class Queue(Cursor):
    """The list at the start of a thread's scratch. It is filled, closed, and then followed."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._lines = frame, frame.local(0).first.view(INT)
        self._count, zero = frame.b.variable(0), frame.b.value(0)
        super().__init__(zero, zero, zero)
        self.close(zero)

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
                room = _MAX_LINES - self._count.value
                with b.loop(0, count.min(room), _AT_ONCE) as i:
                    first = tensor + (offset.value + run * run_step + i * step)
                    self._lines[Lanes(self._count.value + i, _AT_ONCE)] = lines + first.address
                self._count.value += count.min(room)

    def close(self, turns: Value) -> None:
        """Ends the list, and spreads it over about that many calls of `fetch_one`."""
        count, start = self._count.value, self._lines.address
        with self._frame.b.loop(0, CHUNK, _AT_ONCE) as i:
            self._lines[Lanes(count + i, _AT_ONCE)] = start
        self.place.value = start // WORD << _FRACTION_BITS
        self.end.value = self.place.value + (count << _FRACTION_BITS)
        self.pace.value = ((count << _FRACTION_BITS) // turns.max(1) + 1).min(1 << _FRACTION_BITS)
        self._count.value = start.b.value(0)
