"""`fuse` against the function that it was given. Most checks read a jaxpr, and compile nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import bnorm.jax as bj
from bnorm.jax import fusing
from bnorm.utilities import system
from support.jax_checks import assert_close, draw, kernel_calls

pytestmark = pytest.mark.usefixtures("_quick_xla")

SHAPE = 2, 5, 4, 8
X, KERNEL = np.ones(SHAPE, np.float32), np.ones((3, 3, 1, 8), np.float32)
NHWC = "NHWC", "HWIO", "NHWC"


def norm(x, **options):
    return bj.batch_norm(x, training=True, **options)[0]


def depthwise(x, kernel, strides=(1, 1), padding="SAME", layout=NHWC, **options):
    options = {"feature_group_count": x.shape[layout[0].index("C")]} | options
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def block(x, kernel):
    return jax.nn.relu(norm(depthwise(x, kernel)) + x)


def operations(function, *arguments):
    """The names of all primitives, in bodies too. It also checks that the jaxpr is well formed."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for body in jaxprs_in_params(equation.params):
                yield from names(body)

    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    jax.extend.core.check_jaxpr(jaxpr)
    return [*names(jaxpr)]


def outcomes(function, *arguments):
    lines = bj.explain(bj.fuse(function), *arguments).splitlines()
    return [line.split(": ", 1)[1] for line in lines]


def assert_unchanged(function, *arguments):
    before, after = (jax.make_jaxpr(f)(*arguments) for f in (function, bj.fuse(function)))
    assert str(after) == str(before)


def assert_same_with_gradients(function, *arguments):
    def everything(f, *arguments):
        y, pull_back = jax.vjp(f, *arguments)
        return y, pull_back(jax.tree.map(jnp.cos, y))

    both = jax.jit(lambda *a: [everything(f, *a) for f in (bj.fuse(function), function)])
    assert_close(*both(*arguments))


ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.elu, jax.nn.selu, jax.nn.tanh),
    *(jax.nn.sigmoid, jax.nn.silu, jax.nn.mish, jax.nn.hard_tanh, jax.nn.hard_swish, jax.nn.gelu),
    functools.partial(jax.nn.gelu, approximate=False),
    functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    functools.partial(jax.nn.elu, alpha=0.5),
]


def test_every_activation_joins_and_keeps_its_values_and_its_slopes_at_kinks():
    def activated(x):
        given = jnp.zeros(1), jnp.ones(1)
        return [f(bj.batch_norm(x, *given, training=False, eps=0.0)[0]) for f in ACTIVATIONS]

    def with_slopes(function, x):
        return jax.jvp(function, [x], [jnp.ones_like(x)])

    x = np.float32([-6, -3, -2.2, -1, -0.3, 0, 0.4, 1, 2.5, 3, 6, 7])[:, None]
    assert set(operations(bj.fuse(activated), x)) == {"broadcast_in_dim", "bnorm_forward"}
    # An exported function has the same activations in plain operators, and compiles no kernels.
    ours = jax.export.export(jax.jit(functools.partial(with_slopes, bj.fuse(activated))))(x)
    theirs = jax.jit(lambda x: with_slopes(lambda v: [f(v) for f in ACTIVATIONS], x))
    assert_close(ours.call(x), theirs(x))


def impostors():
    @jax.jit
    def silu(x):
        return x * jax.nn.sigmoid(1.7 * x)

    @jax.jit
    def leaky_relu(x, slope):
        return jnp.where(x >= 0, slope * x, x)

    straight_through, clipped = jax.custom_jvp(jax.nn.relu.fun), jax.custom_vjp(jax.nn.relu.fun)
    straight_through.defjvps(lambda dot, y, x: dot)
    clipped.defvjp(lambda x: (x, None), lambda _, dy: (dy.clip(-1, 1),))
    assert str(jax.make_jaxpr(straight_through)(X)) == str(jax.make_jaxpr(jax.nn.relu)(X))
    return silu, lambda x: leaky_relu(x, 0.1), straight_through, clipped, lambda x: 0.5 * x


def test_a_function_that_only_looks_like_an_activation_is_left():
    for impostor in impostors():
        assert_unchanged(lambda x, impostor=impostor: impostor(norm(x)), X)


