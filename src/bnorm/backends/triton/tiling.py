"""How slabs are cut into blocks, and blocks into the tiles of programs.

The cut fixes the order of summation, so it depends on the plan alone: never on a device, an address
or a timing. A tile is one part of a slab.
"""

import functools
import math
from typing import NamedTuple

from bnorm.backends.triton import registers, slabs
from bnorm.backends.triton.slabs import (
    SECTOR_BYTES,
    USUAL_WARPS,
    WARP,
    Family,
    KernelDemands,
    Slabs,
)
from bnorm.core.dtypes import FLOAT64, DType, compute_dtype
from bnorm.core.layout import BROADCAST, Axis, Layout, ceil_div
from bnorm.core.sizes import maximum, minimum

# Filling the chip several times over keeps a last, half-empty wave of programs short. Tiles with
# sums fill it once, since each costs a reduction across threads and a record.
WAVES = 3
# A lane adds up at most this many blocks in a row. In float32 they lose 2e-6 at the very worst.
MAX_RUN = 64
# The next two count the values that one thread takes of a tile.
# A tile's sums have to outweigh its sample, its reduction across threads and its record.
MIN_VALUES_WITH_SUMS = 64
# A tile without sums only has to outweigh its coefficients, and short ones end more evenly.
MAX_VALUES_WITHOUT_SUMS = 128

# The scratch is made of records, each of this many per-channel vectors. The first few hold the
# coefficients of the second sweep, and then comes one for each part and repeat.
RECORD_FIELDS = 4
COEFFICIENT_RECORDS = 2
# Each block for merging float32 records is given as its numbers of records, channels and warps.
_SHORT, _TALL, _TALLEST = (8, 16, 1), (256, 4, USUAL_WARPS), (2048, 1, USUAL_WARPS)
# The squares of 2**26 values fit float32. `_TALLEST` records of planar tiles would stand for more.
MERGING_BLOCKS = {"planar": (_SHORT, _TALL), "interleaved": (_SHORT, _TALL, _TALLEST)}
# The first block that needs no more rounds than this is taken, or else the last.
MERGING_ROUNDS = 4

# Offsets below this leave room for the lanes that overhang a tensor.
MAX_INT32_OFFSET = 2**31 - 2**20


class Form(NamedTuple):
    """The part of a tiling that enters a kernel's code."""

    family: Family
    block: tuple[int, int]
    """A block's shape: vectors by their elements if planar, and rows by columns if interleaved."""
    vector: int
    """How many elements one aligned access takes."""
    warps: int
    registers: int
    """The most registers that a thread may have."""
    wide: bool
    """Whether offsets are 64-bit."""
    group_axes: int = 0
    row_axes: int = 0
    mask_per_row: bool = False
    has_runs: bool = False


class Tiling(NamedTuple):
    form: Form
    slabs: int
    parts: int
    repeats: int
    """How many columns of a row hold the same channel."""
    whole: bool
    """Whether each channel belongs to one program, which can then do the whole pass."""
    run: int
    """The most blocks that a tile has."""
    sizes: dict[str, int]
    """What kernels are told at run time, by name."""


def _suits_one_program(blocks: int, s: Slabs, work: KernelDemands, warps_to_fill: int) -> bool:
    if s.family == "interleaved":
        return s.for_one_launch
    is_short = blocks * registers.thread_values(s, work) <= slabs.MAX_VALUES_IN_ONE_LAUNCH
    fills_the_chip = s.number * s.warps >= warps_to_fill
    return work.reduces and bool(is_short or (fills_the_chip and blocks <= MAX_RUN))


