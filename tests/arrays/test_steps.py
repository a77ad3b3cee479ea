"""The further steps of `depthwise` and `pointwise`, against PyTorch's operators in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bnorm
from support.chain_promise import layer

pytestmark = pytest.mark.usefixtures("_one_thread")

SAMPLES, CHANNELS = 4, 19
SHAPE = SAMPLES, CHANNELS, 5, 3
KERNELS = {"pointwise": (CHANNELS, CHANNELS), "depthwise": (CHANNELS, 3, 3)}
SHAPES = {"gate": SHAPE[:2], "factor": SHAPE[:1], "residual": SHAPE}
SHAPES |= dict.fromkeys(("before_slopes", "after_slopes"), (CHANNELS,))


def formula(kind, layers, activate_first, x, kernel, **steps):
    def normalized(name, h):
        own = layers[name]
        vectors = own.running_mean, own.running_var, own.weight, own.bias
        return F.batch_norm(h, *(torch.tensor(v).double() for v in vectors), own.training)

    def activated(name, z):
        slopes = steps.get(f"{name}_slopes")
        return F.leaky_relu(z) if slopes is None else F.prelu(z, slopes)

    h = x * steps["gate"][..., None, None] if "gate" in steps else x
    h = activated("before", normalized("before", h)) if "before" in layers else h
    if kind == "pointwise":
        h = F.conv2d(h, kernel[..., None, None])
    else:
        h = F.conv2d(h, kernel[:, None], padding=1, groups=CHANNELS)
    if "after" not in layers:
        return h
    z = normalized("after", h)
    z = activated("after", z) if activate_first else z
    z = z * steps["factor"].reshape(-1, 1, 1, 1) if "factor" in steps else z
    z = z + steps.get("residual", 0)
    return z if activate_first else activated("after", z)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("pointwise", "gate"),
        ("pointwise", "gate after after_slopes factor residual activate_first last"),
        ("pointwise", "before before_slopes after factor residual"),
        ("pointwise", "after residual activate_first eval"),
        ("depthwise", "before before_slopes after after_slopes residual last"),
        ("depthwise", "after after_slopes factor eval"),
    ],
)
def test_values_and_gradients(rng, kind, words):
    words = words.split()
    axis, is_first = -1 if "last" in words else 1, "activate_first" in words
    shapes = {"x": SHAPE, "kernel": KERNELS[kind]} | {n: SHAPES[n] for n in words if n in SHAPES}
    given = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    given["x"], dy = given["x"].astype(np.float32), rng.normal(size=SHAPE)
    layers = {
        name: layer(rng, CHANNELS, "leaky_relu", "eval" not in words, axis=axis)
        for name in ("before", "after")
        if name in words
    }
    leaves = {name: torch.tensor(array).double().requires_grad_() for name, array in given.items()}
    expected = formula(kind, layers, is_first, **leaves)
    expected.backward(torch.tensor(dy))

    def placed(array):
        return np.moveaxis(array, 1, axis).copy() if array.ndim == 4 else array

    def check(actual, tensor):
        np.testing.assert_allclose(actual, placed(tensor.detach().numpy()), 1e-4, 2e-4)

    keywords = {name: placed(array) for name, array in given.items()} | layers
    keywords |= {"axis": axis, "activate_first": is_first}
    keywords |= {"padding": 1} if kind == "depthwise" else {}
    check(getattr(bnorm, kind)(**keywords, for_backward=False)[0], expected)
    y, saved = getattr(bnorm, kind)(**keywords)
    check(y, expected)
    gradients = getattr(bnorm, f"{kind}_backward")(placed(dy), saved)
    for name in given.keys() - {"factor"}:
        check(getattr(gradients, name), leaves[name].grad)
    assert all(getattr(gradients, name, None) is None for name in SHAPES.keys() - given.keys())


def test_the_gradient_by_a_residual_is_not_the_callers_array(rng):
    x, dy = rng.standard_normal((2, SAMPLES, CHANNELS), np.float32)
    _, saved = bnorm.pointwise(x, np.eye(CHANNELS), after=bnorm.BatchNorm(CHANNELS), residual=x)
    found = bnorm.pointwise_backward(dy, saved).residual
    assert np.array_equal(found, dy)
    assert not np.shares_memory(found, dy)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({name: np.ones(2)}, rf"{name} has shape \(2,\)") for name in SHAPES),
        ({"after": None, "factor": np.ones(SAMPLES)}, "after is None"),
        ({"after": None, "residual": np.ones(SHAPE)}, "after is None"),
        ({"gate": np.ones(SHAPE[:2]), "before": bnorm.BatchNorm(CHANNELS)}, "gate and before"),
        ({"after_slopes": np.ones(CHANNELS)}, "after has the activation relu, but after_slopes"),
        ({"before_slopes": np.ones(CHANNELS)}, "before_slopes needs leaky_relu"),
    ],
)
def test_a_bad_step_is_refused_before_anything_changes(keywords, message):
    after = bnorm.BatchNorm(CHANNELS, activation="relu")
    with pytest.raises(ValueError, match=message):
        bnorm.pointwise(np.ones(SHAPE), np.eye(CHANNELS), **{"after": after} | keywords)
    assert not after.running_mean.any()
