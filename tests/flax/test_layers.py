"""Both layers beside Flax's own, over their arguments."""

import copy
import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx, serialization
from flax import linen as nn
from sklearn.datasets import load_digits

import bnorm.flax
import bnorm.jax as bj
from bnorm.flax import calling
from support.jax_checks import assert_close, draw, kernel_calls

pytestmark = pytest.mark.usefixtures("_quick_xla")

KEY, SHAPE = jax.random.key(0), (6, 5, 4)
RANDOM = {"scale_init": nn.initializers.normal(1), "bias_init": nn.initializers.normal(1)}
MASK = np.arange(30).reshape(6, 5, 1) % 3 > 0
# The constructor's arguments, and those of the call. The two layers take turns at them.
BOTH = [
    ({}, {}),
    ({"momentum": 0.7, "epsilon": 0.1, "use_fast_variance": False}, {}),
    ({"use_scale": False}, {}),
    ({"use_bias": False, "use_scale": False}, {"dtype": jnp.bfloat16}),
    ({"axis": 1}, {"shape": (6, 4, 5)}),
    ({}, {"shape": (1, 4)}),
    ({}, {"shape": (4,)}),
    ({}, {"dtype": jnp.bfloat16}),
    ({}, {"dtype": jnp.int32}),
    ({"dtype": jnp.bfloat16}, {}),
    ({"dtype": jnp.float16, "param_dtype": jnp.float16}, {"dtype": jnp.float16}),
    ({}, {"mask": MASK}),
    ({}, {"mask": np.arange(120).reshape(SHAPE) % 7 > 1}),
    ({}, {"dtype": jnp.complex64}),
]
ONLY_LINEN = [
    ({"axis": (-1, 1)}, {}),
    ({"axis": (0, 2)}, {"mask": MASK}),
    ({"axis": ()}, {}),
    ({"force_float32_reductions": False, "param_dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16}),
]


def case(rng, built, called):
    """x, the mask, and the tolerance."""
    (x,) = draw(rng, called.get("shape", SHAPE))
    x = (3 * x + 1).astype(called.get("dtype", jnp.float32))
    is_narrow = {built.get("dtype"), called.get("dtype")} & {jnp.bfloat16, jnp.float16}
    return x, called.get("mask"), 0.03 if is_narrow else 1e-4


def weighed(y):
    return (y.real.astype(float) * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum()


@pytest.mark.parametrize(("built", "called"), BOTH, ids=str)
@pytest.mark.in_turns(2)
def test_linen(rng, built, called):
    check_linen(rng, built, called)


@pytest.mark.parametrize(("built", "called"), ONLY_LINEN, ids=str)
def test_the_arguments_that_only_linen_has(rng, built, called):
    check_linen(rng, built, called)


def check_linen(rng, built, called):
    x, mask, tolerance = case(rng, built, called)

    def everything(layer, x):
        first, variables = layer.init_with_output(KEY, x, False, mask=mask)

        def loss(params, x):
            y, new = layer.apply(variables | params, x, False, mask=mask, mutable=["batch_stats"])
            return weighed(y), (y, new)

        params = {"params": variables.get("params", {})}
        wrt = (0, 1) if jnp.issubdtype(x.dtype, jnp.floating) else 0
        gradients, (y, new) = jax.grad(loss, wrt, has_aux=True)(params, x)
        return first, variables, gradients, y, new, layer.apply(variables | new, x, True, mask=mask)

    theirs, ours = (kind.BatchNorm(**RANDOM, **built) for kind in (nn, bnorm.flax.linen))
    run = jax.jit(everything, static_argnums=0)
    assert_close(run(ours, x), run(theirs, x), tolerance)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(("built", "called"), BOTH, ids=str)
@pytest.mark.in_turns(2, turn=1)
def test_nnx(rng, built, called):
    x, mask, tolerance = case(rng, built, called)

    def everything(kind, x):
        layer = kind.BatchNorm(4, rngs=nnx.Rngs(0), **RANDOM, **built)
        gradients = nnx.grad(lambda layer: weighed(layer(x, mask=mask)))(layer)
        y = layer(x, mask=mask)
        layer.eval()
        return gradients, y, layer(x, mask=mask), nnx.state(layer)

    run = jax.jit(everything, static_argnums=0)
    assert_close(run(bnorm.flax.nnx, x), run(nnx, x), tolerance)


def test_the_arguments_are_flaxs_and_bnorms():
    def fields(kind):
        return {f.name: f.default for f in dataclasses.fields(kind.BatchNorm) if f.name != "parent"}

    def defaults(kind):
        return {
            n: p.default for n, p in inspect.signature(kind.BatchNorm.__init__).parameters.items()
        }

    assert fields(bnorm.flax.linen) == fields(nn) | {"activation": None} | calling.OPTIONS
    assert defaults(bnorm.flax.nnx) == defaults(nnx) | {"activation": None} | calling.OPTIONS
    with pytest.raises(ValueError, match="No `use_running_average`"):
        bnorm.flax.nnx.BatchNorm(3, use_running_average=None, rngs=nnx.Rngs(0))(jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="activation is 'rleu'"):
        bnorm.flax.nnx.BatchNorm(3, activation="rleu", rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("option", "x"),
    [
        ({"unbiased": True, "ghost": 2, "renorm": (2.0, 0.5)}, [[1], [4], [2], [9]]),
        ({"skip_nonfinite": False}, [[1], [np.nan]]),
        ({"on_single": "running"}, [[3]]),
    ],
    ids=str,
)
def test_an_option_acts_as_in_the_function(option, x):
    x, ones, zeros = np.float32(x), np.ones(1, np.float32), np.zeros(1, np.float32)

    @jax.jit
    def of_all_three(x):
        first = bnorm.flax.linen.BatchNorm(False, **option)
        y, new = first.apply(first.init(KEY, x), x, mutable="batch_stats")
        second = bnorm.flax.nnx.BatchNorm(1, rngs=nnx.Rngs(0), **option)
        given = {"training": True, "momentum": 0.01, "unbiased": False} | option
        return (
            (y, tuple(new["batch_stats"].values())),
            (second(x), (second.mean[...], second.var[...])),
            bj.batch_norm(x, zeros, ones, ones, zeros, **given),
        )

    *layers, expected = jax.tree.map(lambda a: np.nan_to_num(a, nan=-99), of_all_three(x))
    assert_close(layers, [expected] * 2)
    with pytest.raises(TypeError, match="options need real numbers"):
        bnorm.flax.linen.BatchNorm(False, **option).init(KEY, x * 1j)


def test_a_copy_keeps_its_activation(rng):
    (x,) = draw(rng, SHAPE)
    first = bnorm.flax.nnx.BatchNorm(4, activation=nnx.relu, rngs=nnx.Rngs(0))
    second = copy.deepcopy(bnorm.flax.linen.BatchNorm(False, activation=nn.relu))
    assert_close(y := copy.deepcopy(first)(x), second.init_with_output(KEY, x)[0])
    assert y.min() == 0


def test_groups_of_devices(rng):
    (x,) = draw(rng, (4, 3, 5))
    results = []
    for kind in (nn, bnorm.flax.linen):
        layer = kind.BatchNorm(False, axis_name="i", axis_index_groups=[[0, 3], [1, 2]])
        apply = jax.tree_util.Partial(layer.apply, layer.init(KEY, x[0]), mutable=["batch_stats"])
        results.append(jax.pmap(apply, "i")(x))
    assert_close(*results)


class Linen(nn.Module):
    is_ours: bool

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3))(x)
        for _ in range(2):
            h = nn.Conv(8, (3, 3), use_bias=False)(x)
            if self.is_ours:
                x = bnorm.flax.linen.BatchNorm(not train, momentum=0.9, activation=nn.gelu)(
                    h, residual=x
                )
            else:
                x = nn.gelu(nn.BatchNorm(not train, momentum=0.9)(h) + x)
        return nn.Dense(10)(x.reshape(len(x), -1))


def batches():
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    return [(images[i : i + 64], digits.target[i : i + 64]) for i in range(0, 1792, 64)]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def assert_curves_agree(theirs, ours):
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, 1e-3)


