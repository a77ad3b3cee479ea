"""`convert` and `revert`, which mark and unmark a model's layers in place."""

import warnings
from typing import Any

import keras

from bnorm.keras import compat, depthwise, entries, norms
from bnorm.keras.layer import BatchNormalization


def _layers_of(model: Any) -> list[Any]:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is a {type(model).__name__}, but must be a keras.Model")
    return compat.layers_within(model)


def _forget_traces(layers: list[Any]) -> None:
    """Keras keeps the functions that it has traced for `fit`, `evaluate` and `predict`."""
    for layer in layers:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def convert(model: Any) -> Any:
    """Makes the model's norms run bnorm's code, in place, and returns the model.

    Where a graph allows, a norm runs together with the add and the activation after it. On JAX,
    depthwise convolutions run on bnorm's kernels too. A warning names the norms that are left to
    Keras, and `report` says what became of each layer.
    """
    layers = _layers_of(model)
    found = [layer for layer in layers if isinstance(layer, norms.KERAS_NORM)]
    if not (found or model.built):
        raise ValueError(
            f"the model {model.name!r} has no norm yet; give it a keras.Input, or call it once"
        )
    for layer in (*found, *filter(depthwise.is_candidate, layers)):
        setattr(layer, entries.MARK, True)
    _forget_traces(layers)
    if left := [f"\n  {norm.name!r}: {why}" for norm in found if (why := norms.why_left(norm))]:
        warnings.warn(f"convert has left these norms to Keras:{''.join(left)}", stacklevel=2)
    return model


def revert(model: Any) -> Any:
    """Undoes `convert`, in place, and returns the model.

    Layers that were built from bnorm's own class stay, and a warning names them.
    """
    layers = _layers_of(model)
    for layer in filter(entries.is_marked, layers):
        delattr(layer, entries.MARK)
    _forget_traces(layers)
    if own := [repr(layer.name) for layer in layers if isinstance(layer, BatchNormalization)]:
        warnings.warn(
            f"revert has left these layers, which are of bnorm's class: {', '.join(own)}",
            stacklevel=2,
        )
    return model
