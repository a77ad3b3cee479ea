"""Moving positions between a tensor, in either layout, and vectors of channels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bnorm.backends.cpu.stencil.fetching import Fetcher
from bnorm.backends.cpu.stencil.frame import CHUNK, Frame, Stretch
from bnorm.backends.cpu.stencil.tiling import SLAB_MULTIPLE
from bnorm.backends.vector import Lanes, Pointer, Value
from bnorm.backends.vector.transposing import transposed
from bnorm.core.term import where


class Chunk(NamedTuple):
    """Up to `CHUNK` positions of a stretch."""

    frame: Frame
    start: Value
    stop: Value
    values: Pointer
    step: Value | int

    @contextmanager
    def positions(self, fetcher: Fetcher | None = None) -> Iterator[tuple[Value, Lanes]]:
        """Loops over the positions. Yields each one's index in the stretch and in `values`."""
        place = self.frame.b.variable(0)
        with self.frame.b.loop(self.start, self.stop) as position:
            if fetcher is not None:
                fetcher.keep_pace(position)
            yield position, Lanes(place.value, self.frame.lanes)
            place.value += self.step


def _transpose(frame: Frame, stretch: Stretch, start: Value, stop: Value, inward: bool) -> None:
    """Copies positions from the channels' planes to the frame's chunk if `inward`, or else back."""
    b, lanes, chunk, planes = frame.b, frame.lanes, frame.chunk(), stretch.first + start
    count = stop - start
    for fills_vectors in b.either(count >= lanes):
        if not fills_vectors:
            with b.loop(0, lanes) as channel, b.loop(0, count) as position:
                there, here = channel * stretch.plane + position, position * lanes + channel
                if inward:
                    chunk[here] = planes[there]
                else:
                    planes[there] = chunk[here]
            continue
        with b.loop(0, count, lanes) as first:
            # The last square overlaps the one before.
            first = first.min(count - lanes)
            rows, slots = [planes + first], chunk + first * lanes
            while len(rows) < lanes:
                rows.append(rows[-1] + stretch.plane)
            if inward:
                for i, value in enumerate(transposed([row[Lanes(0, lanes)] for row in rows])):
                    slots[frame.slot(i)] = value
            else:
                values = transposed([slots[frame.slot(i)] for i in range(lanes)])
                for row, value in zip(rows, values, strict=True):
                    row[Lanes(0, lanes)] = value


@contextmanager
def chunks(frame: Frame, stretch: Stretch, *, inward: bool) -> Iterator[Chunk]:
    """Loops over a stretch, whose values the body reads if `inward`, and otherwise writes."""
    b, start = frame.b, frame.b.variable(0)
    with b.loop_while(lambda: start.value < stretch.length):
        first = start.value
        # If the last chunk would not fill a square, the chunk before it leaves it a square more.
        left = stretch.length - first
        stop = first + where(left > CHUNK, (left - SLAB_MULTIPLE & -SLAB_MULTIPLE).min(CHUNK), left)
        if frame.signature.is_channels_last:
            step = frame.tiles.channels
            yield Chunk(frame, first, stop, stretch.first + first * step, step)
        else:
            if inward:
                _transpose(frame, stretch, first, stop, inward)
            yield Chunk(frame, first, stop, frame.chunk(), frame.lanes)
            if not inward:
                _transpose(frame, stretch, first, stop, inward)
        start.value = stop
