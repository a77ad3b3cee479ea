"""The rule that cuts tensors into programs."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnorm.backends.triton import registers, tiling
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
            assert kernel.signature.form.vector == (
                4 if step == "backward" and (last or len(shape) == 2) else 8
            )
            form = kernel.signature.form
            assert programs * form.warps * 32 * form.registers >= registers.ON_THE_CHIP / 2
        assert stages.scratch * 4 < 0.07 * math.prod(shape) * 2


@pytest.mark.parametrize(
    "shape", [(128, 2048, 8, 8), (8, 512, 7, 7), (32, 512, 14, 14), (128, 1000), (2, 3)]
)
def test_a_small_channel_takes_one_launch(shape):
    for step in ("forward", "backward"):
        assert len(Stages(plan(step, shape, False, FLOAT32)).launches) == 1


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_planes_of_every_size_share_their_kernels_and_their_whole_vectors(dtype):
    def first_kernel(side):
        return Stages(plan("backward", (4096, 8, side, side), False, dtype)).launches[0].kernel

    (kernel,) = {first_kernel(side) for side in range(5, 60)}
    assert kernel.signature.form.vector * dtype.itemsize == 16


@given(st.integers(0, 2**31 - 1) | st.integers(2**31 - 99, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_division_by_multiplying(n, divisor):
    _, multiplier, shift = tiling._divisor("d", divisor).values()
    assert multiplier < 2**32
    for value in (n, n // divisor * divisor, max(n // divisor * divisor - 1, 0)):
        assert value * multiplier >> shift == value // divisor


@both_layouts
@pytest.mark.parametrize("shape", [(2**14, 1, 512, 512), (2**14, 3, 224, 224), (2**28, 8)])
def test_a_block_of_records_stands_for_few_enough_values_to_sum_in_float32(shape, last):
    stages = Stages(plan("forward", shape, last, BFLOAT16))
    in_a_record = math.prod(shape) / shape[1] / stages.launches[1].sizes["records"]
    assert stages.launches[1].kernel.signature.form.block[0] * in_a_record <= 2**26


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
