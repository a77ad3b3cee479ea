"""Promise 2: the same bits for every thread count, address and floating-point mode."""

import numpy as np
import pytest
import torch

import bnorm
from support import engines, promise
from support.tensors import BFLOAT16, channels_last, same_bits, shifted


def step(x, dy, mean, var, weight, bias, offset=0):
    x, dy, out, dx = (shifted(tensor, offset) for tensor in (x, dy, x, x))
    mean, var = mean.copy(), var.copy()
    y, saved = bnorm.forward(x, mean, var, weight, bias, training=True, activation="relu", out=out)
    grads = bnorm.backward(dy, saved, out={"x": dx})
    return y, mean, var, saved.mean, saved.inv_std, grads.x, grads.weight, grads.bias


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
@pytest.mark.parametrize("shape", [(8, 6, 61, 67), (64, 96, 7, 7), (1, 3, 300, 300), (150, 1263)])
@pytest.mark.on_triton("never")
def test_threads_and_addresses(cpu, rng, shape, dtype):
    x = (100 + rng.normal(size=shape)).astype(dtype)
    for tensor in (x, channels_last(x)):
        operands = promise.operands(rng, tensor, dtype=np.float64)
        bnorm.set_num_threads(1)
        expected = step(tensor, *operands)
        for threads, offset in ((1, 8), (2, 0), (2, 1), (3, 24), (7, 16), (64, 56)):
            bnorm.set_num_threads(threads)
            assert all(map(same_bits, step(tensor, *operands, offset), expected))


@pytest.mark.parametrize("fault", [np.nan, 1e30, 1000])
@pytest.mark.parametrize("shape", [(2000, 40), (64, 40, 7, 7), (8, 40, 300)])
def test_a_channel_does_not_depend_on_its_neighbours(rng, shape, fault):
    x = rng.standard_normal(shape, np.float32)
    operands = promise.operands(rng, x, dtype=np.float64)
    expected = step(x, *operands)
    x[::7, 0] = fault
    for old, new in zip(expected, step(x, *operands), strict=True):
        others = np.s_[:, 1:] if old.ndim > 1 else np.s_[1:]
        assert same_bits(old[others], new[others])


def test_the_callers_floating_point_mode_neither_enters_nor_changes(rng):
    x = (rng.normal(size=(4000, 16)) * 1e-40).astype(np.float32)
    subnormal = np.float32(1e-40)
    with engines.forced(engines.SHRUNK):
        expected = bnorm.normalize(x, np.zeros(16), inv_std=np.ones(16))
        assert torch.set_flush_denormal(True)
        try:
            actual = bnorm.normalize(x, np.zeros(16), inv_std=np.ones(16))
            flushed = (subnormal * np.float32(0.5)).tobytes()
        finally:
            torch.set_flush_denormal(False)
    assert same_bits(expected, x)
    assert same_bits(actual, x)
    assert flushed == bytes(4)
