"""`convert`, `revert` and `report`."""

import functools
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.datasets import load_digits

from bnorm.keras import BatchNormalization, convert, passes, report, revert
from support.keras_checks import BACKEND, HAS_RENORM, assert_close, numpy, randomize, train_once

pytestmark = pytest.mark.usefixtures("_quick_xla", "_one_thread")

WIDTH = 4


def norm(name, **arguments):
    return layers.BatchNormalization(name=name, momentum=0.5, **arguments)


def dense(x):
    return layers.Dense(WIDTH)(x)


def residual_blocks(x):
    x = layers.ReLU()(layers.Add()([norm("a")(dense(x)), x]))
    shortcut, main = norm("b")(dense(x)), norm("c")(dense(layers.ReLU(6)(norm("d")(dense(x)))))
    return ops.silu(shortcut + main)


def activations(x):
    after = [
        *(layers.Activation("hard_swish"), layers.LeakyReLU(0.3), layers.ELU(0.5), ops.gelu),
        *(layers.ReLU(0.5), keras.activations.relu, layers.ReLU(threshold=0.1), layers.Softmax()),
    ]
    for name, activation in zip("abcdefgh", after, strict=True):
        x = activation(norm(name)(dense(x)))
    return x


def needed_elsewhere(x):
    twice, output = norm("a")(x), norm("b")(dense(x))
    total = norm("c")(dense(x)) + x
    doubled = norm("d")(x)
    return [
        ops.relu(twice) * twice,
        output,
        ops.relu(output),
        total * ops.relu(total),
        doubled + doubled,
    ]


def unlike_neighbours(x):
    broadcast = norm("a")(x) + ops.mean(x, 1, keepdims=True)
    three = layers.Add()([norm("b")(x), x, broadcast])
    watched = ops.relu(norm("c", activity_regularizer="l2")(dense(three)))
    return layers.ReLU(dtype="float16")(norm("d")(watched))


def shared_and_nested(x):
    shared = norm("a")
    inner = keras.Sequential([layers.Dense(WIDTH), norm("b"), layers.ReLU(), shared])
    own = keras.Input(x.shape[1:])
    block = keras.Model(own, ops.tanh(norm("c")(inner(own)) + own))
    return ops.relu(shared(dense(x))) + block(block(x)) + (shared(x) + shared(2 * x))


def masked(x):
    x = layers.Masking()(x)
    x = layers.ReLU()(layers.Add()([norm("a")(dense(x)), x]))
    # Keras 3.12 masks the pooling's input in place, which a ReLU's output must not be.
    return layers.GlobalAveragePooling1D()(dense(layers.ReLU()(norm("b")(dense(x)))))


def frozen(x):
    return ops.relu(
        norm("b")(dense(ops.relu(norm("a", trainable=False)(dense(x)))), training=False)
    )


# Each with what the report says of its norms, in the order of their names.
GRAPHS = {
    residual_blocks: ["norm + add + relu", "norm", "norm + add + silu", "norm + relu6"],
    activations: [
        *("norm + hardswish", "norm" + " + leaky_relu(0.3)" * (BACKEND == "torch")),
        *("norm + elu(0.5)", "norm + gelu_tanh"),
        *("norm" + " + hardtanh(0, 0.5)" * (BACKEND == "torch"), "norm + relu", "norm", "norm"),
    ],
    needed_elsewhere: ["norm", "norm", "norm + add", "norm"],
    unlike_neighbours: ["norm"] * 4,
    shared_and_nested: ["norm + relu; norm; norm; norm", "norm + relu", "norm + add + tanh"],
    masked: ["norm + add + relu", "norm + relu"],
    frozen: ["norm + relu"] * 2,
}


def built(graph, rng):
    inputs = keras.Input((5, WIDTH))
    return randomize(keras.Model(inputs, graph(inputs)), rng)


@pytest.fixture
def x(rng):
    """Some steps are all zeros, for `Masking`."""
    return rng.normal(size=(6, 5, WIDTH)).astype("f4") * (rng.random((6, 5, 1)) < 0.8)


def lines(model):
    return [line.partition(": ")[2] for line in sorted(report(model).splitlines()[1:])]


def twins(make):
    """Two models with equal weights, of which the second is converted."""
    first, second = (make(np.random.default_rng(0)) for _ in range(2))
    assert convert(second) is second
    return first, second


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.__name__)
def test_it_computes_and_learns_the_same(rng, x, graph):
    model = built(graph, rng)
    expected = model(x), train_once(model, x)
    description, weights = model.to_json(), [*map(id, model.weights)]
    assert convert(model) is model
    assert (model.to_json(), [*map(id, model.weights)]) == (description, weights)
    assert lines(model) == GRAPHS[graph]
    tolerance = 2e-3 if graph is unlike_neighbours else 1e-4
    assert_close((model(x), train_once(model, x)), expected, tolerance)