def gelu_and_its_cube(y):
    cube = y**3
    return y * (0.5 * (1.0 + jnp.tanh(np.float32(0.7978846) * (y + 0.044715 * cube)))), cube


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y, x: (jax.nn.relu(y), y), "its output is returned"),
        (lambda y, x: jax.nn.relu(y) * y, "read by relu and mul"),
        (lambda y, x: (y + x) * y, "read by add and mul"),
        (lambda y, x: y + y, "read by add and add"),
        (lambda y, x: y + 1, "read by add"),
        (lambda y, x: y + x[:1], "read by add"),
        (lambda y, x: jax.nn.leaky_relu(y, x[0, 0, 0, 0]), "read by leaky_relu"),
        (lambda y, x: gelu_and_its_cube(y), "read by integer_pow and add and mul"),
        (lambda y, x: jax.nn.relu(x), "read by nothing"),
    ],
)
def test_what_cannot_join_is_left(after, reason):
    assert_unchanged(lambda x: after(norm(x), x), X)
    assert outcomes(lambda x: after(norm(x), x), X)[0].endswith(reason)


def test_a_sum_that_is_read_twice_joins_without_its_activation():
    def function(x):
        return (z := norm(x) + x), jax.nn.relu(z)

    assert outcomes(function, X) == ["joined by add"]
    assert outcomes(lambda x: gelu_and_its_cube(norm(x))[0], X) == ["joined by gelu"]


def test_the_arguments_of_a_norm_limit_what_joins():
    assert_unchanged(lambda x: jnp.tanh(norm(x, activation="relu")), X)
    assert_unchanged(lambda x: jax.nn.sigmoid(norm(x, mask=np.ones((2, 5, 4, 1), bool))), X)
    assert_unchanged(lambda x: norm(x, residual=x) + x, X)
    assert outcomes(lambda x: jax.nn.relu(norm(x, residual=x)), X) == ["joined by add and relu"]


def test_a_norm_waits_for_its_residual_unless_its_statistics_are_needed_first(rng):
    def function(x):
        running = jnp.zeros(8), jnp.ones(8)
        first, (mean, _) = bj.batch_norm(x, *running, training=True)
        second, (_, var) = bj.batch_norm(first + x * mean, *running, training=True)
        return jax.nn.relu(second + norm(jnp.sin(x))), var

    assert outcomes(function, X) == [
        "left, because what would join it reads its new running statistics",
        "joined by add and relu and the residual's norm, in region 1",
        "in region 1",
    ]
    assert_same_with_gradients(function, *draw(rng, SHAPE))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ((SHAPE, (3, 2, 1, 8)), {"strides": (2, 1), "padding": ((0, 1), (3, 2))}),
        (((2, 8, 7), (8, 1, 3)), {"layout": ("NCH", "OIH", "HNC"), "rhs_dilation": (2,)}),
        (((4, 2, 5, 8), (1, 2, 8, 3)), {"layout": ("WNHC", "IWOH", "NCWH")}),
    ],
)
def test_a_depthwise_convolution_runs_on_the_kernels(rng, shapes, options):
    function = functools.partial(depthwise, **{"strides": (1,) * (len(shapes[0]) - 2)} | options)
    arrays = draw(rng, *shapes)
    assert "conv_general_dilated" not in operations(bj.fuse(function), *arrays)
    assert_same_with_gradients(function, *arrays)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "reason"),
    [
        (X, np.ones((1, 1, 8, 8), np.float32), {"feature_group_count": 1}, "no norm is next to it"),
        (X, np.tile(KERNEL, 2), {}, "several outputs"),
        (X[..., :4], KERNEL[..., :4], {}, "fewer than 8 channels"),
        (X, KERNEL, {"lhs_dilation": (2, 2), "padding": [(1, 1)] * 2}, "transposed"),
        (X, KERNEL, {"padding": [(-1, 1)] * 2}, "negative"),
        (X[:, :1], KERNEL, {"padding": "VALID"}, "output is empty"),
        (X[:0], KERNEL, {}, "x is empty"),
        (X.astype(np.int32), KERNEL.astype(np.int32), {}, "int32 to int32"),
        (*(a.astype(jnp.bfloat16) for a in (X, KERNEL)), {"preferred_element_type": "f"}, "to f"),
        (X[None], KERNEL[None], {"layout": ("NDHWC", "DHWIO", "NDHWC"), "strides": [1] * 3}, "3 a"),
    ],
)
def test_any_other_convolution_is_left_with_its_reason(x, kernel, options, reason):
    function = functools.partial(depthwise, **options)
    assert_unchanged(function, x, kernel)
    assert reason in outcomes(function, x, kernel)[0]


def in_shards(f):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    return jax.shard_map(f, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))


