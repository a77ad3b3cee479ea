"""How a layout is cut into tiles.

A slab is a run of channels. A tile is one part of a slab: some of its rows, and of very long planar
rows only a piece. The parts fix the order of summation, so they depend on the layout and the dtype
alone: never on threads, addresses or the machine. No channel's result depends on its slab, so slabs
may be narrowed to suit the threads.

The sizes may be those of `bnorm.core.sizes`, so this code branches on as few of them as it can.
"""

import math
from typing import NamedTuple

from bnorm.core.dtypes import DType
from bnorm.core.layout import Layout, ceil_div
from bnorm.core.sizes import choose, gcd, maximum, minimum
from bnorm.utilities.system import CACHE_LINE

# A tile should outweigh its set-up, yet leave many workers even shares, and fit L2 in case its sums
# have to be redone.
MANY_THREADS = 64
TILES = 4 * MANY_THREADS
MIN_TILE_BYTES = 128 << 10
MAX_TILE_BYTES = 512 << 10

# The busiest thread should get at most this percentage of an even share of the work.
MAX_LOAD_PERCENT = 110
# Where a row has one value for each channel, cutting it costs about as much as this uneven a load.
MAX_LOAD_PERCENT_OF_WHOLE_ROWS = 125

# A slab has at most this many channels. The limit is high, because a cut in an interleaved row
# breaks memory's streams.
MAX_COLUMNS = 2048
# An interleaved row is never cut into pieces of fewer vectors, even if threads would be idle.
MIN_CUT_VECTORS = 4
# Rows of short planes are cut anyway. Their slabs should fit L2, and their tables L1.
MAX_PATTERN_VECTORS = 64
# Rows shorter than `MIN_COLUMNS` are joined, which spreads the set-up of a block over more vectors,
# as long as `MIN_JOINED_ROWS` remain to spread the set-up of the tables over.
MIN_COLUMNS = 128
MIN_JOINED_ROWS = 16
# Joined rows cannot be cut for the threads, so rows with more columns than this are left apart.
MAX_JOINED_COLUMNS = 256
# A part leaves 32 bytes of sums for each channel. If it covers this many bytes of the channel, the
# sums are under 1% of that.
MIN_SUMMED_BYTES = 4096
# Without sums, a part only has to outweigh its tables.
MIN_PART_ROWS = 128
# Neither of those two minimums applies to a tensor that would then have fewer parts than this.
FEW_PARTS = 4
# Even such a part covers at least this many values of each channel.
MIN_SHORT_PART = 64
# One task merges about this many sums, so that the other threads do not wait long for it.
MERGED_SUMS = 4096


def line_elements(dtype: DType) -> int:
    """How many elements fill a cache line. No target's vector holds more elements of x."""
    return CACHE_LINE // dtype.itemsize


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
    merge_channels: int
    """How many of a slab's channels one task finishes, from the sums of all parts."""

    @property
    def merges(self) -> int:
        return ceil_div(self.slab_channels, self.merge_channels)

    def with_slabs_of(self, channels: int, layout: Layout) -> "Tiling":
        per_group = ceil_div(layout.span.size, channels)
        slabs = per_group * math.prod(axis.size for axis in layout.groups)
        return self._replace(slab_channels=channels, slabs_per_group=per_group, slabs=slabs)


def _rounded_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """The size of even shares of `total`, each at most about `most`. If there are several shares,
    the size is rounded up to a `multiple`."""
    total = maximum(total, 1)
    size = ceil_div(total, ceil_div(total, maximum(most, 1)))
    return minimum(_rounded_up(size, multiple), total)