@pytest.fixture
def passes_run(monkeypatch):
    """Each pass of a norm through bnorm, as its name and what is fused."""
    seen, run = [], passes.run

    def noted(call):
        seen.append((call.layer.name, call.residual is not None, repr(call.activation)))
        return run(call)

    monkeypatch.setattr(passes, "run", noted)
    return seen


def block(x):
    return layers.ReLU(name="relu")(layers.Add(name="add")([norm("a")(x), x]))


def test_predict_follows_convert_and_revert(rng, x, passes_run):
    model = built(block, rng)
    expected = model.predict(x, verbose=0)
    assert_close(convert(model).predict(x, verbose=0), expected)
    assert {*passes_run} == {("a", True, "relu")}
    passes_run.clear()
    assert revert(model) is model
    assert_close(model.predict(x, verbose=0), expected, 0)
    assert not passes_run
    assert lines(model) == ["left to Keras: it has not been converted"]


def doubled(function):
    return functools.wraps(function)(lambda *given, **named: 2 * function(*given, **named))


CHANGES = {
    "a class's call": lambda m, patch: patch(layers.ReLU, "call", doubled(layers.ReLU.call)),
    "a layer's call": lambda m, patch: patch(a := m.get_layer("add"), "call", doubled(a.call)),
    "the norm's call": lambda m, patch: patch(a := m.get_layer("a"), "call", doubled(a.call)),
    "a setting": lambda m, patch: patch(m.get_layer("relu"), "negative_slope", 0.5),
    "a threshold": lambda m, patch: patch(m.get_layer("relu"), "threshold", 0.5),
    "eps": lambda m, patch: patch(m.get_layer("a"), "epsilon", 2.0),
}
if BACKEND == "torch":
    CHANGES["a forward"] = lambda m, patch: patch(
        m.get_layer("a"), "forward", lambda *_, **__: ops.ones((6, 5, WIDTH))
    )
    CHANGES["a hook"] = lambda m, _: m.get_layer("a").register_forward_hook(lambda *a: a[2] - 1)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_converting_shows(x, change):
    found = []
    for model in twins(functools.partial(built, block)):
        before = model(x)
        with pytest.MonkeyPatch.context() as patch:
            change(model, patch.setattr)
            found.append(model(x))
        assert not np.allclose(numpy(found[-1]), numpy(before))
    assert_close(*found)


if BACKEND == "torch":

    def test_torch_compile_traces_it(x):
        import torch

        original, converted = twins(functools.partial(built, block))
        assert_close(torch.compile(lambda x: converted(x), backend="eager")(x), original(x))


def mask_that_an_operation_drops(x):
    return layers.GlobalAveragePooling1D()(ops.relu(norm("a")(layers.Masking()(x))))


def dropout_that_always_trains(x):
    """Keras hands that flag on to the layers that run later, and the norm is not among them."""
    return layers.Add()([norm("a")(x), layers.Dropout(0.0)(dense(x), training=True)])


def constant_residual(x):
    return BatchNormalization()(x, residual=ops.ones((6, 5, WIDTH))) + x


