"""Promise 1: within the stated bound of exact arithmetic, whatever the data and the layout."""

import numpy as np
import pytest

import bnorm
from bnorm import activations
from support import gpu, promise, turns
from support.tensors import BFLOAT16, DTYPES, channels_last, in_order, padded

LAYOUTS = {
    "planes": lambda draw: draw(5, 3, 19, 23),
    "one long plane": lambda draw: draw(1, 2, 70001),
    "short planes": lambda draw: draw(9, 45, 7, 7),
    "planes of two": lambda draw: draw(40, 37, 2),
    "channels last": lambda draw: channels_last(draw(3, 32, 11, 13)),
    "three channels last": lambda draw: channels_last(draw(3, 3, 31, 29)),
    "wide": lambda draw: draw(7, 4500),
    "one channel": lambda draw: draw(999, 1),
    "channels first": lambda draw: in_order(draw(300, 5), (1, 0)),
    "padded rows": lambda draw: padded(draw(130, 21)),
    "padded rows of one": lambda draw: padded(draw(50, 1)),
    "padded planes": lambda draw: padded(draw(3, 4, 5, 37)),
    "cropped": lambda draw: channels_last(draw(3, 3, 12, 40))[:, :, 1:-1, 2:-1],
    "sliced channels": lambda draw: draw(6, 20, 5, 5)[:, 3:14],
    "reversed batch": lambda draw: draw(6, 4, 300)[::-1, ::-1],
    "every other": lambda draw: draw(6, 5, 40)[..., ::2],
    "rank 8": lambda draw: in_order(draw(2, 3, 2, 1, 3, 2, 2, 3), (7, 2, 0, 1, 5, 3, 6, 4)),
}


def normal(rng, dtype, mean=0.0):
    return lambda *shape: (rng.normal(size=shape) + mean).astype(dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.inference
def test_every_layout(cpu, share, rng, dtype, training):
    for make in share(LAYOUTS.values()):
        x = make(normal(rng, dtype, 3))
        promise.check(x, *promise.operands(rng, x), training=training, activation="relu")


@pytest.mark.parametrize("name", activations.NAMES)
def test_every_activation(cpu, rng, name):
    for dtype, x in ((np.float32, (3, 5, 300)), (np.float64, (200, 19))):
        x = normal(rng, dtype)(*x)
        dy, mean, var, weight, bias = promise.operands(rng, x, dtype=dtype)
        promise.check(x, dy, mean, var, 5 * weight, bias, training=True, activation=name)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "name"), [(BFLOAT16, "gelu"), (np.float32, "relu")])
@pytest.mark.inference
def test_mask_and_residual_in_every_layout(cpu, share, rng, dtype, name, training):
    for make in share(LAYOUTS.values(), turn=1):
        x, residual = make(normal(rng, dtype, 3)), make(normal(rng, dtype))
        dy, *parameters = promise.operands(rng, x)
        mask = rng.random((x.shape[0], 1, *x.shape[2:])) < 0.7
        for tensor in (x, residual, dy):
            tensor[~np.broadcast_to(mask, x.shape)] = np.nan
        options = {"activation": name, "mask": mask, "residual": residual}
        promise.check(x, dy, *parameters, training=training, **options)


@pytest.mark.parametrize("shape", [(6, 1, 1, 1), (1, 1, 9, 1), (40,), (6, 1, 1, 40), ()])
def test_masks_that_broadcast(cpu, rng, shape):
    mask = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3 != 1
    x = normal(rng, np.float32, 50)(6, 5, 9, 40)
    for tensor in (x, channels_last(x)):
        promise.check(tensor, *promise.operands(rng, tensor), training=True, mask=mask)


def _first_is_outlier(noise):
    noise[(0, slice(None), 0)] = 1e6
    return noise


def _all_equal_but_one(noise):
    values = np.full_like(noise, 1e7)
    values[-1, :, -1] += 1
    return values


