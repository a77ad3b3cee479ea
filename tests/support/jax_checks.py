"""What the tests of JAX and Flax share."""

import re

import jax
import jax.numpy as jnp
import numpy as np


def draw(rng, *shapes):
    return tuple(jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)


def textbook(x, weight, bias):
    others = tuple(range(x.ndim - 1))
    return (x - x.mean(others)) / jnp.sqrt(x.var(others) + 1e-5) * weight + bias


def assert_close(actual, expected, tolerance=3e-5):
    """Of two trees, relative to the largest value in each array."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = (np.asarray(a).astype(np.complex128) for a in (got, wanted))
        assert np.abs(got - wanted).max() <= tolerance * (1 + np.abs(wanted).max())


def kernel_calls(function, *arguments):
    """How many are left in the compiled program."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return len(re.findall('custom_call_target="bnorm"', text))
