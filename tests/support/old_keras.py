"""Writes the fixtures of an old Keras. Run it with that Keras installed, and the files to write.

The arrays of the norm at position k of `NORMS` are 10 k + 1, 10 k + 2 and so on, in Keras' order.
"""

import sys

import numpy as np

# By their names in a file. Keras 1 has only the first three.
NORMS = {
    "first": {"epsilon": 1e-5, "momentum": 0.9, "axis": 1},
    "inner/deep": {"epsilon": 0.125, "momentum": 0.5, "axis": 2},
    "last": {"epsilon": 0.25, "momentum": 0.75, "axis": 2},
    "inner/shared": {"epsilon": 0.375, "momentum": 0.99, "axis": 2, "scale": False},
    "spread/wrapped": {"epsilon": 0.5, "momentum": 0.99, "axis": 1, "center": False},
}


def values(name):
    """The norm's weight, bias, mean and variance, with None for one that it lacks."""
    has = NORMS[name].get("scale", True), NORMS[name].get("center", True), True, True
    return [10 * [*NORMS].index(name) + i + 1 if own else None for i, own in enumerate(has)]


def _model(keras):
    layers, is_keras_1 = keras.layers, keras.__version__.startswith("1.")
    norms = {
        name: layers.BatchNormalization(name=name.rpartition("/")[2], **NORMS[name])
        for name in [*NORMS][: 3 if is_keras_1 else None]
    }

    class Vectors(layers.Layer):
        def build(self, shape):
            self.own = [self.add_weight(name, (4,), initializer="ones") for name in names]

    names = "scale", "offset", "mean", "variance"
    inputs, inside = layers.Input((4, 4)), layers.Input((4, 4))
    deep = norms["inner/deep"](inside)
    deep = deep if is_keras_1 else norms["inner/shared"](deep)
    x = keras.models.Model(inside, deep, name="inner")(norms["first"](inputs))
    if not is_keras_1:
        spread = layers.TimeDistributed(norms["spread/wrapped"], name="spread")
        x = Vectors(name="bn_like")(spread(norms["inner/shared"](x)))
    model = keras.models.Model(inputs, layers.Activation("sigmoid")(norms["last"](x)))
    if not is_keras_1:
        model.compile("sgd", "mse", metrics=[keras.metrics.AUC()])
        model.evaluate(np.ones((2, 4, 4)), np.ones((2, 4, 4)), verbose=0)
    for name, norm in norms.items():
        norm.set_weights([np.full(4, value) for value in values(name) if value])
    return model


if __name__ == "__main__":
    try:
        import tf_keras as keras
    except ImportError:
        import keras

    model = _model(keras)
    for path in sys.argv[1:]:
        model.save_weights(path) if "weights" in path else model.save(path)