def _run(blocks: int, s: Slabs, work: KernelDemands, warps_to_fill: int) -> int:
    """How many of a slab's blocks a tile takes, if the slab is shared out."""
    of_all_warps, in_a_block = blocks * s.number * s.warps, registers.thread_values(s, work)
    if work.reduces:
        even = of_all_warps // warps_to_fill + 1
        most = minimum(maximum(even, MIN_VALUES_WITH_SUMS // in_a_block), MAX_RUN)
    else:
        even = of_all_warps // (warps_to_fill * WAVES)
        most = minimum(maximum(even, USUAL_WARPS // s.warps), MAX_VALUES_WITHOUT_SUMS // in_a_block)
    return ceil_div(blocks, ceil_div(blocks, most))


def _divisor(name: str, value: int) -> dict[str, int]:
    """The sizes with which `Frame.divide` divides by `value`, without a division.

    `n // value` is `n * multiplier >> shift` for every n below 2**31.
    """
    # Only kernels with 32-bit offsets use the multiplier, and it has to fit 64 bits for all.
    small = minimum(maximum(value, 1), 2**31 - 1)
    shift = 31 + (small - 1).bit_length()
    multiplier = ceil_div(1 << shift, small)
    return {name: maximum(value, 1), f"{name}_multiplier": multiplier, f"{name}_shift": shift}


def _axis_sizes(layout: Layout, kind: str, axes: list[Axis], unit: int) -> dict[str, int]:
    """The sizes and strides of "group" or "row" axes by name, numbered from the innermost. The
    strides of tensors that do not broadcast are in multiples of `unit` elements."""
    sizes: dict[str, int] = {}
    for i, axis in enumerate(reversed(axes)):
        sizes |= _divisor(f"{kind}{i}", axis.size) if i < len(axes) - 1 else {}
        for name, stride in zip(layout.operands, axis.strides, strict=True):
            sizes[f"{kind}{i}_{name}"] = stride if name in BROADCAST else stride // unit
    return sizes


def _needs_int64(layout: Layout) -> bool:
    axes = [*layout.groups, layout.span, *layout.rows]
    extents = (
        layout.inner + sum(abs(axis.strides[i]) * axis.size for axis in axes)
        for i in range(len(layout.operands))
    )
    # The scratch of a tensor with many rows is far smaller than the tensor. One with few has
    # one part, whose records are at most one for each value of a plane that is under a sector.
    scratch = (COEFFICIENT_RECORDS + SECTOR_BYTES) * RECORD_FIELDS * layout.channels
    largest = functools.reduce(maximum, [*extents, math.prod(layout.shape), scratch])
    return bool(largest >= MAX_INT32_OFFSET)


def cut(layout: Layout, work: KernelDemands) -> Tiling:
    s, wide, masked = slabs.of(layout, work), _needs_int64(layout), "mask" in layout.operands
    most_registers = registers.limit(s, work, masked=masked or "gate" in layout.operands, wide=wide)
    warps_to_fill = registers.ON_THE_CHIP // (most_registers * WARP)
    height = s.warps * WARP * registers.thread_values(s, work) // s.width
    edge_steps = layout.row_count * s.edge
    all_steps = maximum(s.steps + edge_steps, 1)
    blocks = ceil_div(all_steps, height)
    whole = _suits_one_program(blocks, s, work, warps_to_fill)
    run = blocks if whole else _run(blocks, s, work, warps_to_fill)
    parts = ceil_div(blocks, run)
    form = Form(
        s.family,
        (height, s.width),
        s.vector,
        s.warps,
        most_registers,
        wide,
        group_axes=len(s.groups),
        row_axes=len(s.rows),
        mask_per_row=masked and layout.mask_per_row,
        has_runs=layout.runs is not None,
    )
    sizes = {
        "channels": layout.channels,
        "span": layout.span.size,
        "inner": layout.inner,
        "slabs": s.number,
        "parts": parts,
        "repeats": s.repeats,
        "steps": s.steps,
        "edge_steps": edge_steps,
        # A tile takes the same share of both, so that its edges belong to the rows of its vectors.
        "steps_in_a_tile": ceil_div(s.steps * run * height, all_steps),
        "edge_steps_in_a_tile": ceil_div(edge_steps * run * height, all_steps),
        **_divisor("length", s.length),
        **_divisor("edge", s.edge),
    }
    if layout.runs is not None:
        sizes["channels_of_a_run"] = layout.channels_of_a_run
        sizes |= {f"{n}_of_a_run": layout.runs.shortened(sizes[n]) for n in ("steps", "edge_steps")}
    unit = s.vector if s.family == "interleaved" else 1
    sizes |= _axis_sizes(layout, "group", s.groups, unit) | _axis_sizes(layout, "row", s.rows, unit)
    return Tiling(form, s.number, parts, s.repeats, whole, run, sizes)


def merging(tiles: Tiling, channels: int, records: int, dtype: DType) -> tuple[Form, int]:
    """The form of the kernel that merges that many records, and its number of programs."""
    *short, tallest = MERGING_BLOCKS[tiles.form.family]
    height, width, warps = next((b for b in short if records <= MERGING_ROUNDS * b[0]), tallest)
    block = height * 4 // compute_dtype(dtype).itemsize, width
    programs = ceil_div(channels, width)
    wide = tiles.form.wide
    most_registers = registers.ALL if wide or dtype == FLOAT64 else registers.USUAL
    return Form("interleaved", block, 1, warps, most_registers, wide), programs
