"""How a pointwise convolution is cut into tasks.

A task takes a part, which is some tiles of rows, for a slab of the channels that it writes. Parts
and tiles fix the order of summation, so they depend on shapes alone. Slabs suit the threads.
"""

from typing import NamedTuple

from bnorm.backends.cpu.links.frame import CHUNK
from bnorm.backends.cpu.links.program import LinkPlan
from bnorm.backends.cpu.pointwise.product import ROWS, VECTORS
from bnorm.backends.cpu.tiling import MANY_THREADS, even_size
from bnorm.core.layout import ceil_div
from bnorm.core.sizes import choose, gcd, maximum, minimum

TILE_ROWS = 96
# A part's share of the kernel's gradient is summed in the type of x's arithmetic, once for each
# tile. With the additions within a tile, this many lose 1e-5 at the very worst.
MAX_PART_TILES = 32
# A part has at least this many rows, and its rows this many times the values of the kernel, of
# whose gradient it has a copy.
MIN_PART_ROWS = 96
MIN_PART_OVER_KERNEL = 2
# A slab has at most this many blocks, so that a task's buffers stay in L2.
MAX_SLAB_BLOCKS = {"forward": 12 * VECTORS, "backward": 6 * VECTORS}
# With a single tile, copying the kernel or its gradient into blocks takes longer than it saves.
MAX_DIRECT_ROWS = TILE_ROWS
# A core takes about as long for this many multiply-adds as a norm takes for an element.
MULTIPLY_ADDS_PER_ELEMENT = 32


class Tiling(NamedTuple):
    """The numbers that the stages read at run time."""

    part_rows: int
    tile_rows: int
    depth_blocks: int
    """How many blocks of the side that is summed over are brought in at a time."""
    slab_blocks: int
    """The most blocks that a slab has."""
    multiply: int = 0
    multiply_transposed: int = 0
    """These two are the addresses of the functions in `product`."""


def work(plan: LinkPlan) -> int:
    """How many elements of a norm take as long. The kernel is read once, however few the rows."""
    (_, inputs, *_), (_, outputs, *_) = plan.shapes
    rows, weights = plan.rows[0], inputs * outputs
    return rows * (inputs + outputs) + rows * weights // MULTIPLY_ADDS_PER_ELEMENT + weights


def cut(plan: LinkPlan, threads: int) -> tuple[Tiling, int, int]:
    """Returns the tiling, and how many slabs and parts it has."""
    rows, ((_, inputs, *_), (_, outputs, *_)) = plan.rows[0], plan.shapes
    least = maximum(MIN_PART_OVER_KERNEL * inputs * outputs // (inputs + outputs), MIN_PART_ROWS)
    parts = minimum(maximum(rows // least, 1), MANY_THREADS)
    parts = 1 << parts.bit_length() - 1
    parts *= ceil_div(rows, parts * MAX_PART_TILES * TILE_ROWS)
    part_rows = even_size(rows, ceil_div(rows, parts), ROWS)
    parts = ceil_div(rows, part_rows)

    summed, divided = plan.blocks if plan.step == "forward" else reversed(plan.blocks)
    slabs = ceil_div(divided, MAX_SLAB_BLOCKS[plan.step])
    # Each slab brings in all that is summed over, so there are more only if parts are few.
    period = choose(parts >= 4 * threads, 1, threads // gcd(threads, parts))
    slabs = minimum(ceil_div(slabs, period) * period, divided)
    depth = even_size(summed, CHUNK // plan.lanes)
    tiles = Tiling(
        part_rows, even_size(part_rows, TILE_ROWS, ROWS), depth, ceil_div(divided, slabs)
    )
    return tiles, slabs, parts
