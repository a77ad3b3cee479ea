"""How a layout is cut into tiles. The cut fixes the order of summation, so it depends on the layout
and the dtype alone: never on threads, addresses or the machine.

A slab is a run of channels. A tile is one part of a slab: some of its rows, and of very long planar
rows only a piece.
"""

import math
from typing import NamedTuple

from bnorm.core.dtypes import DType, compute_dtype
from bnorm.core.layout import Layout

# A vector is one cache line of arithmetic on every target. Narrower ones use several registers.
VECTOR_BYTES = 64

# A tile should outweigh its set-up, yet leave many workers even shares, and fit L2 in case its sums
# have to be redone.
TILES = 256
MIN_TILE_BYTES = 64 << 10
MAX_TILE_BYTES = 512 << 10

# The widest interleaved row: its coefficients and sums have to share L1 with the data.
MAX_COLUMNS = 1024
# Shorter rows are joined, which spreads the set-up of a block over more vectors.
MIN_COLUMNS = 64
# A part leaves 32 bytes of sums per channel, which this many values keep near 2% of the tensor.
MIN_PART_VALUES = 512


def lanes(dtype: DType) -> int:
    return VECTOR_BYTES // compute_dtype(dtype).itemsize


class Tiling(NamedTuple):
    slab_channels: int
    part_rows: int
    piece: int
    """How many of a channel's `inner` elements a tile takes from each row."""
    fold: int
    """How many interleaved rows are taken as one, to fill the vectors."""
    slabs_per_group: int
    slabs: int
    pieces: int
    parts: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _share(total: int, most: int, multiple: int = 1) -> int:
    """The size of even shares of `total`, about `most` at most, and a multiple where they split."""
    size = _ceil_div(total, _ceil_div(total, max(most, 1))) if total else 1
    return min(_ceil_div(size, multiple) * multiple, max(total, 1))


def _planar(layout: Layout, elements: int, vector: int, reduces: bool) -> tuple[int, int, int, int]:
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    piece = _share(inner, elements, vector)
    if reduces:
        part_rows = _share(rows, elements // piece)
        return _share(span, elements // (rows * inner)), part_rows, piece, 1
    # Nothing is read twice, so the tiles follow memory.
    channels = _share(span, elements // inner)
    return channels, _share(rows, elements // (channels * piece)), piece, 1


def _interleaved(layout: Layout, elements: int, vector: int) -> tuple[int, int, int, int]:
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    whole_vectors = vector // math.gcd(inner, vector)
    most = MAX_COLUMNS // inner
    if most < whole_vectors:
        whole_vectors = 1
    channels = _share(span, most // whole_vectors * whole_vectors, whole_vectors)
    width = channels * inner
    fold = 1
    if channels == span and layout.rows_adjoin and width:
        period = vector // math.gcd(width, vector)
        fold = period * _ceil_div(MIN_COLUMNS, period * width)
        fold = max(1, min(fold, rows // 8, (MAX_COLUMNS + vector * vector) // width))
    part_rows = max(elements // max(width, 1), _ceil_div(MIN_PART_VALUES, inner))
    return channels, _share(rows, part_rows, fold), inner, fold


def cut(layout: Layout, dtype: DType, *, reduces: bool) -> Tiling:
    size = math.prod(layout.shape) * dtype.itemsize
    elements = min(max(size // TILES, MIN_TILE_BYTES), MAX_TILE_BYTES) // dtype.itemsize
    channels, part_rows, piece, fold = (
        _planar(layout, elements, lanes(dtype), reduces)
        if layout.family == "planar"
        else _interleaved(layout, elements, lanes(dtype))
    )
    slabs_per_group = _ceil_div(layout.span.size, channels)
    pieces = _ceil_div(layout.inner, piece)
    return Tiling(
        channels,
        part_rows,
        piece,
        fold,
        slabs_per_group,
        slabs=slabs_per_group * math.prod(axis.size for axis in layout.groups),
        pieces=pieces,
        parts=pieces * _ceil_div(layout.row_count, part_rows),
    )
