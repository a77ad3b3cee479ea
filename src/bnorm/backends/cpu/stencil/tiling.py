"""How a convolution is cut into tasks, and where its values lie in a thread's buffers.

A piece is one band of rows of one sample. A task takes some consecutive pieces, which make a part,
for one slab of blocks. Parts fix the order of summation, so they depend on shapes alone.

A buffer is a run of slots of one vector each. With a stride, the input is dealt out to one plane
for each remainder of row and column, so that every tap of the kernel moves one slot for each
output. All planes have one `pitch`, and the zeros at the end of a row also start the next.
"""

from typing import Any, NamedTuple

import numpy as np

from bnorm.backends.cpu.links.program import LinkPlan
from bnorm.backends.cpu.tiling import even_size
from bnorm.core.convolutions import Depthwise, Window
from bnorm.core.dtypes import Array
from bnorm.core.layout import ceil_div
from bnorm.core.sizes import choose, maximum, minimum

# Summing so many outputs at once hides the latency of a multiply-add, and fits 16 registers.
OUTPUTS_AT_ONCE = 8
# For the same reasons, this many taps' gradients are summed at once. A 3x3 kernel takes one sweep.
TAPS_AT_ONCE = 9
# Up to this many taps that read neighbouring slots make a run, which loads each slot once. Their
# weights take the registers that the outputs' sums leave.
LONGEST_RUN = 3
# A band's buffers should stay in L2 with room to spare, and be tall against its shared rows.
BAND_SLOTS = 512
MIN_ROWS_PER_SHARED_ROW = 4
# With channels last the hardware fetches a position's other channels too, which should stay in L2
# until their turn. So a band is smaller by this factor, and half as tall at the least.
CHANNELS_LAST_SHRINKS = 2
# Nothing is fetched ahead for a task's first band, so slabs are as wide as they can be while each
# thread gets this many tasks. With channels last they are no narrower than a few cache lines.
TASKS_PER_THREAD = 4
MIN_CHANNELS_LAST_BLOCKS = 4
# The pieces are gathered into parts that make about this many tasks.
TASKS = 64
# A part leaves its moments, or float64 sums for every tap, which should be small beside its values.
MIN_PART_POSITIONS = 1024


class Tiling(NamedTuple):
    """The numbers that kernels read at run time. Distances within a buffer are counted in slots."""

    rows: int
    columns: int
    output_rows: int
    output_columns: int
    stride: int
    """The convolution's stride between rows."""
    top: int
    """How many rows of padding lie above x."""
    spanned_rows: int
    """How many rows of x and its padding lie under one row of outputs."""
    shared_rows: int
    """How many more rows a band reads of each plane than it has rows of outputs."""
    band_rows: int
    bands: int
    pieces: int
    part_pieces: int
    pitch: int
    lead: int
    """How many zeros come before a plane, which is as far as any tap reaches."""
    plane: int
    """The distance from the start of one plane to the start of the next."""
    planes: int
    taps: int

    @property
    def padded_taps(self) -> int:
        return ceil_div(self.taps, TAPS_AT_ONCE) * TAPS_AT_ONCE


class Tables(NamedTuple):
    """The lists that kernels read at run time. Taps are sorted by the plane that they read."""

    inputs: Array
    """The slot of each position in a band of x, from the band's first row even if it is padding."""
    outputs: Array
    """The slot of each position in a band of y."""
    offsets: Array
    """How far after an output's slot each tap reads."""
    reversed_offsets: Array
    """For backward, the offset from an input's slot in its plane to the output of each tap."""
    places: Array
    """Where each tap lies in a channel's kernel."""
    first_taps: Array
    """The index of each plane's first tap, and then the number of taps."""
    runs: Array
    """The length of the run that starts at each tap. Planes lie too far apart to share one."""


def buffer_slots(tiles: Any) -> Any:
    """How many slots a buffer has, from a `Tiling` or from its words in generated code."""
    return tiles.lead + tiles.planes * tiles.plane + tiles.lead


