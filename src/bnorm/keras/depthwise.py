"""Keras' depthwise convolutions on bnorm's kernels, on the JAX back end."""

from typing import Any

import keras
from keras import ops

from bnorm.core.depthwise import MIN_CHANNELS, Window, same_padding
from bnorm.keras import activating


def supports(layer: Any) -> bool:
    """Whether this layer is a depthwise convolution for which `run` does all that Keras would."""
    return bool(
        keras.backend.backend() == "jax"
        and activating.class_name(layer) in ("DepthwiseConv1D", "DepthwiseConv2D")
        and layer.depth_multiplier == 1
        and layer.kernel.shape[-2] >= MIN_CHANNELS
        and layer.activity_regularizer is None
    )


def _window(layer: Any, axis: int, inputs: int) -> Window:
    sizes = layer.kernel_size[axis], layer.strides[axis], layer.dilation_rate[axis]
    return Window(*sizes, *(same_padding(*sizes, inputs) if layer.padding == "same" else ()))


def run(layer: Any, x: Any) -> Any:
    """The layer's output, or None if Keras has to compute it or to raise its own error for x."""
    from bnorm.jax.convolution import ConvolutionOperation

    is_last, channels = layer.data_format == "channels_last", layer.kernel.shape[-2]
    lengths = x.shape[1:-1] if is_last else x.shape[2:]
    if x.shape[-1 if is_last else 1] != channels or not all(type(n) is int for n in lengths):
        return None
    # A sequence is an image of one column.
    column, is_sequence = 2 if is_last else 3, layer.rank == 1
    rows, columns, *_ = *(_window(layer, axis, n) for axis, n in enumerate(lengths)), Window()
    kernel = ops.reshape(layer.kernel, (rows.size, columns.size, channels))
    operands = {"x": ops.expand_dims(x, column) if is_sequence else x}
    operands |= {"kernel": ops.transpose(kernel, (2, 0, 1))}
    operands |= {"kernel_bias": layer.bias} if layer.use_bias else {}
    cast = {name: ops.cast(tensor, layer.compute_dtype) for name, tensor in operands.items()}
    if (y := ConvolutionOperation((rows, columns), is_last).try_to_run(cast)) is None:
        return None
    return layer.activation(ops.squeeze(y, column) if is_sequence else y)