def test_linen_learns_digits_alike_and_its_checkpoint_moves_both_ways():
    curves, trained, images = [], [], batches()[0][0]
    for model in (Linen(False), Linen(True)):

        def step(variables, images, labels, model=model):
            def loss(params):
                given = variables | {"params": params}
                logits, new = model.apply(given, images, True, mutable=["batch_stats"])
                return cross_entropy(logits, labels), new

            (value, new), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
            params = jax.tree.map(lambda p, g: p - 0.05 * g, variables["params"], gradients)
            return {"params": params, **new}, value

        variables, curve = jax.jit(model.init, static_argnums=2)(KEY, images, True), []
        compiled = jax.jit(step)
        for batch in batches():
            variables, value = compiled(variables, *batch)
            curve.append(value)
        curves.append(curve)
        trained.append(variables)
    assert_curves_agree(*curves)
    assert kernel_calls(step, variables, *batch) == 4
    for source, target in ((0, 1), (1, 0)):
        moved = serialization.from_bytes(trained[target], serialization.to_bytes(trained[source]))
        logits = [
            Linen(bool(i)).apply(v, images, False)
            for i, v in ((target, moved), (source, trained[source]))
        ]
        assert_close(*logits)


def test_nnx_learns_digits_alike():
    @nnx.jit
    def step(model, optimizer, images, labels):
        flat = images.reshape(len(images), -1)
        value, gradients = nnx.value_and_grad(lambda m: cross_entropy(m(flat), labels))(model)
        optimizer.update(model, gradients)
        return value

    curves, states = [], []
    for is_ours in (False, True):
        rngs = nnx.Rngs(0)
        first = nnx.Linear(64, 32, rngs=rngs)
        if is_ours:
            norm, after = bnorm.flax.nnx.BatchNorm(32, activation=nnx.silu, rngs=rngs), jnp.asarray
        else:
            norm, after = nnx.BatchNorm(32, rngs=rngs), nnx.silu
        model = nnx.Sequential(first, norm, after, nnx.Linear(32, 10, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.2), wrt=nnx.Param)
        curves.append([step(model, optimizer, *batch) for batch in batches()])
        states.append(nnx.state(model))
    assert_curves_agree(*curves)
    assert_close(*states, 1e-4)