def cut(plan: LinkPlan, convolution: Depthwise, threads: int) -> tuple[Tiling, int, int]:
    """Returns the tiling, and how many slabs and parts it has."""
    (samples, _, rows, columns), (*_, output_rows, output_columns) = plan.shapes
    vertical, across = windows = convolution.windows
    blocks, is_channels_last = plan.blocks[0], "last" in plan.lying
    shared_rows, shared_columns = (w.reach // w.stride for w in windows)
    pitch = maximum(
        ceil_div(columns + across.before, across.stride),
        output_columns + max(shared_columns - across.before // across.stride, 0),
    )
    planes, covered = vertical.stride * across.stride, output_rows
    if plan.step == "backward":
        covered = maximum(covered, ceil_div(rows + vertical.before, vertical.stride))
    slots, least_rows = BAND_SLOTS, MIN_ROWS_PER_SHARED_ROW * shared_rows
    if is_channels_last:
        slots, least_rows = slots // CHANNELS_LAST_SHRINKS, least_rows // 2
    band_rows = even_size(covered, maximum(slots // (pitch * planes), least_rows))
    bands = ceil_div(covered, band_rows)

    pieces, least = samples * bands, ceil_div(MIN_PART_POSITIONS, band_rows * pitch * planes)
    side_by_side = 1 if is_channels_last else blocks
    part_pieces = even_size(pieces, maximum(ceil_div(pieces * side_by_side, TASKS), least))
    parts = ceil_div(pieces, part_pieces)
    wanted = choose(threads == 1, 1, ceil_div(TASKS_PER_THREAD * threads, parts))
    wanted = maximum(wanted, threads) if plan.has_channels_first else wanted
    slabs = minimum(
        wanted, maximum(blocks // (MIN_CHANNELS_LAST_BLOCKS if is_channels_last else 1), 1)
    )
    lead = shared_rows * pitch + shared_columns
    tiles = Tiling(
        *(rows, columns, output_rows, output_columns, vertical.stride, vertical.before),
        *(vertical.reach + 1, shared_rows, band_rows, bands, pieces, part_pieces, pitch, lead),
        plane=(band_rows + 1) * pitch + lead + OUTPUTS_AT_ONCE,
        planes=planes,
        taps=convolution.taps,
    )
    return tiles, slabs, parts


def _runs(offsets: list[int]) -> Array:
    lengths = [1] * len(offsets)
    for tap in reversed(range(len(offsets) - 1)):
        if offsets[tap + 1] == offsets[tap] + 1:
            lengths[tap] = min(lengths[tap + 1] + 1, LONGEST_RUN)
    return np.array(lengths)


def tables(windows: tuple[Window, Window], tiles: Tiling) -> Tables:
    vertical, across = windows

    def slots(rows: Array, columns: Array) -> tuple[Array, Array]:
        """Returns the plane of each position, and its slot within that plane."""
        planes = np.add.outer(rows % vertical.stride * across.stride, columns % across.stride)
        within = np.add.outer(rows // vertical.stride * tiles.pitch, columns // across.stride)
        return planes.ravel(), within.ravel()

    band = np.arange(tiles.band_rows + tiles.shared_rows)
    plane, within = slots(
        np.arange(len(band) * vertical.stride), np.arange(tiles.columns) + across.before
    )
    tap_plane, tap_within = slots(*(np.arange(w.size) * w.dilation for w in windows))
    places = np.argsort(tap_plane, kind="stable")
    offsets = (tap_plane * tiles.plane + tap_within)[places]
    return Tables(
        plane * tiles.plane + within,
        np.add.outer(band * tiles.pitch, np.arange(tiles.output_columns)).ravel(),
        np.resize(offsets, tiles.padded_taps),
        -tap_within[places],
        places,
        np.searchsorted(tap_plane[places], np.arange(tiles.planes + 1)),
        _runs(offsets.tolist()),
    )
