"""The product on a processor's dot products of bfloat16, which take two terms at once.

Both matrices are rounded to bfloat16 first, and term `t` shares a word with term `t + half`. The
instructions take subnormals for 0.
"""

from dataclasses import replace

from bnorm.backends.cpu.links.frame import CHUNK
from bnorm.backends.cpu.pointwise.product import LEFT_PITCH, VECTORS, Product
from bnorm.backends.vector import INT32, Lanes, Pointer, Value
from bnorm.backends.vector.target import Target
from bnorm.backends.vector.types import INT16, llvm_type
from bnorm.core.dtypes import FLOAT32
from bnorm.core.term import where

_LANES = 16
# The room for the pairs of the right matrix, and then that for both, in vectors.
_RIGHT_ROOM = VECTORS * CHUNK // 2
ROOM = _RIGHT_ROOM + CHUNK * LEFT_PITCH // _LANES


def with_instructions(target: Target) -> Target:
    return replace(target, cpu="cooperlake")


def _intrinsic(name: str, like: Value, *arguments: Value) -> Value:
    """LLVM still takes these with integers for bfloat16, for which llvmlite has no type."""
    name, returned = f"llvm.x86.avx512bf16.{name}.512", llvm_type(like.dtype, like.lanes)
    result = like.b.intrinsic(name, returned, *(argument.ir for argument in arguments))
    return Value(like.b, result, like.dtype, like.lanes)


def _paired(first: Value, second: Value, has_second: Value) -> Value:
    halves = _intrinsic("cvtne2ps2bf16", first.view(INT16), where(has_second, second, 0.0), first)
    return halves.pick([lane + side for lane in range(_LANES) for side in (0, _LANES)]).view(
        FLOAT32
    )


class PairedProduct(Product):
    """Its `room` gets the pairs, which then stand for the matrices."""

    def prepare(self) -> None:
        b, given, depth = self.b, self.left, self.depth
        self._whole_depth, self._given_step = depth, self.right.row_step
        self.right = self.right._replace(row_step=_LANES)
        self.depth = (depth + 1) // 2
        self.left = self.room + _RIGHT_ROOM * _LANES
        is_transposed = self.depth_step != 1
        lines, length = (self.depth, self.rows) if is_transposed else (self.rows, self.depth)
        with b.loop(0, lines) as line, b.loop(0, length, _LANES) as start:
            at = Lanes(line * LEFT_PITCH + start, _LANES)
            terms = line.to(INT32) if is_transposed else b.positions(_LANES) + start.to(INT32)
            has_second = terms < (depth - self.depth).to(INT32)
            second = given + self.depth * self.depth_step
            self.left[at] = _paired(given[at], second[at], has_second)

    def panel(self, columns: list[Value]) -> list[Pointer]:
        packed = [self.room + i * (CHUNK // 2 * _LANES) for i in range(len(columns))]
        with self.b.loop(0, self.depth) as term:
            later = term + self.depth
            at, second = (
                Lanes(t * self._given_step, _LANES)
                for t in (term, later.min(self._whole_depth - 1))
            )
            for target, given in zip(packed, super().panel(columns), strict=True):
                target[Lanes(term * _LANES, _LANES)] = _paired(
                    given[at], given[second], later < self._whole_depth
                )
        return packed

    def add_term(self, total: Value, value: Value, vector: Value) -> Value:
        return _intrinsic("dpbf16ps", total, total, value.view(INT32), vector.view(INT32))