def _halves_far_apart(noise):
    noise[: len(noise) // 2] += 1e4
    return noise


DATA = {
    "far from zero": lambda noise: noise + 1e6,
    "an outlier first": _first_is_outlier,
    "all equal but one": _all_equal_but_one,
    "halves far apart": _halves_far_apart,
    "two values": lambda noise: np.where(noise > 0, 0.1, 0.7),
    "sparse": lambda noise: np.where(noise > 3, noise, 0),
    "heavy tails": lambda noise: np.exp(3 * noise),
    "a ramp": lambda noise: np.cumsum(np.cumsum(np.abs(noise), axis=2), axis=0),
    "huge": lambda noise: np.tanh(noise) * 1e37,
    "huge and narrow": lambda noise: 1e36 + noise * 1e30,
    "tiny": lambda noise: noise * 1e-20,
}


@pytest.mark.parametrize("eps", [1e-5, 0.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
def test_hard_data(cpu, share, rng, dtype, eps):
    beyond_a_gpu = ["huge", "huge and narrow", *["tiny"] * (eps == 0)]
    for name, make in share(DATA.items()):
        if cpu.backend in ("triton", "plain") and dtype != np.float64 and name in beyond_a_gpu:
            continue
        x = make(rng.normal(size=(8, 3, 3001 if cpu.isa or not gpu.INTERPRETED else 400))).astype(
            dtype
        )
        dy, _, _, weight, bias = promise.operands(rng, x)
        scale = 1e10 if abs(float(x.max())) > 1e30 else 1  # Keeps dx clear of underflow.
        for tensor in (x, channels_last(x)):
            gradient = (dy * scale).astype(dtype)
            promise.check(
                tensor, gradient, None, None, weight / 1000, bias / 1000, training=True, eps=eps
            )


@pytest.mark.parametrize(("mean", "spread"), [(1e15, 1), (0, 1e150), (1e150, 1e136), (0, 1e-140)])
def test_the_range_of_float64(cpu, rng, mean, spread):
    x = mean + spread * np.tanh(rng.normal(size=(4, 3, turns.length(5000))))
    for tensor in (x, channels_last(x)):
        promise.check(tensor, rng.normal(size=x.shape), training=True, eps=0.0)


@pytest.mark.inference
def test_given_statistics_keep_their_float64_digits(cpu, rng):
    x = (1e6 + rng.normal(size=(50, 4))).astype(np.float32)
    mean = 1e6 + rng.normal(size=4) / 100
    promise.check(x, np.ones_like(x), mean, np.full(4, 1e-3), training=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_channel_gives_exactly_bias_plus_residual(backend, rng, dtype):
    constants = np.array([0, 0.1, -1234.5, 6e4]).astype(dtype)[:, None]
    x = np.broadcast_to(constants, (7, 4, turns.length(2999))).copy()
    bias, residual = normal(rng, dtype)(4), normal(rng, dtype)(*x.shape)
    expected = (promise.wide(residual) + promise.wide(bias)[:, None]).astype(dtype)
    for tensor in (x, channels_last(x)):
        y, _ = bnorm.forward(
            tensor,
            weight=[1, 2, 3, 4],
            bias=bias,
            residual=residual,
            training=True,
            backend=backend,
        )
        np.testing.assert_array_equal(y, expected)


def test_gradients_take_the_side_of_the_kink_that_forward_took(cpu, rng):
    for x in (normal(rng, np.float32)(4, 3, 1000), normal(rng, np.float32)(1000, 19)):
        _, _, _, weight, bias = promise.operands(rng, x)
        z, _ = bnorm.forward(x, None, None, weight, bias, training=True, backend="reference")
        y, saved = bnorm.forward(
            x, None, None, weight, bias, training=True, residual=-z, activation="relu"
        )
        assert 0 < np.count_nonzero(y) < y.size
        np.testing.assert_array_equal(bnorm.backward(np.ones_like(x), saved).residual, y > 0)


@pytest.mark.parametrize("axis", [(1, 2), (0, 2), (1, 3), (0, 1, 2)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_several_channel_axes(cpu, rng, axis, order):
    x = in_order(normal(rng, np.float32, 10)(4, 3, 5, 37), order)
    promise.check(x, *promise.operands(rng, x, axis=axis), training=True, axis=axis)


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (), (), ()],
        [(3, 1, 1), (3,), (), (1, 3, 1, 1)],
        [(4, 3, 5, 6), (), (5, 6), (4, 1, 1, 1)],
        [(5, 1), (4, 1, 1, 6), (3,), (1, 1)],
    ],
)
@pytest.mark.inference
def test_parameters_broadcast_each_on_its_own(cpu, rng, shapes):
    x = normal(rng, np.float32, 10)(4, 3, 5, 6)
    mean, var, weight, bias = (rng.uniform(0.5, 2, shape) for shape in shapes)
    mask = rng.random((4, 1, 5, 6)) < 0.8
    for tensor in (x, channels_last(x)):
        dy = promise.operands(rng, tensor)[0]
        _, saved, _ = promise.check(tensor, dy, mean, var, weight, bias, training=False, mask=mask)
        np.testing.assert_array_equal(saved.mean, mean, strict=True)
        assert saved.inv_std.shape == var.shape


@pytest.mark.inference
def test_inv_std_may_hold_zeros(cpu, rng):
    x = normal(rng, np.float32, 10)(40, 4)
    dy, mean, _, weight, bias = promise.operands(rng, x)
    inv_std = np.array([0, 2, 0, 0.5], np.float32)
    _, _, grads = promise.check(x, dy, mean, None, weight, bias, training=False, inv_std=inv_std)
    assert np.all(grads.inv_std != 0)


def test_operands_of_other_dtypes_are_not_rounded_to_that_of_x(cpu, rng):
    x = normal(rng, BFLOAT16)(50, 20)
    _, *parameters = promise.operands(rng, x, dtype=np.float64)
    residual, dy = normal(rng, np.float32)(50, 20), rng.normal(size=x.shape)
    _, _, grads = promise.check(x, dy, *parameters, training=True, residual=residual)
    assert (grads.x.dtype, grads.residual.dtype, grads.bias.dtype) == (BFLOAT16, "f4", "f8")


def test_the_check_notices_an_error(rng, monkeypatch):
    x = normal(rng, np.float32)(50, 4)
    monkeypatch.setattr(promise, "tolerance", lambda dtype: 1e-9)
    with pytest.raises(AssertionError, match="times its bound"):
        promise.check(x, *promise.operands(rng, x), training=True)
