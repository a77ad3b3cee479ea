"""What few cores cannot show, by counting: even work for many, a small merge, little scratch."""

import math

import numpy as np
import pytest

from bnorm.backends.cpu.program import CpuProgram
from bnorm.bench import cases
from bnorm.core.dtypes import BFLOAT16, FLOAT32
from support import plans

WORKERS = 64
LARGE_BYTES = 64 << 20


def shapes(elements):
    """The benchmark's, and seeded ones from one channel or one sample to one value a plane."""
    rng = np.random.default_rng(0)
    for case in cases.cases(quick=False):
        yield (-(-elements // math.prod(case.shape[1:])), *case.shape[1:])
    for _ in range(200):
        channels = round(4096 ** rng.random())
        values = elements * 8 ** rng.random() / channels
        plane = round(values ** rng.choice([0, 1, *rng.random(6)]))
        yield max(round(values / plane), 1), channels, plane


def loads(program):
    """The elements that each worker has been through, if the first free one takes the next task."""
    header, *_, tiles = program.schedule(WORKERS)
    layout = program.plan.layout

    def shares(total, size):
        return np.diff([*range(0, total, size), total])

    slabs = shares(layout.span.size, tiles.slab_channels)
    parts = np.outer(shares(layout.row_count, tiles.part_rows), shares(layout.inner, tiles.piece))
    assert (slabs.size, parts.size) == (header.slabs, tiles.parts)
    busy = np.zeros(WORKERS, np.int64)
    for task in slabs * parts.sum() if header.by_slab else np.outer(parts, slabs).ravel():
        busy[busy[: header.threads].argmin()] += task
    return busy


@pytest.mark.parametrize("shape", [(256, 64), (128, 256), (400, 144), (4, 64, 8, 8)], ids=str)
@pytest.mark.parametrize("step", ["forward", "backward"])
def test_two_threads_get_rows_of_their_own_in_a_small_interleaved_tensor(step, shape):
    tiles = CpuProgram(plans.plan(step, shape, True, FLOAT32)).schedule(2).tiles
    assert (tiles.parts, tiles.slabs) == (2, 1)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("step", "mode"), [("backward", "batch"), ("forward", "given")])
def test_large_tensors_of_any_shape(step, mode, last, dtype):
    for shape in shapes(LARGE_BYTES // dtype.itemsize):
        program = CpuProgram(plans.plan(step, shape, last, dtype, mode=mode))
        busy, elements = loads(program), math.prod(shape)
        assert busy.max() <= 1.3 * elements / WORKERS, shape

        # A worker merges 32 bytes of sums for each of its channels and parts, while others wait.
        tiles = program.schedule(WORKERS).tiles
        if program.stages.reduces:
            merged = 32 * tiles.parts * tiles.merge_channels
            moved = 5 * elements * dtype.itemsize
            assert merged <= 0.06 * moved / WORKERS, shape
        assert program.schedule(4).scratch_bytes < 0.02 * elements * dtype.itemsize, shape
