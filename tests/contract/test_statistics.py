"""Running statistics, moments, and promise 4: NaN stays visible and local."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from bnorm import activations, ops
from support import promise
from support.tensors import DTYPES, channels_last


def running(channels=3, dtype=np.float32):
    return np.full(channels, 0.5, dtype), np.full(channels, 2, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_running_statistics_in_any_dtype(cpu, rng, dtype):
    x = rng.normal(size=(20, 11)).astype(np.float32)
    promise.check(x, *promise.operands(rng, x, dtype=dtype), training=True, momentum=0.3)


@pytest.mark.parametrize("rows", [1, 5])
def test_online_updates_then_normalizes(backend, rng, rows):
    x, (mean, var), m = rng.normal(size=(rows, 3)), running(dtype=float), 0.25
    d = x.mean(0) - mean
    expected = mean + m * d, (1 - m) * (var + m * d * d) + m * x.var(0)
    y, saved = bnorm.forward(x, mean, var, training=True, online=True, momentum=m, backend=backend)
    assert_allclose((mean, var), expected, rtol=1e-13)
    assert_allclose(y, (x - mean) / np.sqrt(var + 1e-5), rtol=1e-12)
    assert_allclose(bnorm.backward(x, saved).x, x / np.sqrt(var + 1e-5), rtol=1e-12)


def test_one_feature_vector_online(cpu, rng):
    x = rng.normal(size=37).astype(np.float32)
    promise.check(x, *promise.operands(rng, x, axis=0), training=True, online=True, axis=0)


def test_a_count_makes_online_statistics_cumulative(backend, rng):
    x = 1000 + rng.normal(size=(30, 3))
    x[0, 1] = np.inf
    mean, var, count = np.full(3, 1e300), np.full(3, np.nan), np.zeros(3)
    options = {"online": True, "momentum": 0, "skip_nonfinite": True, "backend": backend}
    for batch in np.split(x, [1, 2, 9]):
        bnorm.forward(batch, mean, var, training=True, running_count=count, **options)
    x[0, 1] = np.nan
    assert_array_equal(count, [30, 29, 30])
    assert_allclose((mean, var), (np.nanmean(x, 0), np.nanvar(x, 0)), rtol=1e-11)


def test_skip_nonfinite_goes_by_the_stored_value(backend):
    x = np.float32([[0, 0, 0], [2, np.inf, 1e4]])
    mean, var = running(dtype=np.float16)
    y, _ = bnorm.forward(x, mean, var, training=True, momentum=1, backend=backend)
    assert_array_equal((mean, var), ([1, 0.5, 0.5], [2, 2, 2]))
    assert_array_equal(np.isfinite(y), [[True, False, True]] * 2)
    bnorm.forward(x, mean, var, training=True, momentum=1, skip_nonfinite=False, backend=backend)
    assert_array_equal(np.isfinite(var), [True, False, False])


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("count", [0, 1])
def test_a_mask_may_leave_one_value_or_none(backend, count, unbiased):
    x, (mean, var) = np.full((4, 3), 1.5, np.float32), running()
    options = {"mask": np.arange(4)[:, None] < count, "unbiased": unbiased, "momentum": 0.5}
    y, saved = bnorm.forward(x, mean, var, [1, 2, 3], training=True, backend=backend, **options)
    grads = bnorm.backward(x, saved)
    assert_array_equal(mean, 1 if count else 0.5)
    assert_array_equal(var, 1 if count and not unbiased else 2)
    assert not np.any([y, grads.x])
    assert not grads.weight.any()


@pytest.mark.parametrize(
    "shape", [(0, 3), (0, 3, 300), (2, 3, 0), (2, 3, 0, 5), (4, 0), (4, 0, 300)]
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.inference
def test_empty_batches(backend, shape, training):
    x, (mean, var) = np.empty(shape, np.float32), running(shape[1])
    y, saved = bnorm.forward(x, mean, var, mean + 1, mean + 2, training=training, backend=backend)
    grads = bnorm.backward(y, saved)
    assert y.shape == grads.x.shape == shape
    assert_array_equal((mean, var), running(shape[1]))
    assert_array_equal((grads.weight, grads.bias), np.zeros((2, shape[1])))
    assert bnorm.moments(x, backend=backend).count == 0


def test_no_variance_and_no_eps(backend):
    x = np.float32([[1, 7], [3, 7]])
    y, saved = bnorm.forward(x, bias=[0, 5], training=True, eps=0, backend=backend)
    assert_array_equal(saved.inv_std, [1, 0])
    assert_array_equal(y, [[-1, 5], [1, 5]])
    assert_array_equal(bnorm.backward(x, saved).x[:, 1], 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_channel(backend, rng, dtype, poison):
    for shape in ((40, 5, 7), (3, 5, 300)):
        x = rng.normal(size=shape).astype(dtype)
        x[2, 3, 4] = poison
        expected = np.broadcast_to(np.arange(5)[:, None] == 3, shape)
        for tensor in (x, channels_last(x)):
            y, saved = bnorm.forward(tensor, training=True, activation="relu", backend=backend)
            assert_array_equal(np.isnan(y), expected)
            assert_array_equal(np.isnan(bnorm.backward(np.ones_like(y), saved).x), expected)


@pytest.mark.parametrize("activation", [*activations.NAMES, lambda v: ops.where(v > 0, 1, 0)])
@pytest.mark.inference
def test_nan_passes_through_every_activation(backend, activation):
    x = np.zeros((2, 19), np.float32)
    x[1, [0, 18]] = np.nan
    y = bnorm.normalize(x, np.zeros(19), np.ones(19), activation=activation, backend=backend)
    assert_array_equal(np.isnan(y), np.isnan(x))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("tanh", np.nan), (lambda v: ops.tanh(v), np.nan), (lambda v: v * 3, 3)],
    ids=["built-in", "own", "linear"],
)
def test_the_gradient_at_nan_is_that_of_the_formula(backend, activation, expected):
    x = np.float32([[np.nan]])
    options = {"training": False, "eps": 0, "activation": activation, "backend": backend}
    _, saved = bnorm.forward(x, [0], [1], **options)
    assert_array_equal(bnorm.backward(np.ones_like(x), saved).x, [[expected]])


def test_a_closed_gate_stops_an_infinite_gradient(backend):
    x = np.float32([[-1], [1]])
    _, saved = bnorm.forward(x, [0], [1], training=False, eps=0, activation="relu", backend=backend)
    assert_array_equal(bnorm.backward(np.float32([[np.inf], [2]]), saved).x, [[0], [2]])


def test_moments_merge_exactly_and_pickle(backend, rng):
    x = 1e12 + rng.normal(size=(1000, 3, 2))
    parts = [bnorm.moments(p, axis=(1, 2), backend=backend) for p in np.split(x, [0, 1, 400, 400])]
    merged = sum(pickle.loads(pickle.dumps(parts)))
    assert merged.count == 1000
    assert_allclose(merged.var, (x - 1e12).var(0), rtol=1e-12)
    assert_allclose(merged.mean, 1e12 + (x - 1e12).mean(0), rtol=3e-16)


@pytest.mark.on_triton("never")
def test_moments_of_narrow_floats_have_float64_accuracy(cpu, rng):
    x = (30 + rng.normal(size=(20000, 5))).astype(np.float32)
    m, exact = bnorm.moments(x), bnorm.moments(x, backend="reference")
    assert_allclose((m.mean, m.var), (exact.mean, exact.var), rtol=1e-11)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.on_triton("never")
def test_each_channel_skips_its_own_missing_values(backend, rng, dtype):
    for shape, axis in (((3000, 37), 1), ((37, 300), 0), ((40, 9, 20), 1), ((4, 3, 5, 37), (1, 3))):
        whole = (rng.normal(size=shape) + (3 if dtype is np.float16 else 1e5)).astype(dtype)
        others = tuple({*range(len(shape))} - {*np.atleast_1d(axis)})
        hidden = rng.random(shape) < 0.3
        hidden[tuple(slice(None) if a in others else 0 for a in range(len(shape)))] = True
        exact = np.ma.array(promise.wide(whole), mask=hidden)
        for order in "CF":
            with_nan = np.asarray(np.where(hidden, np.nan, whole), dtype, order)
            masked = np.ma.array(np.where(hidden, np.finfo(dtype).max, with_nan), mask=hidden)
            for x, skips in ((with_nan, True), (masked, False)):
                m = bnorm.moments(x, axis=axis, skip_nan=skips, backend=backend)
                assert_array_equal(m.count, exact.count(others), strict=True)
                assert_allclose(m.mean, exact.mean(others).filled(0), rtol=1e-13)
                assert_allclose(m.std, exact.std(others).filled(0), rtol=1e-9)


def test_counts_by_channel_merge_with_one_count():
    x = np.array([[1, np.nan], [3, 4], [np.nan, np.inf], [5, 8]])
    first = bnorm.moments(x[:3], skip_nan=True, mask=[[1], [1], [0]])
    total = pickle.loads(pickle.dumps(first)) + (last := bnorm.moments(x[3:]))
    assert (type(last.count), total.count.tolist(), total.mean.tolist()) == (int, [3, 2], [3, 6])
    assert bnorm.moments(np.ma.array([[1, 2], [3, 4]])).count.tolist() == [2, 2]
    with pytest.raises(ValueError, match="must have length 1 on axis 1"):
        bnorm.moments(x, skip_nan=True, mask=x > 0)
    with pytest.raises(ValueError, match=r"count has shape \(3,\)"):
        bnorm.Moments([1, 2, 3], [0, 0], [1, 1])


def test_moments_of_other_shapes_do_not_merge():
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        bnorm.moments(np.ones((2, 1))) + bnorm.moments(np.ones((2, 3)))