@pytest.mark.parametrize(
    "graph", [mask_that_an_operation_drops, dropout_that_always_trains, constant_residual]
)
def test_what_a_fusion_could_change(x, graph):
    assert_close(*(model(x) for model in twins(functools.partial(built, graph))))


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((9, 8, 24), {"kernel_size": 3, "padding": "same", "use_bias": False}),
        ((9, 8, 11), {"kernel_size": (5, 2), "padding": "same", "strides": 2}),
        ((9, 8, 8), {"kernel_size": 3, "dilation_rate": 2, "activation": "tanh"}),
        ((9, 8, 8), {"kernel_size": 3, "dtype": "mixed_bfloat16"}),
        ((9, 8, 8), {"kernel_size": 3, "trainable": False}),
        ((9, 8, 8), {"kernel_size": 3, "filters": 5, "strides": 2, "activation": "tanh"}),
        ((9, 8, 8), {"kernel_size": (3, 2), "filters": 8, "groups": 8, "padding": "same"}),
        ((9, 16), {"kernel_size": 4, "padding": "same"}),
        *[((8, 9, 7), {"kernel_size": 3, "data_format": "channels_first"})] * (BACKEND == "jax"),
    ],
    ids=str,
)
@pytest.mark.in_turns(1 if BACKEND == "jax" else 5)
def test_a_depthwise_convolution(rng, monkeypatch, shape, arguments):
    family = "" if "groups" in arguments else "Separable" if "filters" in arguments else "Depthwise"
    kind = getattr(layers, f"{family}Conv{len(shape) - 1}D")
    stack = layers.Dense(shape[-1]), kind(name="b", **arguments), norm("a"), layers.ReLU(6)
    model = randomize(keras.Sequential([keras.Input(shape), *stack]), rng)
    x = rng.normal(size=(3, *shape)).astype("f4")
    expected = model(x), train_once(model, x)
    first, second = lines(convert(model))
    assert first == "norm + relu6"
    assert ("only on the JAX back end" if BACKEND != "jax" else "depthwise convolution") in second
    with monkeypatch.context() as patch:
        if BACKEND == "jax":
            patch.setattr(keras.src.ops, f"{family.lower()}_conv".lstrip("_"), None)
        y = model(x)
    assert_close((y, train_once(model, x)), expected, 0.03 if "dtype" in arguments else 1e-4)
    if BACKEND == "jax":
        import jax

        variables = model.trainable_variables, model.non_trainable_variables
        call = functools.partial(model.stateless_call, *variables, training=True)
        assert f"feature_group_count={x.shape[1 if 'data_format' in arguments else -1]}" not in str(
            jax.make_jaxpr(call)(x)
        )


def test_a_gate_a_prelu_and_two_norms_join_regions(rng, x):
    def graph(x):
        gate = ops.sigmoid(layers.GlobalAveragePooling1D(keepdims=True)(x))
        h = norm("a")(dense(layers.Multiply()([x, gate])))
        h = layers.PReLU(shared_axes=[1])(h) + x
        return norm("b")(h) + norm("c")(x)

    model = built(graph, rng)
    expected = train_once(model, x)
    assert_close(train_once(convert(model), x), expected, 1e-4)
    if BACKEND == "jax":  # Only JAX has regions.
        import jax

        variables = model.trainable_variables, model.non_trainable_variables
        values = [[variable.value for variable in group] for group in variables]
        text = str(jax.make_jaxpr(model.stateless_call)(*values, x))
        assert text.count("bnorm_forward") == 2
        assert all(f"'{name}'" in text for name in ("factor0", "leak1"))
        assert "report(model, x)" in report(model)
        assert traced_outcomes(model, x) == [
            "joined by gate, in region 1",
            "joined by prelu and add, in region 1",
            "in region 2",
            "joined by add and the residual's norm, in region 2",
        ]
        revert(model)
    assert report(model, x) == report(model)
    with pytest.raises(TypeError, match="x holds a KerasTensor"):
        report(model, model.inputs)


def traced_outcomes(model, x, **keywords):
    traced = report(model, x, **keywords).partition("In traced code:\n")[2]
    return [line.partition(": ")[2] for line in traced.splitlines()]


def test_drop_path_joins_if_its_dropout_is_given_ones(x):
    def graph(x, is_product):
        z, drop = norm("a")(x), layers.Dropout(0.5, noise_shape=(None, 1, 1), seed=1)
        return x + (z * drop(ops.ones_like(x[:, :1, :1])) if is_product else drop(z))

    usual, product = (
        convert(built(functools.partial(graph, is_product=way), np.random.default_rng(0)))
        for way in (False, True)
    )
    assert_close(product(x, training=True), usual(x, training=True), 1e-5)
    if BACKEND == "jax":
        assert traced_outcomes(product, x) == ["joined by drop path and add, in region 1"]
        assert traced_outcomes(usual, x) == ["left, because its output is read by div"]
        assert traced_outcomes(usual, x, training=False) == ["joined by add"]


def test_a_model_that_is_cut_from_it_has_fusions_of_its_own(x, passes_run):
    cut = [
        keras.Model(model.input, [model.get_layer("add").output, model.output])
        for model in twins(functools.partial(built, block))
    ]
    assert_close(*(model(x) for model in cut))
    assert passes_run == [("a", True, "None")]


def test_a_base_is_frozen_and_thawed_and_saves_as_plain_keras(rng, x, tmp_path):
    base = built(residual_blocks, rng)
    model = convert(keras.Sequential([keras.Input((5, WIDTH)), base]))
    for is_trainable in (False, True):
        base.trainable, before = is_trainable, base.get_layer("a").moving_mean.numpy()
        model(x, training=True)
        assert np.array_equal(base.get_layer("a").moving_mean.numpy(), before) != is_trainable
        model.save(path := tmp_path / "model.keras")
        assert b"bnorm" not in zipfile.ZipFile(path).read("config.json")
        loaded = keras.saving.load_model(path)
        assert len(loaded.trainable_weights) == len(base.trainable_weights)
        assert_close(loaded(x), model(x))


