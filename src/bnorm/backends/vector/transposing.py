"""Transposing a square of vectors, in shuffles that every target has as single instructions."""

from bnorm.backends.vector.value import Value

# A group is this many bytes of a vector. Shuffles are cheapest if they stay within groups, or move
# whole groups.
_GROUP_BYTES = 16


def _transpose_within_groups(rows: list[Value]) -> list[Value]:
    """Transposes the square in each group. `rows` has one vector for each lane of a group."""
    size, lanes = len(rows), rows[0].lanes
    half = size // 2
    orders = [
        [
            g + start + i + side
            for g in range(0, lanes, size)
            for i in range(half)
            for side in (0, lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].pick(order, rows[i + half]) for i in range(half) for order in orders]
    return rows


def _transpose_whole_groups(rows: list[Value]) -> list[Value]:
    """Transposes with groups as the elements. `rows` has one vector for each group of a vector."""
    lanes = rows[0].lanes
    size = lanes // len(rows)
    orders = [
        [g + i for g in range(start, 2 * lanes, 2 * size) for i in range(size)]
        for start in (0, size)
    ]
    for _ in range(len(rows).bit_length() - 1):
        rows = [
            rows[i].pick(order, rows[i + 1]) for order in orders for i in range(0, len(rows), 2)
        ]
    return rows


def transposed(rows: list[Value]) -> list[Value]:
    if len(rows) == 1:
        return rows
    size = min(_GROUP_BYTES // rows[0].dtype.itemsize, len(rows))
    squares = [_transpose_within_groups(rows[i : i + size]) for i in range(0, len(rows), size)]
    columns = [_transpose_whole_groups([square[i] for square in squares]) for i in range(size)]
    return [column[group] for group in range(len(squares)) for column in columns]
