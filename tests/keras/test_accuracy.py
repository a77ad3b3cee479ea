"""The layer's accuracy. On JAX's back end, that is with XLA's usual compiler."""

import numpy as np
import pytest
from keras import ops

from bnorm.keras import BatchNormalization
from support.keras_checks import BACKEND, numpy


def test_a_long_axis_with_heavy_tails(rng):
    x = np.exp(3 * rng.normal(size=(100_000, 4))).astype("f4")
    wide = x.astype("f8")
    exact = (wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-3)
    for mask in (None, ops.ones(len(x), "bool")):
        error = np.abs(numpy(BatchNormalization()(x, training=True, mask=mask)) - exact)
        assert (error <= 1e-5 * (1 + abs(exact))).all()


@pytest.mark.parametrize("is_masked", [False, True])
def test_far_from_zero(rng, is_masked):
    x = (1e5 + rng.normal(size=(64, 40, 40, 3))).astype("f4")
    mask = ops.ones(x.shape[:-1], "bool") if is_masked else None
    wide = x.astype("f8")
    exact = (wide - wide.mean((0, 1, 2))) / np.sqrt(wide.var((0, 1, 2)) + 1e-3)
    error = np.abs(numpy(BatchNormalization()(x, training=True, mask=mask)) - exact)
    assert (
        error <= (1e-5 if is_masked or BACKEND == "tensorflow" else 2e-6) * (1 + abs(exact))
    ).all()
