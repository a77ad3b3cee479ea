"""Seeded random calls against the reference, over shapes, strides and options."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import engines, gpu, promise, turns
from support.tensors import DTYPES, in_order, poisoned

SIZES = st.sampled_from([1, 2, 3, 5, 7, 16, 17, 33, 49, 130, 300])


@st.composite
def shapes_and_axes(draw, most):
    shape = draw(st.lists(SIZES, min_size=1, max_size=5).filter(lambda s: math.prod(s) < most))
    axes = draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=2))
    return tuple(shape), tuple(sorted(axes))


@st.composite
def arrangements(draw, rank):
    """A function that copies an array into some view of a larger one."""
    order = draw(st.permutations(range(rank)))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 1, -1, 2])) for _ in range(rank)]
    pads = [draw(st.sampled_from([0, 0, 0, 1, 3])) for _ in range(rank)]

    def arrange(array):
        used = [n * abs(step) for n, step in zip(array.shape, steps, strict=True)]
        base = in_order(poisoned(np.add(used, pads), array.dtype), order)
        view = base[tuple(map(slice, used))][tuple(slice(None, None, step) for step in steps)]
        view[...] = array
        return view

    return arrange


def _call(data, dtype, activation, with_residual, with_mask, mode, most=60000):
    shape, axes = data.draw(shapes_and_axes(most))
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    arrange = data.draw(arrangements(len(shape)))
    other = data.draw(st.just(arrange) | arrangements(len(shape)))
    x = arrange((rng.normal(size=shape) + data.draw(st.sampled_from([0, 100]))).astype(dtype))
    dy, mean, var, weight, bias = promise.operands(rng, x, axis=axes)
    options = {
        "axis": axes,
        "activation": activation,
        "eps": data.draw(st.sampled_from([1e-5, 0.1])),
    }
    if with_residual:
        options["residual"] = other(rng.normal(size=shape).astype(dtype))
    if with_mask:
        kept = [n if a not in axes and data.draw(st.booleans()) else 1 for a, n in enumerate(shape)]
        options["mask"] = rng.random(kept) < 0.7
    if data.draw(st.booleans()):
        options["out"] = other(poisoned(shape, dtype))
    if mode == "batch" and x.size == mean.size:
        mode = "online"
    options |= {"training": mode != "given", "online": mode == "online"}
    if mode != "given":
        options["momentum"] = data.draw(st.floats(0, 1))
    promise.check(x, other(dy), mean, var, weight, bias, **options)


MODES = st.sampled_from(["batch", "given", "online"])


@settings(max_examples=turns.amount(150, 1000))
@given(st.data(), st.sampled_from([engines.SHIPPED, engines.SHRUNK]), st.booleans(), MODES)
def test_shapes_and_strides(data, engine, with_mask, mode):
    with engines.forced(engine):
        _call(data, np.float32, "relu", True, with_mask, mode)


@settings(max_examples=turns.amount(8, 60))
@given(
    st.data(),
    st.sampled_from(engines.CPU),
    st.sampled_from(DTYPES),
    st.sampled_from(list(promise.SHAPES)),
    st.booleans(),
    st.booleans(),
    MODES,
)
def test_options(data, engine, dtype, activation, with_residual, with_mask, mode):
    with engines.forced(engine):
        _call(data, dtype, activation, with_residual, with_mask, mode)


@pytest.mark.triton
@pytest.mark.parametrize("engine", engines.TRITON, ids=str)
@settings(max_examples=turns.amount(4, 25) if gpu.INTERPRETED else 25)
@given(st.data(), st.sampled_from(DTYPES), st.booleans(), st.booleans(), MODES)
def test_on_triton(engine, data, dtype, with_residual, with_mask, mode):
    with engines.forced(engine):
        _call(
            data,
            dtype,
            "relu",
            with_residual,
            with_mask,
            mode,
            600 if gpu.INTERPRETED else 60000,
        )
