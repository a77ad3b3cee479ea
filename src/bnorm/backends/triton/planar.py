"""A slab is one channel, and a step one vector of it.

Steps run on from one row to the next, so planes of any size fill the blocks.
"""

from bnorm.backends.triton.frame import Channels
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Block, Tile


class Planar(Tile):
    def _place(self) -> None:
        exists = self._slab < self.frame.size("channels")
        self.channels = Channels(self.frame, self._slab, exists, owns=self._part == 0)
        self.record = self._part + 1
        self.step_size = self.frame.form.vector

    def _block(self, steps: Value, inside: Value) -> Block:
        frame, length = self.frame, self.frame.size("length")
        row, lanes = steps // length, frame.arange(frame.form.vector)
        column = (steps - row * length) * frame.form.vector + lanes
        inside = inside.like(column)
        return Block(frame, lambda name: self._offsets(name, self._slab, row, column), inside)

    def total(self, values: Value) -> Value:
        return values.sum(1).sum(0)
