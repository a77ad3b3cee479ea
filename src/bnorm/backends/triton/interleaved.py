"""A slab is a run of columns, and a step one row of it.

Short planes, and rows that were joined to make whole vectors, put a channel in several columns.
Each column then leaves its own record.
"""

from bnorm.backends.triton.frame import Channels
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Block, Tile


class Interleaved(Tile):
    step_size = 1

    def _place(self) -> None:
        frame, width = self.frame, self.frame.form.block[1]
        span, inner = frame.size("span"), frame.size("inner")
        columns = frame.size("length") * frame.form.vector
        slabs_per_group = (columns + (width - 1)) // width
        self._group = self._slab // slabs_per_group
        self._column = self._slab % slabs_per_group * width + frame.arange(width)
        self._exists = self._column < columns

        plane = self._column // inner
        repeat = plane // span * inner + self._column % inner
        owns = self._exists & (repeat + self._part == 0)
        self.channels = Channels(frame, self._group * span + plane % span, self._exists, owns)
        self.record = self._part * frame.size("repeats") + repeat + 1

    def _block(self, steps: Value, inside: Value) -> Block:
        return Block(
            self.frame,
            lambda name: self._offsets(name, self._group, steps, self._column),
            inside & self._exists,
        )

    def total(self, values: Value) -> Value:
        return values.sum(0)
