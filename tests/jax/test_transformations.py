"""`batch_norm` under each of JAX's transformations, against the textbook in JAX's operators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import bnorm
import bnorm.jax as bj
from bnorm.core.convolutions import Depthwise, Window
from bnorm.jax import primitives
from bnorm.jax.region import JaxLink, RegionOperation
from support.jax_checks import assert_close, draw, kernel_calls, textbook

pytestmark = pytest.mark.usefixtures("_quick_xla")


def ours(x, weight, bias, residual, **options):
    options = {"training": True, "activation": "silu"} | options
    return bj.batch_norm(x, None, None, weight, bias, residual=residual, **options)[0]


def theirs(x, weight, bias, residual):
    return jax.nn.silu(textbook(x, weight, bias) + residual)


@pytest.fixture
def operands(rng):
    return draw(rng, (6, 7, 5), (5,), (5,), (6, 7, 5))


def loss(norm):
    return lambda *arrays: jnp.sin(norm(*arrays)).sum()


def gradient(norm):
    return jax.grad(loss(norm), range(4))


def in_a_scan(norm):
    def run(x, weight, bias, residual):
        weights = jnp.stack([weight, -weight, bias])
        return jax.lax.scan(lambda h, w: (norm(h, w, bias, residual), None), x, weights)[0]

    return run


def mapped(norm, axes):
    def run(*arrays):
        stacked = [
            a if axis is None else jnp.stack([a, 2 * a + 1, a * a], axis)
            for a, axis in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(norm, axes)(*stacked)

    return run


def in_a_branch(norm):
    return lambda x, *rest: jax.lax.cond(x.sum() < 1e9, norm, lambda *a: a[0], x, *rest)


# Each with the number of kernel calls in its program.
TRANSFORMATIONS = {
    "none": (lambda norm: norm, 1),
    "grad": (gradient, 2),
    # Up to JAX 0.10, XLA merges the repeated forward pass with the first.
    "remat": (lambda norm: gradient(jax.checkpoint(norm)), 2 + (jax.__version_info__ >= (0, 11))),
    "scan": (lambda norm: gradient(in_a_scan(norm)), 2),
    "cond": (lambda norm: gradient(in_a_branch(norm)), 2),
    "vmap": (lambda norm: gradient(mapped(norm, (1, None, None, None))), 2),
    "vmap of weights": (lambda norm: mapped(gradient(norm), (None, 1, 0, None)), 2),
    "two vmaps": (lambda norm: gradient(mapped(mapped(norm, (0, 0, None, 2)), (0,) * 4)), 2),
    "jvp": (lambda norm: lambda *a: jax.jvp(norm, a, tuple(map(jnp.cos, a))), 1),
    "jacfwd": (lambda norm: jax.jacfwd(norm, 1), 0),
    "jacrev": (lambda norm: jax.jacrev(norm, 1), 2),
    "hessian": (lambda norm: jax.hessian(loss(norm), 1), 1),
    "grad of grad": (lambda norm: gradient(lambda *a: gradient(norm)(*a)[0]), 2),
    "a transposed vjp": (
        lambda norm: lambda *a: jax.linear_transpose(jax.vjp(norm, *a)[1], a[0])(a),
        0,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_jit(operands, name):
    transform, calls = TRANSFORMATIONS[name]
    on_kernels = transform(ours)
    assert_close(jax.jit(on_kernels)(*operands), jax.jit(transform(theirs))(*operands))
    assert kernel_calls(on_kernels, *operands) == calls


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp"])
def test_eagerly(operands, name):
    transform, _ = TRANSFORMATIONS[name]
    expected = jax.jit(transform(theirs))(*operands)
    assert_close(transform(ours)(*operands), expected)
    with jax.disable_jit():
        assert_close(transform(ours)(*operands), expected)


@pytest.mark.parametrize("name", ["grad", "two vmaps", "hessian"])
def test_the_convolution_has_the_same_rules(rng, name):
    convolution = RegionOperation(
        (JaxLink(None, Depthwise((Window(3, 2, 1, 1, 0), Window(2, 1, 2, 1, 1)))),), True
    )

    def through(run):
        return lambda x, kernel, bias, gain: (
            run({"x": x, "kernel0": kernel, "kernel_bias0": bias})["y"] * jnp.tanh(gain.sum()) / 100
        )

    transform, calls = TRANSFORMATIONS[name]
    operands = draw(rng, (2, 6, 5, 9), (9, 3, 2), (9,), (1, 1))
    on_kernels = transform(through(functools.partial(primitives.run, convolution)))
    expected = jax.jit(transform(through(convolution.plain)))(*operands)
    assert_close(jax.jit(on_kernels)(*operands), expected)
    assert kernel_calls(on_kernels, *operands) == calls


@pytest.mark.parametrize("wanted", ["x", "kernel0", "kernel_bias0"])
def test_one_gradient_of_the_convolution_alone(rng, wanted):
    convolution = RegionOperation((JaxLink(None, Depthwise((Window(3), Window(2)))),), True)
    operands = dict(
        zip(("x", "kernel0", "kernel_bias0"), draw(rng, (2, 6, 5, 9), (9, 3, 2), (9,)), strict=True)
    )
    found = (
        jax.jit(jax.grad(loss(lambda a, run=run: run(operands | {wanted: a})["y"])))(
            operands[wanted]
        )
        for run in (functools.partial(primitives.run, convolution), convolution.plain)
    )
    assert_close(*found)


def test_under_strict_settings(rng):
    x, weight = draw(rng, (8, 3), (3,))
    narrow, partial = (
        x.astype(jnp.bfloat16),
        functools.partial(jax.nn.leaky_relu, negative_slope=0.5),
    )
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        found = [
            ours(narrow, weight, None, None, backend=b, activation=partial, ghost=4)
            for b in ("auto", "plain")
        ]
    assert_close(*found, 0.01)
    assert "kernel:" in bj.explain(jax.ShapeDtypeStruct((8, 3), jnp.float32))


def test_a_third_derivative_on_plain_operators_past_an_overflow(rng):
    (x,) = draw(rng, (9, 2))

    def third(activate):
        def f(gain):
            return activate(jnp.array([300.0, 1.0]) * gain).sum()

        return jax.jit(jax.grad(jax.grad(jax.grad(f))))(1.0)

    def elu(weight):
        return ours(x, weight, None, None, activation="elu", backend="plain")

    assert_close(third(elu), third(lambda weight: jax.nn.elu(textbook(x, weight, 0))), 1e-3)


def test_a_residual_without_an_activation_takes_dy_itself(operands):
    norm = functools.partial(ours, activation=None)
    expected = jax.jit(gradient(lambda x, w, b, r: textbook(x, w, b) + r))(*operands)
    assert_close(jax.jit(gradient(norm))(*operands), expected)
    assert kernel_calls(jax.grad(loss(norm), 3), *operands) == 1


@pytest.mark.parametrize("options", [{}, {"ghost": 7, "renorm": (1.3, 0.7), "unbiased": False}])
def test_the_bits_are_those_of_numpy_on_any_number_of_threads(rng, monkeypatch, options):
    x, dy, mean, weight, bias = draw(rng, *[(64, 40, 48)] * 2, *[(48,)] * 3)
    x, var = x + 1e4, mean * mean
    options = options | {"training": True, "axis": -1, "activation": "gelu", "momentum": 0.3}
    running = np.array(mean), np.array(var)
    y, saved = bnorm.forward(np.asarray(x), *running, weight, bias, **options)
    grads = bnorm.backward(dy, saved)
    for threads in (1, 2, 7):
        monkeypatch.setattr(bnorm.backends.thread_limit, "threads", threads)

        def step(x, weight, dy):
            def norm(x, weight):
                return bj.batch_norm(x, mean, var, weight, bias, **options)

            y, pull_back, running = jax.vjp(norm, x, weight, has_aux=True)
            return y, *running, *pull_back(dy)

        found = jax.jit(step)(x, weight, dy)
        for got, expected in zip(found, (y, *running, grads.x, grads.weight), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_momentum_and_limits_may_be_traced_and_mapped(rng, backend):
    x, mean = draw(rng, (8, 3), (3,))

    def norm(momentum, limit):
        given = {"momentum": momentum, "renorm": (limit, limit - 1), "backend": backend}
        return bj.batch_norm(3 * x, mean, jnp.ones(3), training=True, **given)

    one_by_one = jax.tree.map(lambda *a: jnp.stack(a), norm(0.25, 1.5), norm(1, 4))
    assert_close(jax.jit(jax.vmap(norm))(jnp.array([0.25, 1]), jnp.array([1.5, 4])), one_by_one)
    assert not np.allclose(*one_by_one[0])


def test_new_limits_compile_nothing(rng, caplog):
    x, mean = draw(rng, (8, 11), (11,))
    with jax.log_compiles():
        for step in range(3):
            caplog.clear()
            bj.batch_norm(x, mean, mean, training=True, renorm=(1 + step, 0.1), momentum=step / 3)
            assert bool(caplog.records) == (step == 0)


def test_the_arguments_stay_as_they_are_and_an_update_passes_no_gradient(rng):
    x, mean, var = draw(rng, (8, 3), (3,), (3,))
    before = np.array(mean)
    _, (new_mean, _) = bj.batch_norm(x, mean, var, training=True)
    assert_close(new_mean, 0.9 * before + 0.1 * x.mean(0))
    np.testing.assert_array_equal(mean, before)
    assert not jax.grad(lambda x: bj.batch_norm(x, mean, var, training=True)[1][0].sum())(x).any()
    assert bj.batch_norm(x, training=True)[1] == (None, None)
    for options in ({"training": False}, {"training": True, "on_single": "running"}):
        y, running = bj.batch_norm(x[:1], mean, var * var, **options)
        assert running[0] is mean
        assert_close(y, (x[:1] - mean) / jnp.sqrt(var * var + 1e-5))


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "tanh",
        "sigmoid",
        "silu",
        "gelu",
        "mish",
        "hard_tanh",
        "hard_swish",
    ],
)
def test_jaxs_own_activations_keep_their_meaning(rng, name):
    (x,), function = draw(rng, (200, 2)), getattr(jax.nn, name)
    y = ours(x, jnp.full(2, 4.0), None, None, activation=function)
    assert_close(y, jax.jit(lambda x: function(textbook(x, 4, 0)))(x))


def test_an_activation_of_ones_own_on_both_paths(operands):
    def soft(v):
        return v / bnorm.ops.sqrt(1.5 + v * v)

    expected = jax.jit(
        gradient(lambda x, w, b, r: (z := textbook(x, w, b) + r) / jnp.sqrt(1.5 + z * z))
    )
    for backend in ("auto", "plain"):
        norm = functools.partial(ours, activation=soft, backend=backend)
        assert_close(jax.jit(gradient(norm))(*operands), expected(*operands))


def test_checkify_sees_a_nan_that_the_kernels_make():
    def infer(var):
        return bj.batch_norm(jnp.ones((4, 2)), jnp.zeros(2), var, training=False)[0]

    checked = jax.jit(checkify.checkify(infer, errors=checkify.float_checks))
    assert checked(jnp.ones(2))[0].get() is None
    assert "nan generated by primitive: bnorm_forward" in checked(-jnp.ones(2))[0].get()
