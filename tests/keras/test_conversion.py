"""`convert`, `revert` and `report`."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.datasets import load_digits

from bnorm.keras import BatchNormalization, convert, report, revert
from support.keras_checks import BACKEND, HAS_RENORM, assert_close, numpy, randomize, train_once

pytestmark = pytest.mark.usefixtures("_quick_xla")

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
        *(f"norm + {a}" for a in ("hardswish", "leaky_relu(0.3)", "elu(0.5)", "gelu_tanh")),
        *("norm + hardtanh(0, 0.5)", "norm + relu", "norm", "norm"),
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


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.__name__)
def test_the_same_model_with_the_same_weights(rng, x, tmp_path, graph):
    original = built(graph, rng)
    before, converted = original.to_json(), convert(original)
    assert original.to_json() == before
    assert lines(converted) == GRAPHS[graph]
    for kind in ("weights", "trainable_weights"):
        assert [*map(id, getattr(converted, kind))] == [*map(id, getattr(original, kind))]
    assert [layer.name for layer in converted.layers] == [layer.name for layer in original.layers]

    converted.save_weights(tmp_path / "converted.weights.h5")
    fresh = built(graph, rng)
    fresh.load_weights(tmp_path / "converted.weights.h5")
    assert_close(fresh.weights, original.weights, 0)
    assert revert(converted).to_json().count("bnorm") == 0

    tolerance = 2e-3 if graph is unlike_neighbours else 1e-4
    assert_close(converted(x), original(x), tolerance)
    assert_close(train_once(converted, x), train_once(original, x), tolerance)


def test_the_fused_nodes_do_not_run(rng, x, monkeypatch):
    converted = convert(built(residual_blocks, rng))
    expected = converted(x)
    for kind in (layers.Add, layers.ReLU):
        monkeypatch.setattr(kind, "call", None)
    assert_close(converted(x), expected, 0)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((9, 8, 24), {"kernel_size": 3, "padding": "same", "use_bias": False}),
        ((9, 8, 11), {"kernel_size": (5, 2), "padding": "same", "strides": 2}),
        ((9, 8, 8), {"kernel_size": 3, "dilation_rate": 2, "activation": "tanh"}),
        ((9, 8, 8), {"kernel_size": 3, "dtype": "mixed_bfloat16"}),
        ((9, 8, 8), {"kernel_size": 3, "trainable": False}),
        ((9, 16), {"kernel_size": 4, "padding": "same"}),
        *[((8, 9, 7), {"kernel_size": 3, "data_format": "channels_first"})] * (BACKEND == "jax"),
    ],
    ids=str,
)
def test_a_depthwise_convolution_before_a_norm(rng, monkeypatch, shape, arguments):
    kind = layers.DepthwiseConv2D if len(shape) == 3 else layers.DepthwiseConv1D
    stack = layers.Dense(shape[-1]), kind(name="b", **arguments), norm("a"), layers.ReLU(6)
    original = randomize(keras.Sequential([keras.Input(shape), *stack]), rng)
    x, converted = rng.normal(size=(3, *shape)).astype("f4"), convert(original)
    expected = original(x), train_once(original, x)
    assert lines(converted) == ["norm + relu6"] + ["depthwise convolution"] * (BACKEND == "jax")
    if BACKEND == "jax":
        monkeypatch.setattr(kind, "call", None)
    found = converted(x), train_once(converted, x)
    assert_close(found, expected, 0.03 if "dtype" in arguments else 1e-4)


def test_inner_outputs_can_still_be_taken(rng, x):
    original = built(residual_blocks, rng)
    taken = [keras.Model(m.input, m.get_layer("c").output) for m in (convert(original), original)]
    assert_close(*(model(x) for model in taken))


def test_a_model_that_is_cut_from_it_is_converted_too(rng, x):
    original = keras.Sequential(
        [keras.Input((5, WIDTH)), norm("a"), layers.ReLU(name="b"), norm("c")]
    )
    converted = convert(randomize(original, rng))
    cut = [
        keras.Model(m.inputs[0], [m.get_layer("b").output, m.outputs[0]])
        for m in (converted, original)
    ]
    assert lines(cut[0]) == ["norm"] * 2
    assert_close(*(model(x) for model in cut))


def test_freezing_either_model_holds_the_statistics(rng, x):
    base = built(residual_blocks, rng)
    converted = convert(keras.Sequential([keras.Input((5, WIDTH)), base]))
    for is_trainable in (False, True):
        base.trainable, before = is_trainable, base.get_layer("a").moving_mean.numpy()
        converted(x, training=True)
        assert np.array_equal(base.get_layer("a").moving_mean.numpy(), before) != is_trainable


def test_what_is_attached_to_a_model_comes_along(rng):
    original = built(frozen, rng)
    original.temperature, original.note = keras.Variable(1.0), "kept"
    original.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    converted = convert(original)
    assert (len(converted.weights), converted.note) == (len(original.weights), "kept")
    assert converted.optimizer is original.optimizer


def test_an_add_that_broadcasts_only_at_run_time(x):
    inputs = [keras.Input((None, WIDTH)) for _ in range(2)]
    original = keras.Model(inputs, ops.relu(norm("a")(inputs[0]) + inputs[1]))
    for pair in ([x, x[:, :1]], [x[:, :1], x]):
        assert_close(convert(original)(pair), original(pair))


def test_a_frozen_model_thaws_and_a_sequential_one_grows(x):
    original = keras.Sequential([keras.Input((5, WIDTH)), norm("a"), layers.ReLU()])
    original.trainable = False
    converted = convert(original)
    assert not converted.trainable
    assert not converted.trainable_weights
    converted.trainable = True
    assert [w.name for w in converted.trainable_weights] == ["gamma", "beta"]
    converted.add(layers.Rescaling(-1))
    assert_close(converted(x), -original(x))


class Block(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


class Special(layers.BatchNormalization):
    pass


class OwnStep(keras.Model):
    def compute_loss(self, *given, **named):
        return 2 * super().compute_loss(*given, **named)


@pytest.mark.skipif(not HAS_RENORM, reason="this Keras has no renorm")
def test_it_says_what_it_left(x):
    inputs, hidden = keras.Input((5, WIDTH)), norm("a")
    y = norm("d")(Special(name="c")(norm("b", renorm=True)(hidden(Block(hidden)(inputs)))))
    original = OwnStep(inputs, y)
    with pytest.warns(UserWarning, match="left these norms") as caught:
        converted = convert(original)
    assert sorted(str(caught.pop(UserWarning).message).splitlines()[1:]) == [
        "  'a': the Python of Block calls it; use bnorm.keras.BatchNormalization there",
        "  'b': it has Keras' own renorm",
        "  'c': it is of the subclass Special",
    ]
    assert type(converted) is OwnStep
    assert [converted.get_layer(n) is original.get_layer(n) for n in "abcd"] == [True] * 3 + [False]
    assert_close(converted(x), original(x))


def test_refusals():
    with pytest.raises(TypeError, match="model is a BatchNormalization"):
        convert(norm("a"))
    with pytest.raises(ValueError, match="'a' has no weights yet"):
        convert(keras.Sequential([norm("a")]))
    with pytest.raises(ValueError, match="the Python of Block calls it"):
        revert(keras.Sequential([keras.Input((3,)), Block(BatchNormalization())]))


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