def test_a_channel_skips_a_batch_that_is_not_finite():
    norm, x = bnorm.flax.linen.BatchNorm(False), jnp.ones((4, 2)).at[0, 0].set(jnp.inf)
    _, state = norm.apply(norm.init(KEY, x), x, mutable="batch_stats")
    assert_close(state["batch_stats"]["mean"], np.float32([0, 0.01]))


def test_statistics_that_were_cast_to_16_bits_are_updated_in_float32():
    x = jnp.array([[8.0], [12.0]], jnp.bfloat16)

    def narrowed(tree):
        return jax.tree.map(lambda a: (a + 7).astype(jnp.bfloat16), tree)

    def of_linen(kind):
        norm = kind.BatchNorm(False)
        return norm.apply(narrowed(norm.init(KEY, x)), x, mutable="batch_stats")[1]

    # Flax rounds the old statistics' share to 16 bits in this first step.
    assert_close(of_linen(bnorm.flax.linen), of_linen(nn), 0.01)
    assert_close(of_linen(bnorm.flax.linen)["batch_stats"]["mean"], np.float32([7.03]))
    norm = bnorm.flax.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    nnx.update(norm, narrowed(nnx.state(norm)))
    norm(x)
    assert_close((norm.mean[...], norm.var[...]), (np.float32([7.03]), np.float32([7.96])))


class Mobile(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        h = nn.Conv(8, (3, 3), feature_group_count=8)(x)
        return nn.relu6(bnorm.flax.linen.BatchNorm(not train)(h) + x)


def test_fuse_takes_an_apply_and_explain_names_the_layers(rng):
    (x,) = draw(rng, (2, 4, 4, 8))
    variables = jax.jit(Mobile().init, static_argnums=2)(KEY, x, True)
    fused, keywords = bj.fuse(Mobile().apply), {"train": True, "mutable": ["batch_stats"]}
    both = jax.jit(lambda: [f(variables, x, **keywords) for f in (fused, Mobile().apply)])
    assert_close(*both())
    assert bj.explain(fused, variables, x, **keywords).splitlines() == [
        "convolution Mobile/Conv_0 to float32 (2, 4, 4, 8): in region 1",
        "norm Mobile/BatchNorm_0 to float32 (2, 4, 4, 8): joined by add and relu6, in region 1",
    ]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_fuse_finds_the_prelu_of_flax(rng, dtype):
    model = nn.Sequential([bnorm.flax.linen.BatchNorm(True, dtype=dtype), nn.PReLU()])
    x = draw(rng, SHAPE)[0].astype(dtype)
    variables, fused = jax.jit(model.init)(KEY, x), bj.fuse(model.apply)
    assert bj.explain(fused, variables, x).endswith("joined by prelu, in region 1")
    assert_close(*jax.jit(lambda: [f(variables, x) for f in (fused, model.apply)])(), 1e-2)


def test_fuse_does_not_lose_an_update_of_an_nnx_module_in_silence():
    norm = bnorm.flax.nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(errors.TraceContextError):
        bj.fuse(lambda norm, x: norm(x))(norm, jnp.ones(SHAPE))
