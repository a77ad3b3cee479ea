"""The rule that cuts tensors into programs."""

import math

import pytest

from bnorm.backends.triton.stages import Stages
from bnorm.core.dtypes import BFLOAT16, FLOAT32
from support.plans import plan

both_layouts = pytest.mark.parametrize("last", [False, True])
LARGE = [(128, 3, 224, 224), (64, 64, 112, 112), (128, 144, 56, 56), (256, 2048, 7, 7), (2**22, 8)]


@both_layouts
@pytest.mark.parametrize("shape", LARGE)
def test_few_channels_and_many_fill_the_chip_with_little_scratch(shape, last):
    for step in ("forward", "backward"):
        stages = Stages(plan(step, shape, last, BFLOAT16))
        assert len(stages.launches) in (1, 3)
        for kernel, programs, _ in stages.launches[::2]:
            assert kernel.signature.form.vector == 8
            assert programs * kernel.signature.form.warps >= 132 * 16
        assert stages.scratch * 4 < 0.07 * math.prod(shape) * 2


@pytest.mark.parametrize(
    "shape", [(128, 2048, 8, 8), (8, 512, 7, 7), (32, 512, 14, 14), (128, 1000), (2, 3)]
)
def test_what_fits_in_registers_is_read_once(shape):
    for step in ("forward", "backward"):
        ((kernel, _, _),) = Stages(plan(step, shape, False, FLOAT32)).launches
        assert kernel.signature.form.resident


@both_layouts
@pytest.mark.parametrize("shape", LARGE)
def test_inference_is_one_launch_of_whole_vectors(shape, last):
    ((kernel, _, _),) = Stages(plan("forward", shape, last, BFLOAT16, mode="given")).launches
    assert kernel.signature.form.vector == 8


@both_layouts
def test_offsets_are_wide_only_where_they_must_be(last):
    def wide(batch):
        launches = Stages(plan("forward", (batch, 64, 32, 32), last, BFLOAT16)).launches
        return {launch.kernel.signature.form.wide for launch in launches}

    assert (wide(2**14), wide(2**15)) == ({False}, {True})


@both_layouts
def test_sizes_never_enter_the_code(last):
    def kernels(sizes):
        plans = (plan("forward", (n, 8 * n, 24, 8 * n), last, BFLOAT16) for n in sizes)
        return {launch.kernel for p in plans for launch in Stages(p).launches}

    assert len(kernels(range(2, 300))) <= 16
