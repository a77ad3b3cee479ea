"""The layers' accuracy, with XLA's usual compiler."""

import jax
import numpy as np
from flax import linen as nn

import bnorm.flax
from support.jax_checks import assert_close, draw

MASK = np.arange(30).reshape(6, 5, 1) % 3 > 0


def first_output(kind, x, mask):
    layer = kind.BatchNorm(False)
    return jax.jit(lambda x: layer.init_with_output(jax.random.key(0), x, mask=mask)[0])(x)


def test_far_from_zero_with_and_without_a_mask(rng):
    (x,) = draw(rng, (6, 5, 4))
    x = (x + 1e4) - 1e4
    for mask in (None, MASK):
        y = first_output(bnorm.flax.linen, x + 1e4, mask)
        assert_close(y, first_output(nn, x, mask), 3e-6)