AROUND = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda x, k: jax.vmap(f, (0, None))(jnp.stack([x, x * x]), k)[1],
    "scan": lambda f: lambda x, k: lax.scan(lambda h, _: (f(h, k), None), x, length=2)[0],
    "cond": lambda f: lambda x, k: lax.cond(x.sum() < 1e9, f, lambda x, k: x, x, k),
    "while": lambda f: lambda x, k: lax.while_loop(lambda h: h.sum() < 0, lambda h: f(h, k), x),
}


@pytest.mark.parametrize("name", AROUND)
def test_it_fuses_on_either_side_of_a_transformation(name):
    around = AROUND[name]
    # Under vmap, the norm has an axis more than the convolution's result, and stays by itself.
    joins = "vmap" not in name
    of_the_norm = "joined by add and relu" + ", in region 1" * joins
    assert outcomes(around(block), X, KERNEL) == ["in region 1", of_the_norm]
    for function in (around(bj.fuse(block)), bj.fuse(around(block))):
        found = operations(function, X, KERNEL)
        assert found.count("bnorm_forward") in ((1,) if joins else (1, 2))
        assert not {"conv_general_dilated", "max"} & set(found)


def test_it_fuses_inside_shard_map_and_does_not_enter_one():
    assert not {"conv_general_dilated", "max"} & {*operations(in_shards(bj.fuse(block)), X, KERNEL)}
    assert set(outcomes(in_shards(block), X, KERNEL)) == {"left, because it is inside shard_map"}


def test_nested_bodies_give_the_same_values_and_gradients(rng):
    function = block
    for name in ("remat", "vmap", "scan", "jit"):
        function = AROUND[name](function)
    assert_same_with_gradients(function, *draw(rng, SHAPE, KERNEL.shape))


def test_inside_grad_all_passes_are_kernels_and_outside_it_the_gradient_is_the_same(rng):
    def gradient(f):
        return jax.grad(lambda x, kernel: jnp.sin(f(x, kernel)).sum(), (0, 1))

    arrays = draw(rng, SHAPE, KERNEL.shape)
    assert kernel_calls(gradient(bj.fuse(block)), *arrays) == 2
    assert "put fuse inside grad" in outcomes(gradient(block), *arrays)[1]
    assert_close(*jax.jit(lambda *a: [f(gradient(block))(*a) for f in (bj.fuse, jax.jit)])(*arrays))


def test_a_function_with_its_own_derivative_is_not_entered():
    own = jax.custom_jvp(block)
    own.defjvp(lambda primals, dots: (block(*primals), dots[0]))
    assert operations(bj.fuse(own), X, KERNEL) == operations(own, X, KERNEL)
    assert set(outcomes(own, X, KERNEL)) == {"left, because it is inside custom_jvp_call"}


def test_a_jitted_body_is_rewritten_once():
    fused = bj.fuse(jax.jit(block))
    first, second = (jax.make_jaxpr(lambda x: fused(x, KERNEL))(X).eqns[0] for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]


def test_what_is_not_an_array_passes_as_it_is():
    token = object()

    def function(names, *, x, training):
        assert training is False
        return {"y": jax.nn.relu(norm(x)), "others": (names, token, 3, None, KERNEL)}

    result = bj.fuse(function)(["a"], x=X, training=False)
    assert result["others"][:4] == (["a"], token, 3, None)
    assert type(result["others"][2]) is int
    assert result["others"][4] is KERNEL
    assert_close(result["y"], np.zeros_like(X))
    assert "joined by relu" in bj.explain(bj.fuse(function), [], x=X, training=False)


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ((system, "IS_DISABLED", True), "BNORM_DISABLE is set"),
        ((jax, "default_backend", lambda: "gpu"), "the platform is gpu"),
    ],
)
def test_without_the_kernels_the_function_is_only_called(monkeypatch, patch, reason):
    monkeypatch.setattr(*patch)
    monkeypatch.delattr(fusing, "trace")
    assert_unchanged(depthwise, X, KERNEL)
    assert bj.explain(bj.fuse(block), X, KERNEL) == f"nothing is fused, because {reason}"


def test_without_jit_the_function_sees_values():
    with jax.disable_jit():
        assert bj.fuse(lambda x: float(jnp.sum(x)))(X) == X.size


def test_refusals():
    with pytest.raises(TypeError, match="function is a dict"):
        bj.fuse({})
    with pytest.raises(TypeError, match=r"not one that bnorm\.jax\.fuse has returned"):
        bj.explain(block, X, KERNEL)
