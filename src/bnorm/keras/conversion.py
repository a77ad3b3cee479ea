"""`convert` and `revert`, which exchange a model's norms between Keras' and bnorm's. They leave the
copying of the graph to `rebuilding`, and the fusing to `fusion`."""

import warnings
from typing import Any

import keras

from bnorm.activations import Activation
from bnorm.keras import activating, fusion, rebuilding, reporting
from bnorm.keras.layer import BatchNormalization

_KERAS_NORM = keras.layers.BatchNormalization


class _Converting(rebuilding.Rebuilding):
    def new_norm(self, old: Any) -> Any:
        if type(old) is not _KERAS_NORM or getattr(old, "renorm", False):
            return old
        new = rebuilding.sharing_weights(old, BatchNormalization, old.get_config())
        new.take_the_place_of(old)
        return new

    def finish(self, model: Any) -> None:
        fusion.fuse(model)


def convert(model: Any) -> Any:
    """A model with bnorm's norms that shares all weights with this one, which stays as it is.

    Where the graph allows, a norm runs together with the add and the activation after it. A warning
    names the norms that are left to Keras, and `report` says what became of each. A compiled model
    gives a compiled one, with the same optimizer.
    """
    converted = _Converting(model)(model)
    if left := reporting.left_to_keras(converted):
        listed = "".join(f"\n  {norm.name!r}: {reason}" for norm, reason in left)
        warnings.warn(f"convert has left these norms to Keras:{listed}", stacklevel=2)
    return converted


def _as_layer(activation: Activation, like: Any, shape: Any) -> Any:
    """The activation as a layer that Keras can save without bnorm, in the dtype of the layer
    `like`."""
    if name := activating.keras_name(activation):
        return keras.layers.Activation(name, dtype=like.dtype_policy)
    z = keras.Input(batch_shape=shape, dtype=like.compute_dtype)
    return keras.Model(z, activating.apply(z, activation))


class _Reverting(rebuilding.Rebuilding):
    def new_norm(self, old: Any) -> Any:
        if not isinstance(old, BatchNormalization):
            return old
        if type(old) is not BatchNormalization:
            raise TypeError(f"the norm {old.name!r} is a {type(old).__name__}, which needs bnorm")
        config = old.get_config()
        del config["activation"]
        # Under JAX, `synchronized` changes nothing.
        config["synchronized"] &= keras.backend.backend() != "jax"
        return rebuilding.sharing_weights(old, _KERAS_NORM, config)

    def in_a_sequence(self, old: Any) -> list[Any]:
        if not isinstance(old, BatchNormalization) or old.activation is None:
            return [self(old)]
        shape = [None] * old.input_spec.ndim
        shape[old.axis] = old.moving_mean.shape[0]
        return [self(old), _as_layer(old.activation, old, shape)]

    def call_in_a_graph(self, old: Any, *given: Any, **keywords: Any) -> Any:
        if not isinstance(old, BatchNormalization):
            return self(old)(*given, **keywords)
        named = (
            dict(zip(("inputs", "training", "mask", "residual"), given, strict=False)) | keywords
        )
        mask = named.get("inputs_mask") if named.get("mask") is None else named["mask"]
        z = self(old)(named["inputs"], training=named.get("training"), mask=mask)
        if named.get("residual") is not None:
            z = keras.layers.Add(dtype=old.dtype_policy)([z, named["residual"]])
        return z if old.activation is None else _as_layer(old.activation, old, z.shape)(z)


def revert(model: Any) -> Any:
    """A model of Keras' own layers that shares all weights with this one. It saves without bnorm.

    A norm's `activation` and `residual` become layers of their own.
    """
    reverting = _Reverting(model)
    for norm, holder in rebuilding.hidden_norms(model):
        if isinstance(norm, BatchNormalization):
            raise ValueError(
                f"the norm {norm.name!r} cannot be replaced, since the Python of "
                f"{type(holder).__name__} calls it; load the weights into a model with Keras' norms"
            )
    return reverting(model)
