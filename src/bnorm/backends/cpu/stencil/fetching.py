"""Prefetching what a later vector of channels will read or write, while this one computes.

A stretch is too short, or too strided, for the hardware to see it coming. Without this a thread
would wait for memory and compute in turns.
"""

from bnorm.backends.cpu.stencil.frame import Band, ChannelBlock, Frame, Stretch
from bnorm.backends.vector import CACHE_LINE, Value
from bnorm.core.term import where

# With channels last, so many positions are asked for at a time. More would stall the core.
_LINES_AT_ONCE = 4


class Fetcher:
    """Prefetches, a few cache lines at a time, the stretch of a tensor that follows a block's."""

    def __init__(self, frame: Frame, name: str, block: ChannelBlock, band: Band) -> None:
        self._b, t, is_channels_last = frame.b, frame.tiles, frame.signature.is_channels_last
        line = CACHE_LINE // frame.dtypes["x"].itemsize
        # With channels last, several blocks share a cache line, and each fetches some of the next.
        sharing = max(line // frame.lanes, 1) if is_channels_last else 1
        ahead = _later_stretch(frame, name, block, band, sharing)
        if is_channels_last:
            own = (ahead.length + (sharing - 1)) // sharing * t.channels
            self._first, self._span = ahead.first + block.number % sharing * own, own
            self._lines, self._between = _LINES_AT_ONCE, t.channels
            self._step: Value | int = t.channels * _LINES_AT_ONCE
            self._period = _LINES_AT_ONCE * sharing
        else:
            self._first, self._span = ahead.first, ahead.length + (line - 1)
            self._lines, self._between = frame.lanes, ahead.plane
            self._step = self._period = line
        self._done = self._b.variable(0)

    def keep_pace(self, position: Value, step: int = 1) -> None:
        """Prefetches a little more. It is called in each turn of a loop that covers about as many
        positions as the stretch has, `step` at a time."""
        for _ in range(max(step // self._period, 1)):
            with self._b.when(position % max(self._period, step) < step):
                self._advance()

    def _advance(self) -> None:
        done = self._done.value
        with self._b.when(done < self._span):
            line = self._first + done
            for _ in range(self._lines):
                line.prefetch(2)
                line += self._between
            self._done.value = done + self._step


def _later_stretch(
    frame: Frame, name: str, block: ChannelBlock, band: Band, blocks: int
) -> Stretch:
    """The stretch that comes `blocks` blocks later. It may be in the next band, or past the end."""
    t = frame.tiles
    channel = (block.number + blocks) * frame.lanes
    is_in_next_band = channel >= frame.stop_channel
    row = where(is_in_next_band, band.row + t.band_rows, band.row)
    is_in_next_sample = row >= t.bands * t.band_rows
    later = Band(
        where(is_in_next_sample, band.sample + 1, band.sample), where(is_in_next_sample, 0, row)
    )
    return frame.stretch(name, where(is_in_next_band, frame.first_channel, channel), later)
