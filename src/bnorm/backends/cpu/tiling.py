"""How a layout is cut into tiles. The cut fixes the order of summation, so it depends on the layout
and the dtype alone: never on threads, addresses or the machine.

A slab is a run of channels. A tile is one part of a slab: some of its rows, and of very long planar
rows only a piece.
"""

import math
from typing import NamedTuple

from bnorm.core.dtypes import DType
from bnorm.core.layout import Layout

# A vector is at most one cache line of x, on any target.
VECTOR_BYTES = 64

# A tile should outweigh its set-up, yet leave many workers even shares, and fit L2 in case its sums
# have to be redone.
TILES = 64
MIN_TILE_BYTES = 128 << 10
MAX_TILE_BYTES = 512 << 10

# Interleaved rows stay whole up to this width, since a cut row breaks memory's streams.
MAX_COLUMNS = 4096
# Rows of short planes are cut anyway. Their slabs should fit L2, and their tables L1.
MAX_PATTERN_VECTORS = 64
# Shorter rows are joined, which spreads the set-up of a block over more vectors, as long as this
# many joined rows remain to spread the set-up of the tables over.
MIN_COLUMNS = 128
MIN_JOINED_ROWS = 16
# A part leaves 32 bytes of sums per channel, which this many values keep near 2% of the tensor.
MIN_SUMMED_VALUES = 512
# Without sums, a part only has to outweigh its tables.
MIN_PART_ROWS = 128


def lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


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


def _planar(layout: Layout, elements: int, vector: int, reduces: bool) -> tuple[int, ...]:
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    piece = _share(inner, elements, vector)
    if reduces:
        part_rows = _share(rows, elements // piece)
        return _share(span, elements // max(rows * inner, 1)), part_rows, piece, 1
    # Nothing is read twice, so the tiles follow memory.
    channels = _share(span, elements // inner)
    return channels, _share(rows, elements // (channels * piece)), piece, 1


def _fold(rows: int, width: int, vector: int) -> int:
    most = min(rows // MIN_JOINED_ROWS, MAX_COLUMNS // width)
    wanted = _ceil_div(MIN_COLUMNS, width)
    whole_vectors = vector // math.gcd(width, vector)
    if whole_vectors > most:
        return max(min(wanted, most), 1)
    return whole_vectors * min(_ceil_div(wanted, whole_vectors), most // whole_vectors)


def _interleaved(layout: Layout, elements: int, vector: int, reduces: bool) -> tuple[int, ...]:
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    most = MAX_COLUMNS if inner == 1 else MAX_PATTERN_VECTORS * vector // inner
    whole_vectors = vector // math.gcd(inner, vector)
    if most < whole_vectors:
        whole_vectors = 1
    channels = _share(span, most // whole_vectors * whole_vectors, whole_vectors)
    width = channels * inner
    fold = _fold(rows, width, vector) if channels == span and layout.rows_adjoin else 1
    fewest = _ceil_div(MIN_SUMMED_VALUES, inner) if reduces else MIN_PART_ROWS
    return channels, _share(rows, max(elements // width, fewest), fold), inner, fold


def cut(layout: Layout, dtype: DType, *, reduces: bool) -> Tiling:
    size = math.prod(layout.shape) * dtype.itemsize
    elements = min(max(size // TILES, MIN_TILE_BYTES), MAX_TILE_BYTES) // dtype.itemsize
    family = _planar if layout.family == "planar" else _interleaved
    channels, part_rows, piece, fold = family(layout, elements, lanes(dtype), reduces)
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
