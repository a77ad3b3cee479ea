"""The tile of an interleaved layout. A slab is a run of columns, and a step is one row of it.

Short planes, and rows that were joined to make whole vectors, put a channel in several columns.
Each column then leaves its own record.
"""

from bnorm.backends.triton.frame import SlabVectors
from bnorm.backends.triton.slabs import AMD_WARP, WARP
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import FEWEST_SAMPLES, MOST_SAMPLES, Block, Tile, Walk
from bnorm.core.layout import BROADCAST


class Interleaved(Tile):
    def _place(self) -> None:
        frame, form, width = self.frame, self.frame.form, self.frame.form.block[1]
        span, inner = frame.size("span"), frame.size("inner")
        columns = frame.size("length") * form.vector
        slabs_per_group = (columns + (width - 1)) // width
        self._group = self._slab // slabs_per_group
        self._column = self._slab % slabs_per_group * width + frame.arange(width)
        self._exists = self._column < columns

        plane = self._column // inner
        repeat = plane // span * inner + self._column % inner
        owns = self._exists & (repeat + self._part == 0)
        self._first_channel = self._group * span
        self.channels = SlabVectors(frame, self._first_channel + plane % span, self._exists, owns)
        self.record = self._part * frame.size("repeats") + repeat
        self._walks = [Walk(*self._share("steps"), 1, self._rows)]
        # A step has only one value of a channel, so the sample takes as many as a block has.
        self._sampled_steps = min(max(form.block[0], FEWEST_SAMPLES), MOST_SAMPLES)
        # The threads cover this many rows with one vector each, and then start over.
        rows = max(form.warps * WARP, AMD_WARP) * form.vector // width
        self._thread_sums_shape = min(rows, form.block[0]), width

    def _rows(self, steps: Value, inside: Value) -> Block:
        form = self.frame.form

        def offsets(name: str) -> Value:
            start = self._row_start(name, self._group, steps)
            if name not in BROADCAST:
                return start * form.vector + self._column
            is_per_row = name == "factor" or form.mask_per_row
            return start.like(self._column) if is_per_row else start + self._column

        return Block(self.frame, offsets, inside & self._exists, form.vector)

    def _thread_sums(self, values: Value) -> Value:
        rows, width = self._thread_sums_shape
        turns = self.frame.form.block[0] // rows
        return values if turns == 1 else values.reshaped(turns, rows, width).sum(0)

    def total(self, values: Value) -> Value:
        return values.sum(0)