def _planar(layout: Layout, elements: int, vector: int, reduces: bool) -> tuple[int, ...]:
    """The `slab_channels`, `part_rows`, `piece` and `fold` of tiles with about `elements`."""
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    piece = even_size(inner, elements, vector)
    if reduces:
        part_rows = even_size(rows, elements // piece)
        channels = even_size(span, minimum(elements // maximum(rows * inner, 1), MAX_COLUMNS))
        return channels, part_rows, piece, 1
    # Nothing is read twice, so the tiles follow memory.
    channels = even_size(span, elements // inner)
    return channels, even_size(rows, elements // (channels * piece)), piece, 1


def _fold(rows: int, width: int, vector: int) -> int:
    """How many rows of `width` columns to join, making whole vectors if that is possible."""
    most = minimum(rows // MIN_JOINED_ROWS, MAX_COLUMNS // width)
    wanted = ceil_div(MIN_COLUMNS, width)
    whole_vectors = vector // gcd(width, vector)
    aligned = whole_vectors * minimum(ceil_div(wanted, whole_vectors), most // whole_vectors)
    return choose(whole_vectors > most, maximum(minimum(wanted, most), 1), aligned)


def _interleaved(layout: Layout, elements: int, vector: int, reduces: bool) -> tuple[int, ...]:
    """Returns the same four numbers as `_planar`, for an interleaved layout."""
    span, rows, inner = layout.span.size, layout.row_count, layout.inner
    most = MAX_COLUMNS if inner == 1 else MAX_PATTERN_VECTORS * vector // inner
    whole_vectors = vector // gcd(inner, vector)
    whole_vectors = choose(most < whole_vectors, 1, whole_vectors)
    channels = even_size(span, most // whole_vectors * whole_vectors, whole_vectors)
    width = channels * inner
    joins = (channels == span) & layout.rows_adjoin & (width <= MAX_JOINED_COLUMNS)
    fold = choose(joins, _fold(rows, width, vector), 1)
    fewest = ceil_div(MIN_SUMMED_BYTES * vector // CACHE_LINE, inner) if reduces else MIN_PART_ROWS
    parts = minimum(ceil_div(rows * width, elements), rows // fewest)
    # Threads that share short rows take each other's cache lines. So a tensor of half a tile is
    # already cut in two, if it has the rows for two short parts.
    tiles = maximum(rows * width // elements, choose(2 * rows * width >= elements, 2, 0))
    few = minimum(FEW_PARTS, minimum(tiles, rows * inner // MIN_SHORT_PART))
    parts = maximum(maximum(parts, choose(channels == span, few, 0)), 1)
    # The parts are rounded down to a power of two or a multiple of `MANY_THREADS`, so that the
    # usual numbers of threads need no cut in the rows.
    parts -= parts % minimum(1 << parts.bit_length() - 1, MANY_THREADS)
    return channels, even_size(rows, ceil_div(rows, parts), fold), inner, fold


def cut(layout: Layout, dtype: DType, *, reduces: bool) -> Tiling:
    size = math.prod(layout.shape) * dtype.itemsize
    elements = minimum(maximum(size // TILES, MIN_TILE_BYTES), MAX_TILE_BYTES) // dtype.itemsize
    family = _planar if layout.family == "planar" else _interleaved
    vector = line_elements(dtype)
    channels, part_rows, piece, fold = family(layout, elements, vector, reduces)
    pieces = ceil_div(layout.inner, piece)
    parts = pieces * ceil_div(layout.row_count, part_rows)
    merged = minimum(channels, ceil_div(MERGED_SUMS, maximum(parts, 1) * vector) * vector)
    tiles = Tiling(0, part_rows, piece, fold, 0, 0, pieces, parts, merged)
    return tiles.with_slabs_of(channels, layout)


def is_balanced(tasks: int, threads: int) -> bool:
    """Whether that many tasks of one size keep the threads evenly busy."""
    return _rounded_up(tasks, threads) * 100 <= tasks * MAX_LOAD_PERCENT


def for_threads(tiles: Tiling, layout: Layout, dtype: DType, threads: int) -> Tiling:
    """Returns `tiles` with the widest slabs that keep that many threads evenly busy, or that come
    closest to it."""
    span, vector, least, multiple = maximum(layout.span.size, 1), line_elements(dtype), 1, 1
    if layout.family == "interleaved":
        least = ceil_div(MIN_CUT_VECTORS * vector, layout.inner)
        multiple = vector // gcd(layout.inner, vector)
    tasks_per_slab = maximum(tiles.parts * math.prod(axis.size for axis in layout.groups), 1)
    percent = MAX_LOAD_PERCENT if layout.inner > 1 else MAX_LOAD_PERCENT_OF_WHOLE_ROWS
    enough = span * tasks_per_slab * percent // (100 * threads)

    def load(channels: int) -> int:
        """The busiest thread's tasks times their channels. Loads up to `enough` count as equal."""
        return maximum(
            ceil_div(ceil_div(span, channels) * tasks_per_slab, threads) * channels, enough
        )

    # More slabs can fill up the last round of tasks, or one round more, or give every thread the
    # same number of them.
    tasks = _rounded_up(tiles.slabs_per_group * tasks_per_slab, threads)
    period = threads // gcd(threads, tasks_per_slab)
    counts = tasks // tasks_per_slab, (tasks + threads) // tasks_per_slab
    widest = best = tiles.slab_channels
    for count in (*counts, _rounded_up(tiles.slabs_per_group, period)):
        channels = maximum(ceil_div(span, maximum(count, 1)), least)
        for candidate in (_rounded_up(channels, multiple), channels):
            candidate = minimum(candidate, widest)
            best = choose(load(candidate) < load(best), candidate, best)
    return tiles.with_slabs_of(choose(tiles.fold == 1, best, widest), layout)
