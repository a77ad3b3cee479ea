"""`out=`, work in place, reused `saved`, and chosen or accumulated gradients."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from bnorm.backends.cpu import stages
from support import promise, shrinking
from support.tensors import channels_last, padded, poisoned, same_bits

SHAPES = [(3, 5, 300), (70, 21)]


@pytest.fixture(params=SHAPES, ids=str)
def x(request, rng):
    return rng.normal(size=request.param).astype(np.float32)


@pytest.mark.inference
def test_out_takes_any_layout(backend, rng, x):
    _, *parameters = promise.operands(rng, x)
    expected = bnorm.normalize(x, *parameters, backend=backend)
    blank = poisoned(x.shape, x.dtype)
    for out in (
        blank,
        padded(blank),
        np.asfortranarray(blank),
        blank.astype(">f4"),
        blank.copy()[::-1],
    ):
        assert bnorm.normalize(x, *parameters, out=out, backend=backend) is out
        assert_array_equal(out, expected)


def test_padding_is_never_written(backend, rng, x):
    out = padded(x)
    bnorm.forward(padded(x), training=True, out=out, backend=backend)
    assert np.isnan(out.base[..., x.shape[-1] :]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("channels", [1024, 1040, 4096])
def test_long_streamed_rows_wherever_they_start(rng, channels, dtype):
    x = rng.normal(size=(9, channels)).astype(dtype)
    _, *parameters = promise.operands(rng, x)
    expected = bnorm.normalize(x, *parameters)
    with shrinking.changed([(stages, "STREAM_FROM_BYTES", 0)]):
        # One of these offsets starts a cache line.
        for offset in range(32):
            memory = poisoned((x.size + 32,), x.dtype)
            out = memory[offset : offset + x.size].reshape(x.shape)
            assert same_bits(bnorm.normalize(x, *parameters, out=out), expected)
            out[...] = x
            assert same_bits(bnorm.normalize(out, *parameters, out=out), expected)
            assert np.isnan(memory).sum() == 32


@pytest.mark.parametrize("target", ["x", "residual"])
@pytest.mark.inference
def test_normalize_in_place(backend, rng, x, target):
    residual, *parameters = promise.operands(rng, x)
    options = {"residual": residual, "activation": "relu", "backend": backend}
    expected = bnorm.normalize(x, *parameters, **options)
    out = x if target == "x" else residual
    bnorm.normalize(x, *parameters, out=out[...], **options)
    assert same_bits(out, expected)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_may_replace_dy(backend, rng, x, training, activation):
    dy, *parameters = promise.operands(rng, x)
    _, saved = bnorm.forward(
        x, *parameters, training=training, activation=activation, backend=backend
    )
    expected = bnorm.backward(dy, saved)
    actual = bnorm.backward(dy, saved, out={"x": dy})
    assert actual.x is dy
    assert same_bits(dy, expected.x)
    assert same_bits(actual.weight, expected.weight)


@pytest.mark.parametrize("training", [True, False])
def test_accumulating_and_scaling(backend, rng, x, training):
    dy, *parameters = promise.operands(rng, x)
    options = {"residual": x[::-1].copy(), "activation": "relu", "backend": backend}
    _, saved = bnorm.forward(x, *parameters, training=training, **options)
    wrt = ["x", "residual", "weight", "bias", *([] if training else ["mean", "var"])]
    plain = bnorm.backward(dy, saved, wrt=wrt)
    out = {name: np.ones_like(getattr(plain, name)) for name in wrt}
    out["weight"] = np.ones(2 * x.shape[1])[::2]
    out["residual"] = np.asfortranarray(out["residual"])
    added = [name for name in wrt if name != "bias"]
    grads = bnorm.backward(dy, saved, wrt=wrt, out=out, accumulate=added, param_grad_scale=0.25)
    for name in wrt:
        expected = getattr(plain, name) * (0.25 if name in ("weight", "bias") else 1)
        assert getattr(grads, name) is out[name]
        assert_allclose(out[name], expected + (name in added), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("wrt", [(), "x", ["weight"], {"residual"}, ("bias", "x")])
def test_only_the_chosen_gradients(backend, rng, x, wrt):
    dy, *parameters = promise.operands(rng, x)
    options = {"residual": dy[::-1], "activation": "relu", "backend": backend}
    _, saved = bnorm.forward(x, *parameters, training=True, **options)
    every, chosen = bnorm.backward(dy, saved), bnorm.backward(dy, saved, wrt=wrt)
    assert (every.mean, every.var, every.inv_std) == (None, None, None)
    for name in ("x", "residual", "weight", "bias"):
        if name in ([wrt] if isinstance(wrt, str) else wrt):
            assert same_bits(getattr(chosen, name), getattr(every, name))
        else:
            assert getattr(chosen, name) is None


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.inference
def test_saved_needs_neither_y_nor_the_parameters(backend, rng, x, training):
    dy, *parameters = promise.operands(rng, x)
    y, saved = bnorm.forward(x, *parameters, training=training, activation="relu", backend=backend)
    before = bnorm.backward(dy, saved)
    for array in (y, *parameters):
        array[...] = np.nan
    assert same_bits(bnorm.backward(dy, saved).x, before.x)


def test_saved_is_reused(backend, rng, x):
    _, saved = bnorm.forward(x, training=True, backend=backend)
    mean, other = saved.mean, x[1:] + 5
    _, again = bnorm.forward(other, training=True, activation="relu", saved=saved, backend=backend)
    _, fresh = bnorm.forward(other, training=True, activation="relu", backend=backend)
    assert again is saved
    assert np.shares_memory(mean, again.mean)
    assert same_bits(bnorm.backward(other, again).x, bnorm.backward(other, fresh).x)


def test_running_statistics_may_be_columns_of_one_table(backend, x):
    table, apart = np.ones((x.shape[1], 2), np.float32), np.ones((2, x.shape[1]), np.float32)
    for mean, var in (table.T, apart):
        bnorm.forward(x, mean, var, training=True, backend=backend)
    assert_array_equal(table.T, apart)
    assert np.all(apart != 1)


def test_results_keep_the_memory_order_of_x(backend, rng):
    for size in (3, 40):
        x = rng.normal(size=(4, 5, size, size)).astype(np.float32)
        for tensor in (x, channels_last(x), np.asfortranarray(x)):
            y, saved = bnorm.forward(tensor, training=True, backend=backend)
            assert y.strides == bnorm.backward(x, saved).x.strides == tensor.strides


def test_earlier_gradients_serve_as_buffers(backend, x):
    _, saved = bnorm.forward(x, bias=np.ones(x.shape[1]), training=True, backend=backend)
    first = bnorm.backward(x, saved)
    once = first.bias.copy()
    assert bnorm.backward(x, saved, out=first, accumulate="bias").x is first.x
    assert_array_equal(first.bias, 2 * once)
