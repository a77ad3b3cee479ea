"""The product of two small matrices that are in cache, for every width of vector.

The left one has `LEFT_PITCH` values in a row. The right one and the result lie in blocks of
columns, with a vector in each row. Every sum is taken in the order of its terms, whatever the
width, and starts from 0 before it is added to the result.
"""

from typing import NamedTuple

from bnorm.backends.cpu.links.fetching import Cursor
from bnorm.backends.cpu.links.frame import CHUNK
from bnorm.backends.vector import INT, Builder, Lanes, Pointer, Value, Variable
from bnorm.backends.vector.target import Target
from bnorm.core import region
from bnorm.core.dtypes import DType
from bnorm.core.term import fma, where

# One cache line more than a power of two spreads the rows over all sets of the cache.
LEFT_PITCH = CHUNK + 16
# The sums of this many registers of columns are taken at once, for 8 rows if there are 32 registers
# and otherwise for 4. That leaves a register for each of the columns and one for the left value.
VECTORS = 3
ROWS = 8


class Signature(NamedTuple):
    real: DType
    is_transposed: bool
    """Whether the left matrix is used with its rows as columns."""


class Blocked(NamedTuple):
    """A matrix in blocks of columns."""

    first: Pointer
    block_step: Value
    row_step: Value | int


class Product:
    """A call of the function. It returns the place that it has reached in the list of lines."""

    ARGUMENTS = 15

    def __init__(self, b: Builder, signature: Signature) -> None:
        words, (left, *sizes, room, place, end, pace) = b.arguments[:6], b.arguments[6:]
        self.b, self.real = b, signature.real
        self.rows, self.columns, self.depth, self.adds = sizes
        self.result, self.right = (
            Blocked(Pointer.at(words[i], self.real), *words[i + 1 : i + 3]) for i in (0, 3)
        )
        self.left, self.room = Pointer.at(left, self.real), Pointer.at(room, self.real)
        self.row_step, self.depth_step = (
            (1, LEFT_PITCH) if signature.is_transposed else (LEFT_PITCH, 1)
        )
        self.lanes = region.block_channels(self.real)
        self.width = b.target.register_bytes // self.real.itemsize
        self.lines = Cursor(place, end, pace)

    def column(self, matrix: Blocked, column: Value) -> Pointer:
        return matrix.first + (column // self.lanes * matrix.block_step + column % self.lanes)

    # `pairs` overrides these three.

    def prepare(self) -> None:
        pass

    def panel(self, columns: list[Value]) -> list[Pointer]:
        """Where the right matrix has the registers that start at these columns."""
        return [self.column(self.right, column) for column in columns]

    def add_term(self, total: Value, value: Value, vector: Value) -> Value:
        return fma(value, vector, total)


def _most_rows(target: Target) -> int:
    return ROWS if target.register_bytes == 64 or not target.is_x86 else ROWS // 2


def turns(target: Target, real: DType, rows: Value, columns: Value, depth: Value) -> Value:
    """About how many turns the innermost loop takes for a product of these sizes."""
    at_once = VECTORS * target.register_bytes // real.itemsize
    return rows * depth * ((columns + (at_once - 1)) // at_once) // _most_rows(target)


def call(
    function: Value,
    result: Blocked,
    left: Pointer,
    right: Blocked,
    sizes: tuple[Value, Value, Value],
    adds: Value,
    room: Pointer,
    lines: Cursor,
) -> None:
    """Emits a call. `sizes` are the result's rows and columns, and a depth of at most `CHUNK`.

    `room` is for `pairs`.
    """
    matrices = (word for m in (result, right) for word in (m.first.address, *m[1:]))
    rest = left.address, *sizes, adds.to(INT), room.address
    lines.place.value = function.b.call(function, *matrices, *rest, *lines.words)


def _tile(p: Product, row: Value, rows: int, results: list[Pointer], rights: list[Pointer]) -> None:
    b, left = p.b, p.left + row * p.row_step
    sums = [[Variable(b.value(0, p.real, p.width)) for _ in rights] for _ in range(rows)]
    p.lines.before_chunk()
    with b.loop(0, p.depth) as term:
        p.lines.fetch_one()
        vectors = [right[Lanes(term * p.right.row_step, p.width)] for right in rights]
        values = left + term * p.depth_step
        for i, own in enumerate(sums):
            value = values[i * p.row_step].repeated(p.width)
            for total, vector in zip(own, vectors, strict=True):
                total.value = p.add_term(total.value, value, vector)
    targets = [result + row * p.result.row_step for result in results]
    for adds in b.either(p.adds != 0):
        for i, own in enumerate(sums):
            at = Lanes(i * p.result.row_step, p.width)
            for target, total in zip(targets, own, strict=True):
                target[at] = target[at] + total.value if adds else total.value


def multiply(p: Product) -> None:
    b, most_rows = p.b, _most_rows(p.b.target)
    p.prepare()
    column = b.variable(0)
    with b.loop_while(lambda: column.value < p.columns):
        left = (p.columns - column.value) // p.width
        # A single vector has too few sums to keep the multipliers busy, so four make two pairs.
        count = where(left == VECTORS + 1, VECTORS - 1, left.min(VECTORS))
        for vectors in b.cases(count, range(VECTORS, 0, -1)):
            columns = [column.value + i * p.width for i in range(vectors)]
            results, rights = [p.column(p.result, c) for c in columns], p.panel(columns)
            row = b.variable(0)
            for rows in (most_rows >> i for i in range(most_rows.bit_length())):
                with b.loop_while(lambda row=row, rows=rows: row.value + rows <= p.rows):  # type: ignore[misc]
                    _tile(p, row.value, rows, results, rights)
                    row.value += rows
        column.value += count * p.width
    b.leave(p.lines.place.value)
