"""The call of a norm, whether that is a converted one of Keras' or bnorm's own layer."""

import threading
from typing import Any

import keras
from keras import ops

from bnorm.activations import Activation
from bnorm.keras import compat, entries, passes

KERAS_NORM = keras.layers.BatchNormalization


class _Fused(threading.local):
    """What the running norm takes over from a graph. Keras refuses arguments that it lacks."""

    residual: Any = None
    activation: Activation | None = None


fused = _Fused()


def why_left(norm: Any) -> str | None:
    """Why the norm runs Keras' code, or None if it runs bnorm's."""
    if getattr(norm, "renorm", False):
        return "it has Keras' own renorm"
    if hasattr(norm, "bnorm_is_own_layer"):
        return None
    if not entries.is_marked(norm):
        return "it has not been converted"
    moments = getattr(type(norm), compat.MOMENTS)
    if compat.MOMENTS in vars(norm) or not entries.is_unpatched(moments):
        return "it finds its statistics in a way of its own"
    return None


def normalize(
    layer: Any, inputs: Any, training: Any, mask: Any, residual: Any, activation: Activation | None
) -> Any:
    if mask is not None and len(mask.shape) != len(inputs.shape) - 1:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must have one axis less than inputs, "
            f"which has shape {tuple(inputs.shape)}"
        )
    training = bool(training and layer.trainable)
    if not keras.backend.is_float_dtype(inputs.dtype):
        inputs = ops.cast(inputs, "float32")
    lined_up = None if mask is None or not training else ops.cast(mask, "bool")[..., None]
    call = passes.LayerCall(layer, inputs, training, lined_up, residual, activation)
    y, running = passes.run(call)
    if training:
        layer.moving_mean.assign(running[0])
        layer.moving_variance.assign(running[1])
    return ops.cast(y, layer.compute_dtype)


def _call(own: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    return normalize(layer, inputs, training, mask, fused.residual, fused.activation)


entries.install(KERAS_NORM, "call", _call, lambda n: entries.is_marked(n) and not why_left(n))