def test_an_add_that_broadcasts_only_at_run_time(x):
    inputs = [keras.Input((None, WIDTH)) for _ in range(2)]
    model = keras.Model(inputs, ops.relu(norm("a")(inputs[0]) + inputs[1]))
    for pair in ([x, x[:, :1]], [x[:, :1], x]):
        assert_close(convert(model)(pair), revert(model)(pair))


def test_a_sequential_model_grows(x, passes_run):
    model = convert(keras.Sequential([keras.Input((5, WIDTH)), norm("a")]))
    expected = ops.relu(model(x))
    model.add(layers.ReLU())
    assert_close(model(x), expected)
    assert passes_run[-1] == ("a", False, "relu")


class Block(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


class Scaled(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return 2 * super().call(inputs, training=training)


class OwnMoments(layers.BatchNormalization):
    def _moments(self, inputs, mask):
        return ops.min(inputs, (0, 1)), ops.var(inputs, (0, 1))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        spread = layers.TimeDistributed(norm("b"))
        self.stack = [Block(norm("a")), spread, Scaled(name="c"), layers.ReLU()]

    def call(self, x, training=None):
        for layer in self.stack:
            x = layer(x)
        return x


def test_it_reaches_norms_that_python_calls(x, passes_run):
    def make(rng):
        (model := Subclassed())(x)
        return randomize(model, rng)

    original, converted = twins(make)
    assert_close(converted(x, training=True), original(x, training=True))
    assert_close(converted.weights, original.weights)
    assert {name for name, _, _ in passes_run} == {*"abc"}


@pytest.mark.skipif(not HAS_RENORM, reason="this Keras has no renorm")
def test_it_says_what_it_left(rng, x):
    def graph(x):
        x = ops.relu(OwnMoments(name="b")(ops.relu(norm("a", renorm=True)(x))))
        return layers.DepthwiseConv1D(3, name="d")(ops.relu(Scaled(name="c")(x)))

    with pytest.warns(UserWarning, match="left these norms") as caught:
        original, converted = twins(functools.partial(built, graph))
    assert str(caught.pop(UserWarning).message).splitlines()[1:] == [
        "  'a': it has Keras' own renorm",
        "  'b': it finds its statistics in a way of its own",
    ]
    why = "fewer than 8 channels" if BACKEND == "jax" else "only on the JAX back end"
    assert lines(converted)[2] == "norm, if its own call comes to that of Keras"
    assert why in lines(converted)[3]
    assert_close(converted(x, training=True), original(x, training=True))


def test_refusals():
    with pytest.raises(TypeError, match="model is a BatchNormalization"):
        convert(norm("a"))
    with pytest.raises(ValueError, match="has no norm yet"):
        convert(keras.Sequential([layers.Dense(3)]))
    with pytest.warns(UserWarning, match="of bnorm's class: 'a'"):
        revert(keras.Sequential([keras.Input((3,)), Block(BatchNormalization(name="a"))]))


def test_digits_are_learned_alike_and_training_goes_on_after_converting(tmp_path):
    digits = load_digits()
    images, curves = digits.images[:1536, ..., None].astype("f4") / 16, []
    for converts in (False, True):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((8, 8, 1))
        x = layers.Conv2D(8, 3)(inputs)
        x = layers.Activation("silu")(norm("a")(layers.Conv2D(8, 3, padding="same")(x)) + x)
        model = keras.Model(inputs, layers.Dense(10, "softmax")(layers.Flatten()(x)))
        model.compile(keras.optimizers.SGD(0.01, 0.9), "sparse_categorical_crossentropy")
        given = {"x": images, "y": digits.target[:1536], "batch_size": 128, "shuffle": False}
        curve = model.fit(**given, verbose=0).history["loss"]
        model = convert(model) if converts else model
        curves.append(curve + model.fit(**given, epochs=3, verbose=0).history["loss"])
    assert curves[1][-1] < curves[1][0] / 2
    np.testing.assert_allclose(*curves, 1e-3)
    model.save(tmp_path / "converted.keras")
    loaded = keras.saving.load_model(tmp_path / "converted.keras")
    np.testing.assert_allclose(
        loaded.predict(images[:9], verbose=0), numpy(model(images[:9])), atol=1e-5
    )
