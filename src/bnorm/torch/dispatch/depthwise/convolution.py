"""The description of a depthwise convolution, and how to run it on PyTorch's own operators."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.torch.dispatch.pad_widths import as_widths


class ConvolutionGeometry(NamedTuple):
    """How a kernel moves over its input. Each field has an entry for every convolved axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """How many zeros are put at the start and at the end of each axis."""


class Convolution(NamedTuple):
    kernel: Tensor
    bias: Tensor | None
    geometry: ConvolutionGeometry
    pads_a_copy: bool = False
    """Whether the original code keeps a padded copy for backward, and not its input."""


def convolve(x: Tensor, convolution: Convolution) -> Tensor:
    kernel, bias, (stride, dilation, padding), _ = convolution
    even = [min(pair) for pair in padding]
    rest = as_widths((start - n, end - n) for (start, end), n in zip(padding, even, strict=True))
    x, function = (
        F.pad(x, rest) if any(rest) else x,
        torch.conv1d if len(stride) == 1 else torch.conv2d,
    )
    return function(x, kernel, bias, stride, even, dilation, len(kernel))
