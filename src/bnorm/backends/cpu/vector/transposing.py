"""Transposing a square of vectors, in shuffles that every target has as single instructions."""

from bnorm.backends.cpu.vector.value import Value

# Shuffles are cheapest within lanes of this many bytes, or of whole such lanes.
_GROUP_BYTES = 16


def _within_groups(rows: list[Value]) -> list[Value]:
    """Transposes each square of one group's width. There are as many rows as that."""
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


def _of_groups(rows: list[Value]) -> list[Value]:
    """Transposes whole groups. There are as many rows as each has groups."""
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
    size = min(_GROUP_BYTES // rows[0].dtype.itemsize, len(rows))
    squares = [_within_groups(rows[i : i + size]) for i in range(0, len(rows), size)]
    columns = [_of_groups([square[i] for square in squares]) for i in range(size)]
    return [column[group] for group in range(len(squares)) for column in columns]
