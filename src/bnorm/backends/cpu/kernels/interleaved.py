"""Sweeps a tile whose rows hold many channels.

Coefficients and sums lie in tables of columns. A block of rows is taken one vector of columns at a
time, so that each entry is loaded once for the block. The rows of a block lie far apart, and the
next block takes the row after each: memory sees a few long streams, which it prefetches best.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bnorm.backends.cpu.kernels.columns import FURTHER_TABLES, TABLES, Columns
from bnorm.backends.cpu.kernels.cursor import (
    SHORT_SUM,
    Cursor,
    Place,
    RowBlock,
    ShortSums,
    Starts,
    Work,
    is_whole_lines,
    places,
    rows,
    stretches,
)
from bnorm.backends.cpu.kernels.frame import Frame, Tile
from bnorm.backends.vector import CACHE_LINE, Lanes, Pointer, Value
from bnorm.core.dtypes import FLOAT64
from bnorm.core.plan import FURTHER
from bnorm.core.term import where
from bnorm.utilities.system import PAGE

# Each row of a block is a stream in each tensor. With three tensors, more rows than this would
# outnumber the hardware's prefetchers.
BLOCK_ROWS = 4
# Processors without AVX-512 have smaller caches, and write dx faster with fewer rows in a block.
BLOCK_ROWS_FOR_DX = 2
# A block's sums have been through BLOCK_ROWS additions; this many blocks complete a short sum.
BLOCKS_PER_SHORT_SUM = SHORT_SUM - BLOCK_ROWS


class _Tables(NamedTuple):
    coefficients: list[Pointer]
    short_sums: list[Pointer]
    totals: list[Pointer]


def _lay_out(frame: Frame, work: Work, columns: Columns) -> _Tables:
    b, sums, spreads = frame.b, len(work.sums), frame.geometry.inner > 1
    coefficients = columns.of_channels(work.coefficients, work.dtype, aside=spreads)
    used = len(coefficients)
    assert used + max(used, 2 * sums) <= TABLES + FURTHER_TABLES * any(map(frame.has, FURTHER))
    tables = _Tables(
        coefficients,
        [columns.table(used + i, work.dtype) for i in range(sums)],
        [columns.table(used + sums + i, FLOAT64) for i in range(sums)],
    )
    with b.when(spreads):
        columns.spread(
            [columns.table(used + i, work.dtype) for i in range(used)], tables.coefficients
        )
    with b.loop(0, used) as each:
        columns.repeat(columns.table(each, work.dtype))
    with b.loop(0, columns.folded_width, frame.lanes) as column:
        for table in tables.short_sums + tables.totals:
            table[Lanes(column, frame.lanes)] = 0
    return tables


def _with_mask_phases(frame: Frame, place: Place) -> Iterator[Place]:
    """Yields for a vector within one plane of a repeating mask, and for one across two."""
    if not frame.signature.mask_repeats:
        yield place
        return
    at, inner = place.at, frame.geometry.inner
    phase = frame.b.value(at.start) % inner
    for wraps in [True] if at.valid is not None else frame.b.either(phase + at.width > inner):
        yield place._replace(phase=phase, wraps=wraps)


def _block(
    frame: Frame,
    work: Work,
    tables: _Tables,
    first: Starts,
    strides: dict[str, Value],
    count: Value,
    width: Value,
) -> None:
    with stretches(frame, work, first, width) as (start, stop):
        for plain in places(frame, first, start, stop, RowBlock(strides, count)):
            for place in _with_mask_phases(frame, plain):
                at = place.at
                coefficients = [table[at.whole] for table in tables.coefficients]
                run = ShortSums(frame, work)
                with rows(first, strides, count) as starts:
                    run.add(work.vector(Cursor(frame, starts, place), coefficients))
                for table, part in zip(tables.short_sums, run.sums(), strict=True):
                    table[at.whole] += part


def _close_short_sums(frame: Frame, tables: _Tables, width: Value) -> None:
    """Adds the short sums to the float64 totals, and clears them for the next blocks."""
    with frame.b.loop(0, width, frame.lanes) as column:
        at = Lanes(column, frame.lanes)
        for total, run in zip(tables.totals, tables.short_sums, strict=True):
            total[at] += run[at].to(FLOAT64)
            run[at] = 0


def _aligned_block_count(
    frame: Frame, strides: dict[str, Value], blocks: Value, count: Value
) -> Value:
    """Rounds `blocks` up so that a block's rows lie whole cache lines apart, and can stream."""
    stride = strides[frame.signature.streamed[0]] | CACHE_LINE
    period = frame.b.value(CACHE_LINE) // (stride & -stride)
    return where(blocks >= period, count.min(blocks + (-blocks & period - 1)), blocks)


def _rows_apart_in_a_page(frame: Frame, strides: dict[str, Value], most: int) -> Value:
    """How many rows a block can have that all start at different places in a page.

    A core mistakes a load for a read of what was just streamed to the same place in another page,
    and waits for memory. Allocators give large tensors the same place in a page, so one row would
    stall the next.
    """
    stride = strides[frame.signature.streamed[0]] | PAGE
    return (frame.b.value(PAGE) // (stride & -stride)).min(most)


def _rows_to_stream(
    frame: Frame, first: Starts, strides: dict[str, Value], width: Value, most: int
) -> Value:
    """How many rows a block of streamed output can have.

    Vectors of half a cache line stream only in blocks of one row, and only if the row consists of
    whole lines. Other rows keep the full block of `most`.
    """
    if frame.signature.fills_lines(frame.b.target):
        return _rows_apart_in_a_page(frame, strides, most)
    name = frame.signature.streamed[0]
    all_are_whole = is_whole_lines(first[name], width) & (strides[name] % CACHE_LINE == 0)
    return where(all_are_whole, frame.b.value(1), most)


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    b, g = frame.b, frame.geometry
    columns = Columns(frame)
    tables = _lay_out(frame, work, columns)

    writes_dx = frame.has("dx") and not work.sums and "avx512f" not in b.target.features
    block_rows = BLOCK_ROWS_FOR_DX if writes_dx else BLOCK_ROWS
    done = b.variable(0)
    with b.loop_while(lambda: done.value < tile.rows):
        first, available = tile.locate(done.value)
        # Rows left over from folding come last, as one shorter row.
        fold = available.min(g.fold)
        count, width = available // fold, columns.width * fold
        streams = bool(frame.signature.streamed) and not work.sums
        most = b.value(block_rows)
        if streams:
            fewer = _rows_to_stream(frame, first, tile.row_bytes(fold), width, block_rows)
            most = where(frame.may_stream, fewer, most)
        blocks = (count + (most - 1)) // most
        # An odd distance keeps the streams out of each other's cache sets.
        blocks = where(blocks > (1 if streams else BLOCKS_PER_SHORT_SUM), blocks | 1, blocks)
        if streams:
            blocks = _aligned_block_count(frame, tile.row_bytes(fold), blocks, count)
        strides = tile.row_bytes(fold * blocks)
        least, longer = count // blocks, count % blocks
        with b.loop(0, blocks, BLOCKS_PER_SHORT_SUM) as start:
            with b.loop(start, blocks.min(start + BLOCKS_PER_SHORT_SUM)) as row:
                starts = {name: p + row * fold * g.stride("row", name) for name, p in first.items()}
                height = where(row < longer, least + 1, least)
                _block(frame, work, tables, starts, strides, height, width)
            _close_short_sums(frame, tables, width)
        done.value += count * fold

    for total, destination in zip(tables.totals, work.sums, strict=True):
        columns.collect(total, destination)
