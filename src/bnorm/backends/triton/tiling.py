"""How a layout is cut into blocks, and blocks into the tiles of programs.

The cut fixes the order of summation, so it depends on the layout and the dtypes alone: never on a
device, an address or a timing. A slab is one channel of a planar layout, or a run of columns of an
interleaved one. A tile is one part of a slab.
"""

import math
from typing import Literal, NamedTuple

from bnorm.core.dtypes import DType, compute_dtype
from bnorm.core.layout import Axis, Layout, ceil_div

# The widest access of a thread.
VECTOR_BYTES = 16
# Memory moves in sectors of this size. A shorter plane is read along with its neighbours.
SECTOR_BYTES = 32
# So is one whose vectors would be narrower than this, once the tensor outweighs two more launches,
# and has the rows to outweigh a record for each column.
NARROW_BYTES = 8
LARGE_BYTES = 4 << 20
MANY_ROWS = 64
WARP = 32
# A thread's share of a block, in bytes of arithmetic: 16 registers for each live tensor, and at
# least two loads in flight.
THREAD_BYTES = 64
USUAL_WARPS = 8
FEW_WARPS = 1
# Only to keep a slab in registers. At this count a thread may still have 128 of them.
MANY_WARPS = 16
# Of interleaved blocks. The first is for rows no wider than itself. With a thread for each column,
# the compiler works out a column's coefficients once, and not in every thread that needs them.
WIDTHS = (8, 32, 64, 128)
MAX_IDLE_COLUMNS = 1 / 8

# What an H100's 132 multiprocessors hold at once, at 64 registers a thread.
WARPS_TO_FILL = 4096
# Filling it several times over keeps a last, half-empty wave of programs short.
WAVES = 3
# How many additions in a row a lane makes: in float32 they lose 2e-6 at the very worst.
MAX_RUN = 64
# A tile's sums have to outweigh its sample, its reduction across threads and its record.
MIN_RUN = 8
# A tile without sums only has to outweigh its coefficients, and short ones end more evenly.
MAX_RUN_WITHOUT_SUMS = 8
# One program walks this many blocks, twice, in less time than the host needs for two more launches.
SHORT_RUN = 8

# The scratch holds a record of this many per-channel vectors for the whole tensor, then one for
# each part and repeat.
RECORD_FIELDS = 4
# Float32 records by channels, for merging. The first that needs few rounds is taken.
MERGING_BLOCKS = (16, 64), (512, 4), (2048, 1)
MERGING_ROUNDS = 4

# Offsets below this leave room for the lanes that overhang a tensor.
MAX_INT32_OFFSET = 2**31 - 2**20


class Form(NamedTuple):
    """All of a tiling that enters a kernel's code."""

    family: Literal["planar", "interleaved"]
    block: tuple[int, int]
    """Planar: vectors, and their elements. Interleaved: rows and columns."""
    vector: int
    """Every stride, and the length of a row, is a multiple of this many elements."""
    warps: int
    resident: bool
    """Whether a slab is one block, which then stays in registers."""
    wide: bool
    """Whether offsets are 64-bit."""
    group_axes: int
    row_axes: int
    mask_per_row: bool


class Tiling(NamedTuple):
    form: Form
    slabs: int
    parts: int
    repeats: int
    """How many columns of a row hold the same channel."""
    whole: bool
    """Whether each channel belongs to one program, which can then do the whole pass."""
    sizes: dict[str, int]
    """What kernels are told at run time, by name."""


