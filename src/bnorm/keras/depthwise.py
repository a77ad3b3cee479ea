"""Keras' depthwise and separable convolutions on bnorm's kernels, on the JAX back end.

This serves the calls that `bnorm.keras.tracing` does not see, such as eager ones.
"""

import math
from typing import Any

import keras
from keras import layers, ops

from bnorm.core.convolutions import MIN_DEPTHWISE_CHANNELS, Depthwise, Window, same_padding
from bnorm.keras import entries, tracing

_SEPARABLE = layers.SeparableConv1D, layers.SeparableConv2D
_GROUPED = layers.Conv1D, layers.Conv2D
_KINDS = layers.DepthwiseConv1D, layers.DepthwiseConv2D, *_SEPARABLE, *_GROUPED


def is_candidate(layer: Any) -> bool:
    """Whether the layer may convolve each channel alone, as one with groups can too."""
    return layer.groups > 1 if isinstance(layer, _GROUPED) else isinstance(layer, _KINDS)


def _kernel_of(layer: Any) -> Any:
    return layer.depthwise_kernel if isinstance(layer, _SEPARABLE) else layer.kernel


def _channels(layer: Any) -> int:
    return int(layer.groups if isinstance(layer, _GROUPED) else _kernel_of(layer).shape[-2])


def why_left(layer: Any) -> str | None:
    """Why the layer's depthwise convolution is Keras', or None if it is bnorm's."""
    if not entries.is_marked(layer):
        return "it has not been converted"
    if keras.backend.backend() != "jax":
        return "bnorm takes convolutions only on the JAX back end"
    if not layer.built:
        return "it has not been built"
    if math.prod(_kernel_of(layer).shape[-2:]) != _channels(layer):
        return "it has other than one filter for each channel"
    if isinstance(layer, _GROUPED):
        is_usual = entries.is_unpatched(getattr(layer.convolution_op, "__func__", None))
        if layer.padding == "causal" or not is_usual:
            return "it is causal, or convolves in a way of its own"
    if _channels(layer) < MIN_DEPTHWISE_CHANNELS:
        return f"it has fewer than {MIN_DEPTHWISE_CHANNELS} channels"
    return None


def _window(layer: Any, axis: int, inputs: int) -> Window:
    sizes = layer.kernel_size[axis], layer.strides[axis], layer.dilation_rate[axis]
    return Window(*sizes, *(same_padding(*sizes, inputs) if layer.padding == "same" else ()))


def _convolve(layer: Any, x: Any, bias: Any) -> Any:
    """The depthwise part, or None if Keras has to compute it or to raise its own error for x."""
    from bnorm.jax.region import JaxLink, RegionOperation

    is_last, channels = layer.data_format == "channels_last", _channels(layer)
    lengths = x.shape[1:-1] if is_last else x.shape[2:]
    if x.shape[-1 if is_last else 1] != channels or not all(type(n) is int for n in lengths):
        return None
    # A sequence is an image of one column.
    column, is_sequence = 2 if is_last else 3, layer.rank == 1
    rows, columns, *_ = *(_window(layer, axis, n) for axis, n in enumerate(lengths)), Window()
    kernel = ops.reshape(_kernel_of(layer), (rows.size, columns.size, channels))
    operands = {"x": ops.expand_dims(x, column) if is_sequence else x}
    operands |= {"kernel0": ops.transpose(kernel, (2, 0, 1))}
    operands |= {} if bias is None else {"kernel_bias0": bias}
    cast = {name: ops.cast(tensor, layer.compute_dtype) for name, tensor in operands.items()}
    link = JaxLink(None, Depthwise((rows, columns)))
    results = RegionOperation((link,), is_last).try_to_run(cast)
    return results and (ops.squeeze(results["y"], column) if is_sequence else results["y"])


def _call(own: Any, layer: Any, inputs: Any) -> Any:
    bias, is_separable = layer.bias if layer.use_bias else None, isinstance(layer, _SEPARABLE)
    is_left = tracing.state.is_fusing or why_left(layer)
    y = None if is_left else _convolve(layer, inputs, None if is_separable else bias)
    if y is None:
        return own(layer, inputs)
    if is_separable:
        y = ops.conv(y, layer.pointwise_kernel, data_format=layer.data_format)
        trailing = (1,) * layer.rank * (layer.data_format == "channels_first")
        y = y if bias is None else y + ops.reshape(bias, (-1, *trailing))
    return y if layer.activation is None else layer.activation(y)


for _kind in _KINDS:
    entries.install(_kind, "call", _call)
