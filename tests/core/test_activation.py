"""Activations with constants, and the user's own."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from bnorm import activations, ops
from bnorm.core.activation import Activation, Function
from bnorm.core.graph import record

# Each is written once, over `bnorm.ops` or over torch.
FUNCTIONS = [
    lambda v, m: v * m.sigmoid(1.702 * v),
    lambda v, m: m.exp(-(v**2) / 2) - m.expm1(v / 4),
    lambda v, m: m.log(1 + v**4) + m.log1p(m.abs(v)) * m.erf(v),
    lambda v, m: (m.sqrt(v * v + 1) - 1) / 2 + v,
    lambda v, m: m.tanh(v) / (2 + v**2) ** -2 + (1 + v * v) ** 1.7 + 2**v,
    lambda v, m: m.where((v > 1) | (v < -1), v, -v) + v * (v > 0),
    lambda v, m: m.minimum(v, v * v) + m.maximum(v, 0.1 * v) + m.clip(v, -0.5, 2),
    lambda v, m: np.float32(0.5) * v + v**0,
]


def through(activation, z, backend="cpu"):
    options = {"inv_std": [1], "training": False, "activation": activation, "backend": backend}
    y, saved = bnorm.forward(z[:, None], [0], **options)
    return y[:, 0], bnorm.backward(np.ones_like(y), saved).x[:, 0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_users_function_and_its_derivative(rng, function, dtype, tol, backend):
    z = (2 * rng.normal(size=999)).astype(dtype)
    leaf = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    expected = function(leaf, torch)
    expected.sum().backward()
    y, slope = through(lambda v: function(v, ops), z, backend)
    assert_allclose(y, expected.detach(), rtol=tol, atol=tol)
    assert_allclose(slope, leaf.grad, rtol=tol, atol=tol)


def test_where_hides_the_branch_that_is_not_taken():
    y, slope = through(lambda v: ops.where(v > 0, ops.sqrt(v), v), np.float32([-4, 0, 4]))
    assert_array_equal((y, slope), ([-4, 0, 2], [1, 1, 0.25]))


def test_a_fractional_power_at_zero():
    y, slope = through(lambda v: abs(v) ** 1.5, np.float32([0, 4]))
    assert_allclose((y, slope), ([0, 8], [0, 3]), rtol=1e-6)


@pytest.mark.parametrize("activation", [*activations.NAMES, activations.gelu("tanh"), ops.softplus])
def test_far_tails_stay_finite_and_right(activation):
    z = np.float32([-1e37, -1e4, -100, -30, 30, 100, 1e4, 1e37])
    assert_allclose(
        through(activation, z), through(activation, z, "reference"), rtol=2e-6, atol=1e-12
    )


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_slopes_keep_their_digits_where_the_value_saturates(name):
    z = np.float32([-30, -12, 12, 30])
    assert_allclose(through(name, z)[1], through(name, z, "reference")[1], rtol=2e-6)


def test_a_closure_is_read_on_every_call_and_kept_for_backward():
    factor, x = 2, np.ones((2, 1))

    def scaled(v):
        return factor * v

    recorded = activations.trace(scaled)
    y, saved = bnorm.forward(x, [0], inv_std=[1], training=False, activation=scaled)
    factor = 3
    assert through(scaled, x[0])[0] == 3
    assert through(recorded, x[0])[0] == y[0, 0] == bnorm.backward(x, saved).x[0, 0] == 2


def test_objects_compose_evaluate_and_pickle():
    leaky = activations.leaky_relu(0.5)
    doubled = pickle.loads(pickle.dumps(activations.trace(lambda v: 2 * leaky(v))))
    assert_array_equal(doubled([-2, 3]), [-2, 6])
    assert_array_equal(through(doubled, np.float32([-2, 3])), ([-2, 6], [1, 2]))
    assert pickle.loads(pickle.dumps(leaky)) == leaky != activations.leaky_relu()
    assert repr(leaky) == "leaky_relu(0.5)"
    assert activations.resolve(activations.relu) == activations.resolve("relu")


def test_a_constant_function():
    assert_array_equal(through(lambda v: 7, np.float32([1, 2])), ([7, 7], [0, 0]))


def test_an_endless_function_is_refused():
    with pytest.raises(ValueError, match="more than 1000 steps"):
        activations.trace(lambda v: sum(v * k for k in range(10**9)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "function",
    [
        lambda v: ops.sqrt(ops.maximum(v, 0)),
        lambda v: ops.where(v > 0, v, 0) ** 0.5,
        lambda v: ops.exp(ops.log(activations.relu()(v)) / 2),
        lambda v: 1 / (1 / ops.sqrt(ops.maximum(v, 0))),
    ],
)
def test_a_closed_gate_before_a_pole_passes_no_gradient(function, backend):
    assert_allclose(through(function, np.float32([-1, 4]), backend), ([0, 2], [0, 0.25]), rtol=1e-6)


def test_a_large_whole_power_of_a_negative_value():
    assert_array_equal(through(lambda v: v**131, np.float32([-1])), ([-1], [131]))


def test_a_built_in_that_was_pickled_with_another_formula_is_still_itself():
    graph, _ = record(lambda v: v * ops.tanh(ops.softplus(v)), 1)
    old = pickle.loads(pickle.dumps(Activation(Function("mish", graph))))
    assert old == activations.mish() != activations.silu()
    x = np.linspace(-30, 30, 101)[:, None]
    y = bnorm.normalize(x, [0], inv_std=[1], activation=old)
    np.testing.assert_allclose(y, activations.mish()(x), rtol=1e-12)
