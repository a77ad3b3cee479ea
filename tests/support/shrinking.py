"""Giving small tensors what large ones get on the CPU: tiles, threads, float32 runs, streaming."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from bnorm.arrays import backward, forward, moments, regions
from bnorm.backends.cpu import program, stages, tiling
from bnorm.backends.cpu.links import program as links
from bnorm.backends.cpu.pointwise import tiling as products
from bnorm.backends.cpu.stencil import tiling as bands
from bnorm.core import layout

CPU = [
    (layout, "SHORT_PLANE_PER_ROW", 64),
    (program, "MIN_ELEMENTS_PER_THREAD", 1),
    (tiling, "MIN_TILE_BYTES", 2048),
    (tiling, "MIN_SUMMED_BYTES", 128),
    (tiling, "MIN_PART_ROWS", 8),
    (tiling, "MIN_JOINED_ROWS", 2),
    (tiling, "MIN_CUT_VECTORS", 1),
    (tiling, "MERGED_SUMS", 1),
    (tiling, "MAX_COLUMNS", 256),
    (stages, "STREAM_FROM_BYTES", 0),
    (stages, "STREAM_IN_TRAINING_FROM_BYTES", 0),
    (stages, "MIN_SINGLE_ROW_BYTES", 0),
    (stages, "MAX_CACHED_SLAB_BYTES", 8192),
    (stages, "FLOAT32_SUMS_FROM_VALUES", 0),
    (stages, "FLOAT32_SUMS_FROM_ELEMENTS", 0),
    (bands, "BAND_SLOTS", 24),
    (bands, "MIN_ROWS_PER_SHARED_ROW", 0),
    (bands, "MIN_PART_POSITIONS", 1),
    (bands, "TASKS", 12),
    (bands, "MIN_CHANNELS_LAST_BLOCKS", 1),
    (links, "STREAM_FROM_BYTES", 0),
    (links, "FETCH_FROM_BYTES", 0),
    (links, "VALUES_OF_A_SHARE", 1),
    (products, "MIN_PART_ROWS", 8),
    (products, "MIN_PART_OVER_KERNEL", 1),
    (products, "MAX_SLAB_BLOCKS", {"forward": 5, "backward": 4}),
]


def forget_plans():
    for module in (forward, backward, moments):
        module._calls.clear()
    regions.forget()


@contextmanager
def changed(changes):
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        stack.callback(forget_plans)
        forget_plans()
        yield
