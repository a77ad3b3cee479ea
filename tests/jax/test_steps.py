"""The further steps of a region under `fuse`, against the function that it was given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bnorm.jax as bj
from support.jax_checks import assert_close, draw, kernel_calls

pytestmark = pytest.mark.usefixtures("_quick_xla")

SHAPE = 3, 5, 4, 8
SHAPES = {"x": SHAPE, "other": SHAPE, "kernel": (8, 8), "gate": (3, 1, 1, 8)}
SHAPES |= {"slopes": (8,), "weight": (8,), "bias": (8,), "factor": (3, 1, 1, 1)}
KEPT = np.float32([1, 0, 1]).reshape(3, 1, 1, 1)


@pytest.fixture
def given(rng):
    return dict(zip(SHAPES, draw(rng, *SHAPES.values()), strict=True))


def norm(x, *vectors, **options):
    return bj.batch_norm(x, None, None, *vectors, training=True, **options)[0]


def prelu(z, slopes):
    return jnp.where(z >= 0, z, slopes * z)


def prelu_of_keras(z, slopes):
    return jax.nn.relu(z) + -slopes * jax.nn.relu(-z)


def swish(z):
    return jax.nn.sigmoid(z * 1.702) * z


def two_norms(x, other, weight, bias, **_):
    z, first = bj.batch_norm(x, bias, weight**2, weight, training=True)
    residual, second = bj.batch_norm(other, weight, bias**2, bias, training=True, momentum=0.3)
    return jax.nn.relu(z + residual), first, second


def everything(x, other, kernel, gate, slopes, weight, **_):
    h = prelu_of_keras(norm(gate * x @ kernel), slopes) @ kernel
    return prelu(norm(h), slopes) * KEPT / 0.8 + norm(other, weight)


CASES = {
    "prelu": lambda x, slopes, **_: prelu(norm(x), slopes[0]),
    "add and prelu": lambda x, slopes, **_: prelu_of_keras(norm(x) + x, slopes),
    "swish": lambda x, **_: swish(norm(x)),
    "drop path and add and relu": lambda x, **_: jax.nn.relu(x + norm(x) / 0.8 * KEPT),
    "relu and add": lambda x, other, **_: jax.nn.relu(norm(x)) + other,
    "add and relu and the residual's norm": two_norms,
    "gate": everything,
}


def outcomes(function, *arguments, **keywords):
    lines = bj.explain(bj.fuse(function), *arguments, **keywords).splitlines()
    return [line.split(": ", 1)[1] for line in lines]


def with_gradients(function, given, names=SHAPES):
    varied = {name: given[name] for name in names if name in given}
    y, pull_back = jax.vjp(lambda varied: function(**given | varied), varied)
    return y, pull_back(jax.tree.map(jnp.cos, y))


def assert_same(function, given, transform=with_gradients):
    both = jax.jit(lambda given: [transform(f, given) for f in (bj.fuse(function), function)])
    assert_close(*both(given), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_step_joins_and_keeps_values_and_gradients(given, name):
    assert outcomes(CASES[name], **given)[0].split(",")[0] == f"joined by {name}"
    assert kernel_calls(functools.partial(with_gradients, bj.fuse(CASES[name])), given) == 2
    assert_same(CASES[name], given)


def test_explain_names_every_step(given):
    assert outcomes(everything, **given) == [
        "joined by gate, in region 1",
        "joined by prelu, in region 1",
        "in region 1",
        "joined by prelu and drop path and add and the residual's norm, in region 1",
        "in region 1",
    ]


def test_explain_counts_the_steps_that_a_norm_is_called_with(given):
    def function(x, slopes, **_):
        h = norm(x, residual=x, activation="relu")
        return prelu(norm(h, residual=h), slopes)

    assert outcomes(function, **given) == [
        "joined by add and relu",
        "joined by add and prelu, in region 1",
    ]


def second_derivative(f, given):
    first = functools.partial(with_gradients, f)
    return jax.grad(lambda given: jnp.sin(first(given)[1][0]["slopes"] / 99).sum())(given)


def mapped(f, given):
    stacked = jax.tree.map(lambda a: jnp.stack([a, -a]), given)
    return jax.vmap(functools.partial(with_gradients, f))(stacked)


def scanned(f, given):
    def repeated(x, **others):
        return lax.scan(jax.checkpoint(lambda h, _: (f(x=h, **others), None)), x, length=2)[0]

    return with_gradients(repeated, given)


def one_gradient(f, given):
    return with_gradients(f, given, ["weight"])


@pytest.mark.parametrize("transform", [second_derivative, mapped, scanned, one_gradient])
def test_the_steps_compose(given, transform):
    assert_same(everything, given, transform)


@pytest.mark.parametrize("function", [two_norms, everything])
def test_the_plain_path(given, function):
    exported = jax.export.export(jax.jit(functools.partial(with_gradients, bj.fuse(function))))
    expected = jax.jit(functools.partial(with_gradients, function))(given)
    assert_close(exported(given).call(given), expected, 1e-4)


def test_the_steps_join_inside_shard_map(given):
    def in_shards(f, given):
        mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
        specs = dict.fromkeys(given, jax.P()) | {"x": jax.P(None, None, "i")}
        specs["other"] = specs["x"]
        sharded = jax.shard_map(
            lambda a: f(**a), mesh=mesh, in_specs=(specs,), out_specs=specs["x"]
        )
        return with_gradients(lambda **a: sharded(a), given)

    assert_same(everything, given, in_shards)


def test_a_factor_that_is_differentiated(given):
    assert_same(lambda x, factor, **_: norm(x) * factor + x, given)


@pytest.mark.parametrize("shape", [(6, 4), (4, 4, 4)])
def test_channels_on_the_second_axis(rng, shape):
    def function(x, slopes):
        return prelu(norm(x, axis=1), slopes) + x

    x, slopes = draw(rng, shape, (1, 4, 1)[: len(shape)])
    assert outcomes(function, x, slopes) == ["joined by prelu and add, in region 1"]
    assert_same(function, {"x": x, "slopes": slopes})


@pytest.mark.parametrize("activation", [prelu, prelu_of_keras])
def test_a_prelu_keeps_its_slope_at_the_kink(given, activation):
    def function(x, slopes, weight, bias, **_):
        return jnp.sin(activation(norm(x, weight, bias), slopes))

    assert_same(function, given | {"weight": jnp.zeros(8), "bias": jnp.zeros(8)})


@pytest.mark.parametrize(
    "after",
    [
        lambda z, x: prelu(z, x[0]),
        lambda z, x: prelu(z, x[:, :1, :1]),
        lambda z, x: prelu(z, z.mean()),
        lambda z, x: jnp.where(z >= 0, x.mean() * z, z),
        lambda z, x: x * jax.nn.sigmoid(1.7 * z) + z,
        lambda z, x: z * jax.nn.sigmoid(x.mean() * z),
        lambda z, x: z * x[:, :1, :1] + x,
        lambda z, x: 0.8 / z * KEPT + x,
        # Unlike a product, these give 0 for a dropped NaN.
        lambda z, x: jnp.where(KEPT > 0, z / 0.8, 0) + x,
        lambda z, x: lax.select(np.broadcast_to(KEPT > 0, SHAPE), z / 0.8, 0 * x) + x,
    ],
)
def test_what_only_looks_like_a_step_is_left(given, after):
    assert outcomes(lambda x: after(norm(x), x), given["x"])[0].startswith("left")


def test_a_gradient_by_a_momentum_that_is_a_python_float(given):
    def loss(momentum):
        running = given["bias"], given["weight"] ** 2
        y, (mean, _) = bj.batch_norm(given["x"], *running, training=True, momentum=momentum)
        return momentum * jax.nn.relu(y).sum() + mean.sum()

    assert_close(jax.grad(bj.fuse(loss))(0.1), jax.grad(loss)(0.1))
