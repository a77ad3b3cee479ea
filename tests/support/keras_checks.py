"""What the tests of Keras share, on whichever back end `KERAS_BACKEND` names."""

import inspect

import keras
import numpy as np
from keras import ops

BACKEND = keras.backend.backend()

# Keras 3.12 has no renorm.
HAS_RENORM = "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters


def numpy(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def assert_close(actual, expected, tolerance=3e-5):
    """Of two structures, relative to the largest value in each tensor."""
    pairs = [*zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)]
    assert pairs
    for got, wanted in pairs:
        assert ops.dtype(got) == ops.dtype(wanted)
        got, wanted = numpy(got), numpy(wanted)
        assert got.shape == wanted.shape
        assert np.abs(got - wanted).max() <= tolerance * (1 + np.abs(wanted).max())


def randomize(model, rng):
    for weight in model.weights:
        low = 0.5 if weight.name in ("moving_variance", "moving_stddev", "renorm_stddev") else -0.5
        weight.assign(rng.uniform(low, low + 1, weight.shape).astype(np.float32))
    return model


def train_once(model, x):
    """The weights after one step of plain descent. The model then gets its own back."""
    before = model.get_weights()

    def loss(target, y):
        return ops.mean(ops.sin(ops.cast(y, "float32") + target))

    targets = keras.tree.map_structure(
        lambda y: np.cos(np.arange(np.prod(y.shape), dtype=np.float32)).reshape(y.shape), model(x)
    )
    model.compile(keras.optimizers.SGD(1.0), loss, auto_scale_loss=False)
    model.train_on_batch(x, targets)
    after = model.get_weights()
    model.set_weights(before)
    return after
