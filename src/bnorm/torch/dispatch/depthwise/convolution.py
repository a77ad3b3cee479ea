"""A depthwise convolution as a value, and as PyTorch's own operators."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ConvolutionGeometry(NamedTuple):
    """Each has one entry for every axis that is convolved."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """The zeros at its start and at its end."""


class Convolution(NamedTuple):
    kernel: Tensor
    bias: Tensor | None
    geometry: ConvolutionGeometry
    pads_a_copy: bool = False
    """Whether the original code keeps a padded copy for backward, and not its input."""


def as_widths(pairs: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """As `F.pad` takes them, for the last axis first."""
    return tuple(side for pair in reversed([*pairs]) for side in pair)


def convolve(x: Tensor, convolution: Convolution) -> Tensor:
    kernel, bias, (stride, dilation, padding), _ = convolution
    even = [min(pair) for pair in padding]
    rest = as_widths((start - n, end - n) for (start, end), n in zip(padding, even, strict=True))
    x, function = (
        F.pad(x, rest) if any(rest) else x,
        torch.conv1d if len(stride) == 1 else torch.conv2d,
    )
    return function(x, kernel, bias, stride, even, dilation, len(kernel))
