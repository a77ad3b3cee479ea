"""Functions that copy some rows of a block between a tensor and a buffer with a vector for each.

They serve the tensors that have their channels first, and a last block that is not whole. Each is
compiled once for a pair of dtypes, so that no stage depends on a layout.
"""

from typing import NamedTuple

from bnorm.backends.vector import Builder, Lanes, Pointer, Value
from bnorm.backends.vector.transposing import transposed
from bnorm.core.dtypes import DType, compute_dtype


class Signature(NamedTuple):
    tensor: DType
    buffer: DType
    lanes: int
    is_inward: bool
    """Whether the buffer is written. Its lanes past the last channel get some finite or other
    values of the tensor's, and are ignored on the way out."""


class Move:
    """A call `(tensor, buffer, channels, plane, first channel, first row, rows)`."""

    ARGUMENTS = 7

    def __init__(self, b: Builder, signature: Signature) -> None:
        self.b, self.lanes, self.is_inward = b, signature.lanes, signature.is_inward
        tensor, buffer, self.channels, self.plane, self.channel, self.row, self.rows = b.arguments
        self.tensor = Pointer.at(tensor, signature.tensor)
        self.buffer = Pointer.at(buffer, signature.buffer)


def _along_channels(m: Move) -> None:
    b = m.b
    partial = b.partial(m.channel, m.channels, m.lanes)
    for is_whole in b.either(m.channel + m.lanes <= m.channels):
        at = partial.whole if is_whole else partial._replace(is_full=False)
        with b.loop(0, m.rows) as i:
            row, slot = m.tensor + (m.row + i) * m.channels, Lanes(i * m.lanes, m.lanes)
            if m.is_inward:
                m.buffer[slot] = row[at]
            else:
                row[at] = m.buffer[slot]


def _squares(m: Move, planes: Pointer, slots: Pointer, count: Value, width: int) -> None:
    """Transposes `count` positions, which are at least `width`, in squares of that size."""
    b, last = m.b, m.channels - m.channel - 1
    with b.loop(0, m.lanes if m.is_inward else (last + 1).min(m.lanes), width) as lane:
        # A channel past the end stands for the last one, which is written after it.
        starts = [planes + (lane + i).min(last) * m.plane for i in range(width)]
        with b.loop(0, count, width) as position:
            position = position.min(count - width)  # The last square overlaps the one before.
            at, square = Lanes(position, width), slots + (position * m.lanes + lane)
            places = [Lanes(i * m.lanes, width) for i in range(width)]
            if m.is_inward:
                for place, value in zip(places, transposed([s[at] for s in starts]), strict=True):
                    square[place] = value
            else:
                values = transposed([square[place] for place in places])
                for start, value in reversed([*zip(starts, values, strict=True)]):
                    start[at] = value


def _along_planes(m: Move) -> None:
    b = m.b
    widest = max(compute_dtype(p.dtype).itemsize for p in (m.tensor, m.buffer))
    register = min(b.target.register_bytes // widest, m.lanes)
    done = b.variable(0)
    sample = b.variable(m.row // m.plane)
    position = b.variable(m.row % m.plane)
    with b.loop_while(lambda: done.value < m.rows):
        count = (m.plane - position.value).min(m.rows - done.value)
        planes = m.tensor + ((sample.value * m.channels + m.channel) * m.plane + position.value)
        widths = sorted({register, min(register, 4), 1}, reverse=True)
        chosen = b.variable(1)
        for width in reversed(widths):
            with b.when(count >= width):
                chosen.value = b.value(width)
        for width in b.cases(chosen.value, widths):
            _squares(m, planes, m.buffer + done.value * m.lanes, count, width)
        done.value += count
        sample.value, position.value = sample.value + 1, b.value(0)


def move(m: Move) -> None:
    for has_channels_last in m.b.either(m.plane == 1):
        (_along_channels if has_channels_last else _along_planes)(m)
