"""The tile of a planar layout. A slab is one channel, and a step is one aligned vector of it.

Steps run on from one row to the next, so planes of any size fill the blocks. A row that does not
start or end on a vector's boundary leaves a few values before its first vector and after its last.
Every row leaves equally many. They are its edge, which a second walk takes one value at a step.
"""

from bnorm.backends.triton.frame import SlabVectors
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Block, Tile, Walk
from bnorm.core.layout import BROADCAST
from bnorm.core.term import where


class Planar(Tile):
    def _place(self) -> None:
        exists = self._slab < self.frame.size("channels")
        self.channels = SlabVectors(self.frame, self._slab, exists, owns=self._part == 0)
        self.record, self._first_channel = self._part, self._slab
        height, self._vector = self.frame.form.block
        self._thread_sums_shape = height, 1
        self._walks = [Walk(*self._share("steps"), self._vector, self._vectors)]
        if self._vector > 1:
            self._walks.append(Walk(*self._share("edge_steps"), 1, self._edges))

    def _head(self, row: Value) -> Value:
        """How many values of a row come before its first vector."""
        return -self._row_start("x", self._slab, row) & (self._vector - 1)

    def _offsets(self, name: str, row: Value, column: Value) -> Value:
        start = self._row_start(name, self._slab, row)
        is_per_row = name == "factor" or (name == "mask" and self.frame.form.mask_per_row)
        return start.like(column) if is_per_row else start + column

    def _vectors(self, steps: Value, inside: Value) -> Block:
        row, position = self.frame.divide(steps, "length")
        vector, lanes = self._vector, self.frame.arange(self._vector)

        def offsets(name: str) -> Value:
            if name in BROADCAST:
                return self._offsets(name, row, self._head(row) + position * vector + lanes)
            # Rounding up skips the head too, and shows the compiler that the result is aligned.
            last = self._offsets(name, row, position * vector + (vector - 1))
            return (last >> (vector.bit_length() - 1)) * vector + lanes

        return Block(self.frame, offsets, inside.like(lanes), vector)

    def _edges(self, steps: Value, inside: Value) -> Block:
        row, position = self.frame.divide(steps, "edge")
        in_vectors = self.frame.size("length") * self._vector
        column = where(position < self._head(row), position, position + in_vectors)
        return Block(self.frame, lambda name: self._offsets(name, row, column), inside, 1)

    def _thread_sums(self, values: Value) -> Value:
        return values.sum(1).as_column()

    def total(self, values: Value) -> Value:
        return values.sum(1).sum(0)
