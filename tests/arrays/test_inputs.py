"""Everything that counts as an array."""

import array

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from support.tensors import BFLOAT16, same_bits, shifted

VALUES = [[0, 4], [2, 8]]
EXPECTED = [[-1, -1], [1, 1]]


def train(x, *arguments, **options):
    return bnorm.forward(x, *arguments, training=True, eps=0, **options)[0]


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (VALUES, np.float64),
        (np.array(VALUES, np.uint8), np.float32),
        (np.array(VALUES, np.int32), np.float64),
        (np.array(VALUES, ">i2"), np.float32),
        (np.array(VALUES, ">f4"), np.float32),
        (np.array(VALUES, ">f2"), np.float16),
        (shifted(np.array(VALUES, np.float64), 3), np.float64),
        (np.array([[(1, v) for v in row] for row in VALUES], "u1,f4")["f1"], np.float32),
        (memoryview(np.array(VALUES, np.float32)), np.float32),
        (torch.tensor(VALUES, dtype=torch.float16), np.float16),
        (torch.tensor(VALUES, dtype=torch.bfloat16), BFLOAT16),
    ],
)
def test_x(x, dtype):
    assert_array_equal(train(x), np.array(EXPECTED, dtype), strict=True)


def test_foreign_buffers_are_updated_in_place():
    mean, var = torch.zeros(2, dtype=torch.bfloat16), array.array("d", [1, 1])
    out = torch.empty(2, 2, dtype=torch.float64)
    train(VALUES, mean, var, momentum=1, out=out)
    assert (mean.tolist(), var.tolist(), out.tolist()) == ([1, 6], [2, 8], EXPECTED)


@pytest.mark.parametrize(
    "x", [torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, device="meta")]
)
def test_a_tensor_that_cannot_be_shared(x):
    with pytest.raises(TypeError, match="x is a Tensor that cannot be read as a CPU array"):
        train(x)


def test_a_memory_map(tmp_path, rng):
    x = rng.normal(size=(50, 3))
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    assert train(np.load(tmp_path / "x.npy", "r"), out=out) is out
    assert same_bits(np.load(tmp_path / "y.npy"), train(x))


@pytest.mark.parametrize("dtype", [bool, np.uint8, int, float, BFLOAT16])
def test_masks(dtype):
    mask = np.array([[1], [0], [1]]).astype(dtype)
    assert_array_equal(train([[0], [np.nan], [2]], mask=mask), [[-1], [0], [1]])


def test_python_and_numpy_scalars():
    options = {"eps": np.float32(0), "axis": np.int64(0), "training": np.False_}
    y, saved = bnorm.forward([3.0, 5.0], 1, 4, np.float32(2), 0.5, **options)
    grads = bnorm.backward([1, 1], saved, wrt=["bias", "weight", "mean"])
    assert_allclose(y, [2.5, 4.5])
    assert (grads.bias.shape, grads.bias, grads.weight, grads.mean) == ((), 2, 3, -2)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="no DLPack 1.0")
def test_a_producer_that_copies_can_be_read_but_not_written():
    class Copying:
        array = np.ones((2, 3))
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options | {"copy": True})

    assert (bnorm.normalize(Copying(), 0.0, inv_std=2.0) == 2).all()
    with pytest.raises(TypeError, match=r"out is a Copying .* only a copy"):
        bnorm.normalize(np.ones((2, 3)), 0.0, 1.0, out=Copying())
