"""The public convolutions between two norms, `depthwise` and `pointwise`, and their gradients."""

from typing import Any

from bnorm.arrays import regions
from bnorm.arrays.layer import BatchNorm
from bnorm.arrays.regions import ConvolutionGradients, ConvolutionSaved, Steps
from bnorm.arrays.windows import windows_of
from bnorm.core.convolutions import Depthwise, Pointwise
from bnorm.core.dtypes import Array, Shape


class DepthwiseSaved(ConvolutionSaved):
    """Returned by `depthwise`. `x` and `residual` must stay unchanged until backward."""


class DepthwiseGradients(ConvolutionGradients):
    """The gradients by the call's arrays, and in `before` and `after` by the layers'
    parameters. Each has its input's shape, or is None if that was absent."""


class PointwiseSaved(ConvolutionSaved):
    """Returned by `pointwise`. `x` and `residual` must stay unchanged until backward."""


class PointwiseGradients(ConvolutionGradients):
    """The gradients by the call's arrays, and in `before` and `after` by the layers'
    parameters. Each has its input's shape, or is None if that was absent."""


def depthwise(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    stride: int | tuple[int, ...] = 1,
    padding: Any = 0,
    dilation: int | tuple[int, ...] = 1,
    before: BatchNorm | None = None,
    after: BatchNorm | None = None,
    before_slopes: Any = None,
    after_slopes: Any = None,
    factor: Any = None,
    residual: Any = None,
    activate_first: bool = False,
    axis: int = 1,
    for_backward: bool = True,
    backend: str | None = None,
) -> tuple[Array, DepthwiseSaved | None]:
    """`after(convolve(before(x)))`, where each channel is convolved with a filter of its own.

    What `before` and its activation compute is never stored. Each layer runs in the mode that it
    is in, and in training updates its running statistics.

    Args:
        x: Samples, channels and one or two more axes.
        kernel: `(channels, length)` or `(channels, rows, columns)`, or PyTorch's shape with a 1
            after the channels. As in the frameworks, it is not flipped.
        bias: One value for each channel.
        stride, dilation: One number, or one for each axis that is convolved.
        padding: The zeros around the output of `before`: one number, one for each axis, a pair
            `(before, after)` for each axis, `"valid"` for none, or `"same"` for an output at
            every `stride` positions.
        before, after: Layers with their activations, or None.
        before_slopes, after_slopes: One slope for each channel of that layer, which make its
            `"leaky_relu"` a PReLU.
        factor: One value for each sample, as of drop path, by which the norm of `after` is
            multiplied. It is rounded to x's dtype, and has no gradient.
        residual: An array of the output's shape, which is added next, in x's dtype.
        activate_first: Whether the activation of `after` comes before those two, and not last.
        axis: The axis of the channels, in x and in the layers.
        for_backward: With False nothing is saved, and an `after` in eval mode takes no pass of
            its own.
        backend: `"auto"`, the default, which is `"cpu"`; or `"reference"`.

    Returns:
        The output, with x's dtype and its channels where x has them in memory; and what
        `depthwise_backward` needs, or None.
    """

    def describe(shape: Shape, of_kernel: Shape) -> Depthwise:
        if len(shape) not in (3, 4):
            raise ValueError(f"x has {len(shape)} axes, but must have 3 or 4")
        return Depthwise(windows_of(shape, of_kernel, stride, padding, dilation))

    steps = Steps(before, after, before_slopes, after_slopes, factor, residual, activate_first)
    return regions.forward(
        x, kernel, bias, describe, steps, axis, for_backward, backend, DepthwiseSaved
    )


def depthwise_backward(dy: Any, saved: DepthwiseSaved) -> DepthwiseGradients:
    """The gradients of a `depthwise` call, from the gradient `dy` by its output."""
    return regions.backward(dy, saved, "depthwise", DepthwiseSaved, DepthwiseGradients)


def _pointwise(shape: Shape, of_kernel: Shape) -> Pointwise:
    ones = (1,) * (len(shape) - 2)
    if of_kernel[1:] not in (shape[1:2], (shape[1], *ones)) or 0 in of_kernel:
        raise ValueError(
            f"kernel has shape {of_kernel}, but x needs one of shape (outputs, {shape[1]})"
        )
    return Pointwise(of_kernel[0])


def pointwise(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    gate: Any = None,
    before: BatchNorm | None = None,
    after: BatchNorm | None = None,
    before_slopes: Any = None,
    after_slopes: Any = None,
    factor: Any = None,
    residual: Any = None,
    activate_first: bool = False,
    axis: int = 1,
    for_backward: bool = True,
    backend: str | None = None,
) -> tuple[Array, PointwiseSaved | None]:
    """`after(kernel @ before(x) + bias)` at each position: a 1x1 convolution or a linear layer.

    The other arguments and the results are those of `depthwise`.

    Args:
        x: Samples, channels and any more axes.
        kernel: `(outputs, inputs)`, or PyTorch's shape with a 1 for each further axis of x.
        bias: One value for each output.
        gate: `(samples, inputs)`, by which x is multiplied, in the place of `before`. It is
            rounded to x's dtype.
    """
    steps = Steps(
        before, after, before_slopes, after_slopes, factor, residual, activate_first, gate
    )
    return regions.forward(
        x, kernel, bias, _pointwise, steps, axis, for_backward, backend, PointwiseSaved
    )


def pointwise_backward(dy: Any, saved: PointwiseSaved) -> PointwiseGradients:
    """The gradients of a `pointwise` call, from the gradient `dy` by its output."""
    return regions.backward(dy, saved, "pointwise", PointwiseSaved, PointwiseGradients)
