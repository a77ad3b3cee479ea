"""Inputs that other batch norms get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from bnorm import ops
from support import engines, promise, turns
from support.tensors import BFLOAT16, channels_last, same_bits

F32 = np.float32


def train(x, *arguments, **options):
    return bnorm.forward(x, *arguments, training=True, **options)[0]


@pytest.mark.on_triton("compiled")
def test_channels_last_far_from_zero(cpu, rng):
    x = channels_last((1000 + rng.normal(size=(8, 2, 256, 256))).astype(F32))
    exact = train(x.astype(float), backend="reference")
    results = []
    for threads in (1, 2):
        bnorm.set_num_threads(threads)
        results.append(train(x))
    promise.assert_within("y", results[0], exact, 2e-6 * (1 + np.abs(exact)))
    assert same_bits(*results)


def test_sixteen_million_rows(rng):
    x = 100 + rng.standard_normal((2**24, 4), F32)
    y = train(x)
    for channel in turns.amount([3], range(4)):
        values = x[:, channel].astype(float)
        exact = (values - values.mean()) / np.sqrt(values.var() + 1e-5)
        assert np.all(np.abs(y[:, channel] - exact) <= 2e-6 * (1 + np.abs(exact)))


def test_a_large_constant(backend):
    assert not train(np.full((300, 2, 333), 1.2345e10, F32), backend=backend).any()


@pytest.mark.on_triton("never")
def test_values_whose_squares_overflow(backend):
    signs = np.resize(F32([1, -1]), (300, 1, 334))
    assert_allclose(train(signs * F32(1e30), backend=backend), signs, rtol=2e-6)


def test_two_bfloat16_values(backend):
    y = train(np.array([[1.3047], [0.8789]], BFLOAT16), backend=backend)
    assert_array_equal(y.astype(F32), [[1], [-1]])


@pytest.mark.inference
def test_statistics_beyond_float16(backend):
    x = np.full((2, 1), 1000, np.float16)
    assert_array_equal(bnorm.normalize(x, F32([0]), F32([1e6]), backend=backend), np.ones_like(x))


def test_sixty_five_channels_last(backend, rng):
    m = bnorm.moments(rng.random((1, 100, 100, 65), F32), axis=-1, backend=backend)
    assert m.count == 10000
    assert_allclose(m.mean, np.full(65, 1 / 2), atol=0.015)
    assert_allclose(m.var, np.full(65, 1 / 12), atol=0.004)


def test_gradients_do_not_depend_on_the_strides_of_dy(backend, rng):
    x, dy = rng.normal(size=(2, 4, 3, 9, 40)).astype(F32)
    _, saved = bnorm.forward(
        x, weight=F32([1, 2, 3]), training=True, activation="relu", backend=backend
    )
    for odd in (
        channels_last(dy),
        np.broadcast_to(F32(1), x.shape),
        np.broadcast_to(dy[:1], x.shape),
    ):
        actual, expected = bnorm.backward(odd, saved), bnorm.backward(odd.copy(), saved)
        assert same_bits(actual.x, expected.x)
        assert same_bits(actual.weight, expected.weight)


@pytest.mark.inference
def test_a_vector_lies_along_the_channel_axis(backend):
    y = bnorm.normalize(np.zeros((1, 2, 2, 2), F32), [0, 10], [1, 1], backend=backend)
    assert not y[:, 0].any()
    assert_allclose(y[:, 1], np.full((1, 2, 2), -10), rtol=1e-5)


@pytest.mark.parametrize("shape", [(70000, 3, 2), (3, 70000), (2, 70000, 3)])
@pytest.mark.on_triton("compiled")
def test_axes_beyond_sixteen_bits(cpu, rng, shape):
    x = rng.normal(size=shape).astype(F32)
    promise.check(x, *promise.operands(rng, x), training=True)


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**29 + 4, 4), (4, 2, 2**28 + 6), (1, 1, 2**31 + 6)])
def test_more_than_two_billion_elements(shape):
    x = np.full(shape, 3, np.float16)
    upper = x[shape[0] // 2 :] if len(shape) == 2 else x[..., shape[2] // 2 :]
    upper[...] = 5
    with engines.forced(engines.SHIPPED):
        y, saved = bnorm.forward(x, bias=np.zeros(shape[1]), training=True, eps=0.0)
        assert_allclose(saved.mean, 4, rtol=1e-9)
        assert_allclose(saved.inv_std, 1, rtol=1e-7)
        flat_x, flat_y = x.reshape(-1).view(np.uint16), y.reshape(-1).view(np.uint16)
        five, one, minus_one = np.float16([5, 1, -1]).view(np.uint16)
        for start in range(0, x.size, 2**26):
            chunk = slice(start, start + 2**26)
            assert np.array_equal(flat_y[chunk], np.where(flat_x[chunk] == five, one, minus_one))
        # With dy = y + 1 the gradient by x vanishes, and that by the bias is the count.
        flat_y[:] = np.float16(2).view(np.uint16)
        (y[: shape[0] // 2] if len(shape) == 2 else y[..., : shape[2] // 2])[...] = 0
        grads = bnorm.backward(y, saved, out={"x": y})
    assert_array_equal(grads.bias, x.size // shape[1])
    assert max((flat_y[s : s + 2**26] & 0x7FFF).max() for s in range(0, x.size, 2**26)) == 0


def test_short_running_buffers(backend):
    mean, var = np.zeros(8, F32), np.ones(8, F32)
    with pytest.raises(ValueError, match=r"running_mean has shape \(3,\), but x has 4 channels"):
        train(np.ones((5, 4), F32), mean[:3], var[:3], backend=backend)
    assert not mean.any()
    assert np.all(var == 1)


@pytest.mark.parametrize(("unbiased", "expected"), [(True, 2), (False, 1)])
def test_which_variance_is_kept(backend, unbiased, expected):
    mean, var = np.zeros(1, F32), np.ones(1, F32)
    train(F32([[0], [2]]), mean, var, momentum=1, unbiased=unbiased, backend=backend)
    assert (mean[0], var[0]) == (1, expected)


def test_padding_that_holds_nan(backend):
    x = F32([1, 2, 3, 4, 5] + [np.nan] * 5).reshape(1, 1, 10)
    y, saved = bnorm.forward(x, training=True, mask=np.arange(10) < 5, backend=backend)
    assert_allclose([saved.mean[0], saved.inv_std[0]], [3, (2 + 1e-5) ** -0.5], rtol=1e-7)
    dx = bnorm.backward(x, saved).x
    assert np.isfinite(dx).all()
    assert not y[..., 5:].any()
    assert not dx[..., 5:].any()


def test_a_mask_counts_what_it_broadcasts_over(backend):
    x, options = np.ones((1, 2, 3, 4), F32), {"axis": -1, "mask": np.ones((1, 2, 1, 1))}
    assert bnorm.moments(x, backend=backend, **options).count == 6
    assert not train(x, backend=backend, **options).any()


@pytest.mark.inference
def test_a_precomputed_inv_std(backend):
    y = bnorm.normalize(
        np.arange(1, 9, dtype=F32)[None],
        mean=[-1, 1, -2, 2, -3, 3, -4, 4],
        inv_std=[0, 1, 2, 3, 0, 1, 2, 3],
        weight=[3, 2, 1, 0, -1, -2, -3, -4],
        bias=[0, 1, 2, 3, 4, 3, 2, 1],
        backend=backend,
    )
    assert_array_equal(y, [[0, 3, 12, 3, 4, -3, -64, -47]])


@pytest.mark.on_triton("compiled")
def test_an_online_layer_forgets_its_initial_values(backend, rng):
    layer = bnorm.BatchNorm(1, online=True, momentum=0.001, backend=backend)
    for sample in (1000 + rng.normal(size=(3000, 1, 1))).astype(F32):
        layer(sample)
    assert_allclose(layer.running_var, 1, atol=0.15)
    assert_allclose(layer.running_mean, 1000, atol=0.1)


@pytest.mark.on_triton("compiled")
def test_a_bfloat16_layer_does_not_stall(backend):
    layer = bnorm.BatchNorm(1, momentum=0.01, dtype=BFLOAT16, backend=backend)
    for _ in range(1000):
        layer(np.array([[9], [11]], BFLOAT16))
    assert_allclose(layer.running_mean, 10, atol=1e-3)


@pytest.mark.on_triton("never")
def test_a_signalling_nan_stays_nan_in_bfloat16(cpu):
    x = np.eye(40, dtype=np.float32)
    dy = np.full(x.shape, 0x7F800001, np.uint32).view(np.float32)
    _, saved = bnorm.forward(x, training=True, residual=x.astype(BFLOAT16))
    assert np.isnan(bnorm.backward(dy, saved).residual.astype(np.float32)).all()


@pytest.mark.inference
def test_erf_never_exceeds_one(cpu):
    x = np.linspace(3, 4.1, 2001, dtype=F32)[:, None] * F32([1, -1])
    assert np.abs(bnorm.normalize(x, 0.0, inv_std=1.0, activation=ops.erf)).max() == 1


@pytest.mark.on_triton("never")
def test_a_constant_channel_with_an_inv_std_beyond_float32(cpu):
    y = train(np.full((40, 1), 1e30, F32), None, None, F32([1e10]), F32([3]), eps=1e-80)
    assert_array_equal(y, 3)
