"""The oracle itself, against rationals, finite differences and PyTorch in float64."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import bnorm
from bnorm import activations, ops

PAIRS = [
    *((name, getattr(F, name)) for name in activations.NAMES),
    (None, lambda z: z),
    (activations.leaky_relu(0.2), lambda z: F.leaky_relu(z, 0.2)),
    (activations.elu(0.5), lambda z: F.elu(z, 0.5)),
    (activations.hardtanh(-3, 0), lambda z: F.hardtanh(z, -3, 0)),
    (activations.gelu("tanh"), lambda z: F.gelu(z, approximate="tanh")),
    (lambda v: ops.maximum(v, 0), lambda z: torch.maximum(z, z.new_zeros(()))),
    (lambda v: ops.minimum(3, v), lambda z: torch.minimum(z, z.new_tensor(3))),
    # This is `clamp` in PyTorch 2.13. In 2.16, that has the slope 0 at its bounds.
    (lambda v: ops.clip(v, -1, 1), lambda z: torch.where(z.abs() <= 1, z, z.sign())),
    (abs, torch.abs),
]


def forward(*arguments, **options):
    return bnorm.forward(*arguments, backend="reference", **options)


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e15, 1), (1e150, 1e140), (0, 1e-100)])
def test_against_rationals(rng, mean, spread):
    x = mean + spread * rng.normal(size=(257, 1))
    values = [Fraction(v) for v in x[:, 0]]
    deviations = [v - sum(values) / len(values) for v in values]
    var = sum(d * d for d in deviations) / len(values)
    with localcontext(prec=60):
        std = (Decimal(var.numerator) / var.denominator).sqrt()
        exact = [float(Decimal(d.numerator) / d.denominator / std) for d in deviations]
    assert_allclose(forward(x, training=True, eps=0)[0][:, 0], exact, rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("mode", ["batch", "var", "inv_std"])
def test_against_finite_differences(rng, mode):
    x, residual, dy = rng.normal(size=(3, 3, 2, 4))
    inputs = {
        "x": x,
        "residual": residual,
        "weight": rng.normal(size=2),
        "bias": rng.normal(size=2),
    }
    if mode != "batch":
        inputs |= {"mean": rng.normal(size=(3, 1, 1)), mode: rng.uniform(1, 2, (2, 4))}
    mask = rng.random((3, 1, 4)) < 0.7

    def run(values):
        named = {f"running_{n}" if n in ("mean", "var") else n: v for n, v in values.items()}
        return forward(**named, training=mode == "batch", mask=mask, activation="gelu")

    grads = bnorm.backward(dy, run(inputs)[1], wrt=inputs)
    for name, value in inputs.items():
        numeric = np.empty_like(value)
        for index in np.ndindex(value.shape):
            step = np.zeros_like(value)
            step[index] = 1e-6
            up, down = (run(inputs | {name: value + sign * step})[0] for sign in (1, -1))
            numeric[index] = ((up - down) * dy).sum() / 2e-6
        assert_allclose(getattr(grads, name), numeric, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_against_pytorch(rng, ours, theirs, training):
    x, residual, dy = 3 * rng.normal(size=(3, 5, 4, 6))
    mean, var, weight, bias = rng.uniform(0.5, 2, (4, 4))
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight, bias, residual)]
    running = [torch.tensor(mean), torch.tensor(var)]
    expected = theirs(F.batch_norm(leaves[0], *running, *leaves[1:3], training, 0.3) + leaves[3])
    expected.backward(torch.tensor(dy))

    options = {"training": training, "momentum": 0.3, "activation": ours, "residual": residual}
    y, saved = forward(x, mean, var, weight, bias, **options)
    g = bnorm.backward(dy, saved)
    results = (y, mean, var, g.x, g.weight, g.bias, g.residual)
    for actual, exact in zip(results, (expected, *running, *(t.grad for t in leaves)), strict=True):
        assert_allclose(actual, exact.detach(), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_kinks_follow_pytorch(ours, theirs, backend):
    z = torch.tensor([[-3.0], [-1], [0], [1], [3], [6]], dtype=torch.float64, requires_grad=True)
    theirs(z).sum().backward()
    options = {"inv_std": [1], "training": False, "activation": ours, "backend": backend}
    y, saved = bnorm.forward(z.detach().numpy(), [0], **options)
    assert_allclose(bnorm.backward(np.ones_like(y), saved).x, z.grad, rtol=1e-12, atol=1e-14)