def _vector(layout: Layout, dtype: DType, length: int, axes: list[Axis]) -> int:
    """A mask that has one value for a row is not read in vectors."""
    strides = [
        stride
        for axis in axes
        for name, stride in zip(layout.operands, axis.strides, strict=True)
        if name != "mask" or not layout.mask_per_row
    ]
    return math.gcd(VECTOR_BYTES // dtype.itemsize, length, *strides)


def _fold(layout: Layout, dtype: DType) -> int:
    """How many interleaved rows are taken as one, to make whole vectors and fill a block."""
    columns, vector = layout.span.size * layout.inner, VECTOR_BYTES // dtype.itemsize
    wanted = max(vector // math.gcd(columns, vector), 1 << (WIDTHS[1] // columns // 2).bit_length())
    return math.gcd(wanted, layout.rows[-1].size) if layout.rows_adjoin else 1


def _width(columns: int) -> int:
    if columns <= WIDTHS[0]:
        return WIDTHS[0]
    fitting = (w for w in WIDTHS[1:] if -columns % w <= columns * MAX_IDLE_COLUMNS)
    return max(fitting, default=WIDTHS[1])


def _blocks(steps: int, width: int, warps: int, per_warp: int) -> int:
    return max(ceil_div(steps * width, warps * per_warp), 1)


def _suits_one_program(blocks: int, slabs: int) -> bool:
    """Of a slab's blocks, on the usual number of warps."""
    return blocks <= (MAX_RUN if slabs * USUAL_WARPS >= WARPS_TO_FILL else SHORT_RUN)


def _run(blocks: int, slabs: int, warps: int, repeats: int, reduces: bool) -> int:
    """How many of a slab's blocks a tile takes, if the slab is shared out."""
    even = blocks * slabs * warps // (WARPS_TO_FILL * WAVES)
    if reduces:
        most = min(max(even, MIN_RUN, MIN_RUN * repeats // 4), MAX_RUN)
    else:
        most = min(max(even, USUAL_WARPS // warps), MAX_RUN_WITHOUT_SUMS)
    return ceil_div(blocks, ceil_div(blocks, most))


def _axis_sizes(layout: Layout, kind: str, axes: list[Axis], vector: int) -> dict[str, int]:
    """From the innermost axis on. Strides count vectors, so the compiler sees their alignment."""
    sizes = {}
    for i, axis in enumerate(reversed(axes)):
        sizes[f"{kind}{i}"] = max(axis.size, 1)
        for name, stride in zip(layout.operands, axis.strides, strict=True):
            unit = 1 if name == "mask" and layout.mask_per_row else vector
            sizes[f"{kind}{i}_{name}"] = stride // unit
    return sizes


def _needs_int64(layout: Layout, records: int) -> bool:
    axes = [*layout.groups, layout.span, *layout.rows]
    extents = (
        layout.inner + sum(abs(axis.strides[i]) * axis.size for axis in axes)
        for i in range(len(layout.operands))
    )
    scratch = (records + 2) * RECORD_FIELDS * layout.channels
    return max(*extents, math.prod(layout.shape), scratch) >= MAX_INT32_OFFSET


def _by_planes(layout: Layout, dtype: DType, reduces: bool) -> bool:
    plane = layout.inner * dtype.itemsize
    if layout.family == "planar" or layout.mask_repeats or layout.span.size * layout.inner <= 1:
        return True
    large = plane * layout.channels * layout.row_count >= LARGE_BYTES
    narrow = plane % NARROW_BYTES != 0 and large and layout.row_count >= MANY_ROWS
    return reduces and plane >= SECTOR_BYTES and not narrow


def cut(layout: Layout, dtype: DType, *, reduces: bool) -> Tiling:
    inner, groups, rows = layout.inner, list(layout.groups), list(layout.rows)
    per_warp = WARP * THREAD_BYTES // compute_dtype(dtype).itemsize
    planar = _by_planes(layout, dtype, reduces)
    if planar:
        groups.append(layout.span)
        length, repeats, slabs = inner, 1, layout.channels
        width = vector = _vector(layout, dtype, inner, groups + rows)
        steps = layout.row_count * inner // vector
        choices = (FEW_WARPS, USUAL_WARPS, MANY_WARPS)[: 2 + reduces]
        warps = next((w for w in choices if steps * width <= w * per_warp), USUAL_WARPS)
        whole = reduces and _suits_one_program(_blocks(steps, width, warps, per_warp), slabs)
    else:
        # A small tensor gains more from a single launch than from whole vectors.
        small = reduces and _suits_one_program(
            _blocks(layout.row_count, WIDTHS[1], USUAL_WARPS, per_warp), 1
        )
        fold = 1 if small else _fold(layout, dtype)
        rows[-1] = Axis(rows[-1].size // fold, tuple(s * fold for s in rows[-1].strides))
        length, repeats = layout.span.size * inner * fold, inner * fold
        vector, steps = _vector(layout, dtype, length, groups + rows), layout.row_count // fold
        # A program that takes every row does better with few columns and many threads.
        width, warps = min(_width(length), WIDTHS[1]), USUAL_WARPS
        blocks = _blocks(steps, width, warps, per_warp)
        whole = reduces and repeats == 1 and _suits_one_program(blocks, length // width)
        if not whole:
            width = _width(length)
            warps = ceil_div(width, WARP)
        slabs = ceil_div(length, width) * layout.channels // layout.span.size

    height, blocks = warps * per_warp // width, _blocks(steps, width, warps, per_warp)
    run = blocks if whole else _run(blocks, slabs, warps, repeats, reduces)
    parts = ceil_div(blocks, run)
    form = Form(
        "planar" if planar else "interleaved",
        (height, width),
        vector,
        warps,
        resident=whole and blocks == 1,
        wide=_needs_int64(layout, parts * repeats),
        group_axes=len(groups),
        row_axes=len(rows),
        mask_per_row="mask" in layout.operands and layout.mask_per_row,
    )
    sizes = {
        "channels": layout.channels,
        "span": layout.span.size,
        "inner": inner,
        "length": length // vector,
        "slabs": slabs,
        "parts": parts,
        "repeats": repeats,
        "run": run,
        "steps": steps,
    }
    sizes |= _axis_sizes(layout, "group", groups, vector) | _axis_sizes(layout, "row", rows, vector)
    return Tiling(form, slabs, parts, repeats, whole, sizes)


def merging(tiles: Tiling, records: int, dtype: DType) -> tuple[Form, int]:
    """The form of the kernel that merges that many records, and its number of programs."""
    fitting = (block for block in MERGING_BLOCKS if records <= MERGING_ROUNDS * block[0])
    height, width = next(fitting, MERGING_BLOCKS[-1])
    block = height * 4 // compute_dtype(dtype).itemsize, width
    form = Form("interleaved", block, 1, USUAL_WARPS, False, tiles.form.wide, 0, 0, False)
    return form, ceil_div(tiles.sizes["channels"], block[1])
