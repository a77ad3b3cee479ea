"""How a layout falls into slabs, and how wide the accesses and blocks are that walk them.

A slab is one channel of a planar layout, or a run of columns of an interleaved one.
"""

import math
from typing import Literal, NamedTuple

from bnorm.core.activation import Function
from bnorm.core.dtypes import DType
from bnorm.core.layout import BROADCAST, Axis, Layout, ceil_div
from bnorm.core.sizes import gcd, maximum

# One load or store of a thread moves at most this many bytes.
VECTOR_BYTES = 16
# Memory moves in sectors of this size. A shorter plane is read along with its neighbours.
SECTOR_BYTES = 32
WARP = 32
AMD_WARP = 64
USUAL_WARPS = 8

# Up to this many values for each thread, one program walks a slab twice in less time than two more
# launches take.
MAX_VALUES_IN_ONE_LAUNCH = 128
# Up to this many values a thread, one warp takes a channel alone. It needs no barrier, and every
# further warp would repeat the channel's float64 arithmetic.
MAX_VALUES_FOR_ONE_WARP = 64

# Interleaved blocks have one of these widths. From `MEDIUM` on, a program has a thread for each
# column, so that the compiler works out a column's coefficients once, and not in every thread that
# needs them.
NARROW, MEDIUM, WIDE = 8, 32, 128
# Wide blocks are used if a row has this many columns for each that its last block leaves idle.
MIN_COLUMNS_PER_IDLE_ONE = 8
# In backward, a thread holds six coefficients for each column, and has room for this many columns.
BACKWARD_COLUMNS = 4
# A single launch reads interleaved values one at a time, which pays only for a tensor up to this
# many values. It spreads the rows over the threads of a block of this width, unless they are few.
MAX_INTERLEAVED_IN_ONE_LAUNCH = 2**22
ONE_LAUNCH_WIDTH = 16
FEW_ROWS = 32
# Such a program waits for one block after the other, so more rows than this get twice the warps.
MANY_ROWS = 512

Family = Literal["planar", "interleaved"]


class KernelDemands(NamedTuple):
    """What a kernel does with its tiles, as far as that bears on their shape."""

    dtype: DType
    reduces: bool
    backward: bool = False
    activation: Function | None = None
    has_extra_input: bool = False
    """Whether it reads a tensor beside x and dy, such as a residual."""
    has_wider_operand: bool = False
    """Whether some tensor has a wider dtype than x, as a residual can under autocast."""
    has_further: bool = False
    """Whether it has a factor, a leak or the residual's statistics."""


class Slabs(NamedTuple):
    family: Family
    groups: list[Axis]
    rows: list[Axis]
    number: int
    vector: int
    """How many elements one aligned access takes."""
    width: int
    """How many elements of a row a block holds."""
    warps: int
    length: int
    """How many vectors a row holds."""
    steps: int
    """How many vectors a planar slab holds, or how many rows an interleaved one."""
    edge: int = 0
    """How many values of a planar row lie outside its vectors."""
    repeats: int = 1
    """How many columns of an interleaved row hold the same channel."""
    for_one_launch: bool = False
    """Whether these are the interleaved slabs that one program always takes whole."""


def _strides(layout: Layout, axes: list[Axis]) -> list[list[int]]:
    """For each axis, the strides of the operands that are read in vectors."""
    return [
        [s for name, s in zip(layout.operands, axis.strides, strict=True) if name not in BROADCAST]
        for axis in axes
    ]


def _planar(layout: Layout, work: KernelDemands) -> Slabs:
    """Slabs of one channel each. Their vectors start at the first aligned place of each row, if all
    operands agree where that is, and otherwise values are read one at a time."""
    groups, rows, inner = [*layout.groups, layout.span], list(layout.rows), layout.inner
    vector, strides = VECTOR_BYTES // work.dtype.itemsize, _strides(layout, groups + rows)
    agree = all((stride - first) % vector == 0 for first, *others in strides for stride in others)
    longest_head = vector - gcd(vector, *(first for first, *_ in strides))
    length = (inner - longest_head) // vector
    if not agree or 2 * length * vector < maximum(inner, 1):
        vector, length = 1, inner
    edge, steps = inner - length * vector, layout.row_count * length
    # A value of the edge takes a vector's place in a block.
    values = layout.row_count * (length + edge) * vector
    warps = 1 if values <= MAX_VALUES_FOR_ONE_WARP * WARP else USUAL_WARPS
    return Slabs(
        "planar",
        groups,
        rows,
        number=layout.channels,
        vector=vector,
        width=vector,
        warps=warps,
        length=length,
        steps=steps,
        edge=edge,
    )


