"""The layer beside Keras' own, over its arguments."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import bnorm
from bnorm.keras import BatchNormalization, convert, passes, report
from support.keras_checks import BACKEND, HAS_RENORM, assert_close, numpy, randomize, train_once

pytestmark = pytest.mark.usefixtures("_quick_xla", "_one_thread")

MASK = np.arange(30).reshape(6, 5) % 3 > 0


def around(norm, shape):
    """The dense layer's gradient shows that by the norm's input."""
    inputs = keras.Input(shape[1:])
    return keras.Model(inputs, norm(layers.Dense(shape[-1], use_bias=False)(inputs)))


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({}, (6, 5, 4)),
        ({"axis": 1, "momentum": 0.5, "epsilon": 0.1}, (6, 5, 3, 4)),
        ({"center": False, "scale": False}, (6, 4)),
        ({"trainable": False}, (6, 4)),
        ({"epsilon": 0}, (6, 4)),
        ({"gamma_regularizer": "l2", "beta_constraint": "non_neg"}, (6, 4)),
        ({"dtype": "mixed_bfloat16"}, (6, 5, 4)),
        ({"dtype": "mixed_float16"}, (6, 5, 4)),
        *[({"renorm": True}, (6, 4))] * HAS_RENORM,
        ({}, (1, 4)),
    ],
    ids=str,
)
@pytest.mark.in_turns(2, turn=BACKEND == "torch")
def test_like_keras(rng, arguments, shape):
    theirs, ours = (
        randomize(around(kind(**arguments), shape), np.random.default_rng(1))
        for kind in (layers.BatchNormalization, BatchNormalization)
    )
    x, tolerance = rng.normal(1, 3, shape).astype("f4"), 0.02 if "dtype" in arguments else 1e-4
    assert [(w.name, w.dtype, w.trainable) for w in ours.weights] == [
        (w.name, w.dtype, w.trainable) for w in theirs.weights
    ]
    assert_close(train_once(ours, x), train_once(theirs, x), tolerance)
    for training in (True, False):
        assert_close(ours(x, training=training), theirs(x, training=training), tolerance)


def test_the_arguments_are_those_of_keras_and_one_more():
    theirs, ours = (
        {name: p.default for name, p in inspect.signature(kind.__init__).parameters.items()}
        for kind in (layers.BatchNormalization, BatchNormalization)
    )
    assert ours == theirs | {"activation": None}
    config = layers.BatchNormalization(name="norm").get_config()
    assert BatchNormalization(name="norm").get_config() == config | {"activation": None}


def test_the_kernels_run_where_there_are_any(rng, monkeypatch):
    plans, original = [], bnorm.core.call.decide
    monkeypatch.setattr(
        bnorm.core.call, "decide", lambda *a, **k: plans.append(a) or original(*a, **k)
    )
    x = rng.normal(size=(2, 1, 2, 1, 2, 1, 13)).astype("f4")
    BatchNormalization(activation="selu")(x, training=True)
    assert bool(plans) == (BACKEND in passes.WITH_KERNELS)


def test_a_mask_that_is_given_or_carried(rng):
    x, residual = rng.normal(size=(2, 6, 5, 4)).astype("f4")
    theirs, ours = layers.BatchNormalization(), BatchNormalization()
    for training in (True, False):
        given = {"training": training, "mask": ops.convert_to_tensor(MASK)}
        assert_close([ours(x, **given), ours.weights], [theirs(x, **given), theirs.weights])
    carrying = layers.Masking()(x * MASK[..., None])
    y = ours(carrying, training=True, residual=residual)
    assert_close(y, theirs(carrying, training=True) + ops.convert_to_tensor(residual))
    np.testing.assert_array_equal(numpy(y._keras_mask), MASK)
    with pytest.raises(ValueError, match="must have one axis less"):
        ours(x, mask=ops.ones(6, "bool"))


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
        "swish",
        "gelu",
        "mish",
        "hard_tanh",
        "hard_swish",
    ],
)
def test_an_activation_means_what_it_does_in_keras(rng, name):
    x, residual = ops.convert_to_tensor(rng.normal(0, 4, (2, 50, 4)).astype("f4"))
    expected = keras.activations.get(name)(layers.BatchNormalization()(x, training=True) + residual)
    for activation in (name, keras.activations.get(name)):
        y = BatchNormalization(activation=activation)(x, training=True, residual=residual)
        assert_close(y, expected)


@pytest.mark.parametrize(
    "activation",
    ["relu", bnorm.activations.leaky_relu(0.3), lambda v: v * bnorm.ops.sigmoid(1.702 * v)],
    ids=["a name", "an object", "a function"],
)
def test_it_is_saved_with_its_activation(rng, tmp_path, activation):
    inputs, x = keras.Input((4,)), rng.normal(size=(6, 4)).astype("f4")
    inner = keras.Sequential([keras.Input((4,)), BatchNormalization(activation=activation)])
    outputs = BatchNormalization(activation=activation)(inner(inputs), residual=inputs)
    model = randomize(keras.Model(inputs, outputs), rng)
    model.save(tmp_path / "ours.keras")
    assert_close(keras.saving.load_model(tmp_path / "ours.keras")(x), model(x))


def test_a_converted_model_that_0_2_0_saved():
    model = keras.saving.load_model(Path(__file__).parents[1] / "fixtures/converted-0.2.0.keras")
    x = np.float32([[1, -2], [3, 5], [-1, 0.5]])
    expected = np.float32([[2.478779, -0.131193], [2.739007, 4.746413], [-0.094842, 0.15323]])
    assert_close(model(x), expected)
    assert_close(convert(model)(x), expected)
    assert "norm + relu" in report(model)


def test_synchronized_on_one_device_changes_nothing(rng):
    x = rng.normal(size=(6, 4)).astype("f4")
    norm = BatchNormalization.from_config(BatchNormalization(synchronized=True).get_config())
    assert norm.synchronized
    assert_close(norm(x, training=True), layers.BatchNormalization()(x, training=True))


def test_bad_input_is_named_and_changes_nothing():
    with pytest.raises(ValueError, match="activation is 'softmax'"):
        BatchNormalization(activation="softmax")
    norm, x = BatchNormalization(), np.ones((6, 4), "f4")
    with pytest.raises(ValueError, match=r"residual has shape \(1, 4\)"):
        norm(x, training=True, residual=x[:1])
    assert not numpy(norm.moving_mean).any()


@pytest.mark.parametrize("mask", [None, MASK], ids=["kernels", "operators"])
def test_a_channel_skips_a_batch_that_is_not_finite(rng, mask):
    norm, x = BatchNormalization(), rng.normal(5, 1, (6, 5, 2)).astype("f4")
    x[0, 1, 0] = np.inf
    y = numpy(norm(x, training=True, mask=mask))
    assert not np.isfinite(y[..., 0]).any()
    assert numpy(norm.moving_mean)[0] == 0 < numpy(norm.moving_mean)[1]
