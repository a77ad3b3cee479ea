"""A region's steps as plain values, which can key a cache and pass through `torch.compile`.

A step is a convolution, a factor, or a norm with its add and activation. A call's
tensors are x, the residual, and then a weight and a bias for each step. Its buffers are the running
mean, variance and count and the counter of each norm, and its scalars that norm's eps and momentum.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core.convolutions import Window, same_padding
from bnorm.core.options import Options
from bnorm.torch.dispatch import pad_widths
from bnorm.torch.options import Act, Settings

# The position of the first step's weight among a call's tensors.
WEIGHTS = 2
BUFFERS = ("mean", "var", "count", "counter")


class NormStep(NamedTuple):
    settings: Any
    """The norm's `Settings`, or a plain tuple of them. It is None if the step has no norm."""
    has_residual: bool
    activation: Act | None

    @property
    def norm(self) -> Settings | None:
        if self.settings is None:
            return None
        *own, chosen = self.settings
        return Settings._make((*own, Options._make(chosen)))


def _per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A setting with one integer for each axis. It raises `TypeError` if it is anything else."""
    values = tuple(map(operator.index, value if type(value) is tuple else (value,)))
    values *= axes if len(values) == 1 else 1
    if len(values) != axes:
        raise TypeError
    return values


class ConvolutionStep(NamedTuple):
    """The arguments of `F.conv2d` as the layer has them. The defaults are a linear layer's."""

    stride: Any = ()
    padding: Any = ()
    dilation: Any = ()
    groups: Any = 1
    widths: tuple[int, ...] = ()
    """Those of an `F.pad` before it."""

    def windows(self, sizes: Sequence[int]) -> list[Window] | None:
        """How a kernel of those sizes moves, or None if PyTorch has to name a fault."""
        try:
            stride, dilation = (_per_axis(v, len(sizes)) for v in (self.stride, self.dilation))
            if self.padding == "same" and set(stride) == {1}:
                pairs = [same_padding(k, 1, d, 1) for k, d in zip(sizes, dilation, strict=True)]
            else:
                zeros = _per_axis(0 if self.padding == "valid" else self.padding, len(sizes))
                pairs = [(n, n) for n in zeros]
        except TypeError:
            return None
        if any(n < 1 for n in (*stride, *dilation)) or any(n < 0 for n, _ in pairs):
            return None
        widths = pad_widths.added(pad_widths.as_widths(pairs), self.widths)
        along = zip(sizes, stride, dilation, pad_widths.as_pairs(widths), strict=False)
        return (
            [Window._make((*moves, *pair)) for *moves, pair in along]
            if len(widths) == 2 * len(sizes)
            else None
        )

    def skipping(self, x: Tensor) -> tuple[int, ...] | None:
        """The stride of a pointwise convolution that reads only some positions of x, or None."""
        stride = self.stride
        if self.groups != 1 or type(stride) is not tuple or max(stride, default=1) == 1:
            return None
        is_unpadded = self.padding in ((0,) * len(stride), "valid") and not self.widths
        return stride if is_unpadded and min(stride) > 0 and x.dim() == len(stride) + 2 else None

    def on_standard_operators(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        if kernel.dim() == 2:
            return F.linear(x, kernel, bias)
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[kernel.dim() - 3]
        x = F.pad(x, self.widths) if self.widths else x
        return convolve(x, kernel, bias, self.stride, self.padding, self.dilation, self.groups)


class FactorStep(NamedTuple):
    """A product with a value for each sample and channel, which counts as the step's weight."""


Step = NormStep | ConvolutionStep | FactorStep


class RegionSettings(NamedTuple):
    """All that a call depends on, but for its tensors and scalars."""

    steps: tuple[Step, ...]
    has_gradients: bool
    autocast: torch.dtype | None
    layouts: tuple[bool, bool] | None = None
    """Whether x and y have their channels last. It is set once the region is known to run."""

    @property
    def reads_y(self) -> bool:
        """As `Region.reads_y`."""
        last = self.steps[-1]
        return isinstance(last, NormStep) and last.has_residual and last.activation is not None


class Cut(NamedTuple):
    """The steps from `start` to `stop` run apart from those around them. There may be none."""

    start: int
    stop: int
    reason: str


def link_numbers(steps: tuple[Step, ...]) -> list[int]:
    """The number of the link that each step belongs to."""
    return [sum(type(s) is ConvolutionStep for s in steps[:i]) for i in range(len(steps))]


def operand_names(steps: tuple[Step, ...]) -> tuple[list[str], list[str], list[str]]:
    """What `bnorm.core.region` calls the tensors, the buffers and the scalars of a call."""
    tensors, buffers, scalars = ["x", "residual"], list[str](), list[str]()
    for step, link in zip(steps, link_numbers(steps), strict=True):
        if isinstance(step, ConvolutionStep):
            tensors += f"kernel{link}", f"kernel_bias{link}"
            continue
        tensors += f"{'factor' if isinstance(step, FactorStep) else 'weight'}{link}", f"bias{link}"
        if isinstance(step, NormStep) and step.settings is not None:
            buffers += (f"{name}{link}" for name in BUFFERS)
            scalars += f"eps{link}", f"momentum{link}"
    return tensors, buffers, scalars