def _columns(layout: Layout, joined: int, vector: int, width: int, warps: int) -> Slabs:
    """Interleaved slabs, in which each row is `joined` of the layout's rows."""
    *outer, (size, strides) = layout.rows
    rows = [*outer, Axis(size // joined, tuple(stride * joined for stride in strides))]
    columns, repeats = layout.span.size * layout.inner * joined, layout.inner * joined
    number = ceil_div(columns, width) * math.prod(axis.size for axis in layout.groups)
    return Slabs(
        "interleaved",
        list(layout.groups),
        rows,
        number=number,
        vector=vector,
        width=width,
        warps=warps,
        length=columns // vector,
        steps=layout.row_count // joined,
        repeats=repeats,
    )


def _in_one_launch(layout: Layout) -> Slabs | None:
    """Interleaved slabs that one program can take whole, or None if the layout does not suit.

    A thread works out the statistics of every column that it loads, so it gets only one column.
    """
    rows = layout.row_count
    width, warps = (WIDE, WIDE // WARP) if rows <= FEW_ROWS else (ONE_LAUNCH_WIDTH, USUAL_WARPS)
    is_small = rows <= FEW_ROWS or rows * layout.channels <= MAX_INTERLEAVED_IN_ONE_LAUNCH
    if layout.inner == 1 and is_small and rows * width <= MAX_VALUES_IN_ONE_LAUNCH * warps * WARP:
        warps = 2 * warps if rows > MANY_ROWS else warps
        return _columns(layout, 1, 1, width, warps)._replace(for_one_launch=True)
    return None


def _fills_wide_blocks(columns: int) -> bool:
    return -columns % WIDE * MIN_COLUMNS_PER_IDLE_ONE <= columns


def _interleaved(layout: Layout, work: KernelDemands) -> Slabs:
    """The usual interleaved slabs. Rows that adjoin are joined until they make whole vectors and
    fill wide blocks."""
    vector = VECTOR_BYTES // work.dtype.itemsize
    vector = min(vector, BACKWARD_COLUMNS) if work.backward else vector
    columns, joined = layout.span.size * layout.inner, 1
    most = gcd(WIDE, layout.rows[-1].size) if layout.rows_adjoin else 1
    if layout.runs is not None:
        most = gcd(most, layout.runs.shortened(layout.row_count))
    while joined < most and (columns % vector or not _fills_wide_blocks(columns)):
        columns, joined = 2 * columns, 2 * joined

    *outer, innermost = _strides(layout, [*layout.groups, *layout.rows])
    strides = [*(s for axis in outer for s in axis), *(s * joined for s in innermost)]
    if columns <= NARROW or gcd(columns, *strides) % vector:
        vector = 1
    width = NARROW if columns <= NARROW else WIDE if _fills_wide_blocks(columns) else MEDIUM
    warps = ceil_div(width, WARP)
    if width == WIDE and work.reduces and not work.backward:
        # Most of a small tensor's time goes on what the moments do once for each column of a tile.
        width = MEDIUM
    return _columns(layout, joined, vector, width, warps)


def of(layout: Layout, work: KernelDemands) -> Slabs:
    is_planar = layout.family == "planar" or layout.mask_repeats
    sums_planes = work.reduces and layout.inner * work.dtype.itemsize >= SECTOR_BYTES
    if is_planar or sums_planes or layout.span.size * layout.inner <= 1:
        return _planar(layout, work)
    return (_in_one_launch(layout) if work.reduces else None) or _interleaved(layout, work)
