"""A region's steps as plain values, which can key a cache and pass through `torch.compile`.

A step is a convolution, a gate, or a norm with what follows it on single elements. A call's tensors
are x, the residual, and then each step's own. Its buffers are the running mean, variance and count
and the counter of each norm, and its scalars that norm's eps and momentum.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core.convolutions import Window, same_padding
from bnorm.core.options import Options
from bnorm.torch.dispatch import pad_widths, terms
from bnorm.torch.options import Act, Settings
from bnorm.utilities.cache import REMEMBERED

# The position of the first step's tensors among a call's tensors.
WEIGHTS = 2
BUFFERS = ("mean", "var", "count", "counter")


def _as_settings(plain: Any) -> Settings | None:
    if plain is None:
        return None
    *own, chosen = plain
    return Settings._make((*own, Options._make(chosen)))


class NormStep(NamedTuple):
    """A norm and what follows it, as in `bnorm.core.region`. Any of these may be missing."""

    settings: Any
    """The norm's `Settings`, or a plain tuple of them."""
    activation: Act | None
    has_residual: bool = False
    has_leak: bool = False
    has_factor: bool = False
    activates_first: bool = False
    residual_settings: Any = None
    """Those of the residual's own norm."""

    @property
    def norm(self) -> Settings | None:
        return _as_settings(self.settings)

    @property
    def residual_norm(self) -> Settings | None:
        return _as_settings(self.residual_settings)

    @property
    def activates_the_sum(self) -> bool:
        return self.has_residual and self.activation is not None and not self.activates_first


def activate(z: Tensor, activation: Act | None, leak: Tensor | None) -> Tensor:
    return terms.activate(z, activation) if leak is None else F.prelu(z, leak)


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


class GateStep(NamedTuple):
    """A product with a value for each sample and channel."""


Step = NormStep | ConvolutionStep | GateStep


class RegionSettings(NamedTuple):
    """All that a call depends on, but for its tensors and scalars."""

    steps: tuple[Step, ...]
    has_gradients: bool
    autocast: torch.dtype | None
    layouts: tuple[bool, bool] | None = None
    """Whether x and y have their channels last. It is set once the region is known to run."""
    adds_x: bool = False
    """Whether the residual is x itself."""

    @property
    def reads_y(self) -> bool:
        """As `Region.reads_y`. Backward can take the slope from y only if PyTorch keeps y too."""
        last = self.steps[-1]
        if not (isinstance(last, NormStep) and last.activates_the_sum and last.activation):
            return False
        act = last.activation
        return act.keeps_output and act.of_output().name == act.name

    @property
    def reads_residual(self) -> bool:
        """Whether backward needs the residual."""
        if not isinstance(last := self.steps[-1], NormStep):
            return False
        return last.residual_settings is not None or (last.activates_the_sum and not self.reads_y)

    @property
    def norms(self) -> list[Settings]:
        """The settings of all norms, in the order of their buffers."""
        steps = [step for step in self.steps if isinstance(step, NormStep)]
        return [own for step in steps for own in (step.norm, step.residual_norm) if own is not None]


class Cut(NamedTuple):
    """The steps from `start` to `stop` run apart from those around them. There may be none."""

    start: int
    stop: int
    reason: str


def link_numbers(steps: tuple[Step, ...]) -> list[int]:
    """The number of the link that each step belongs to."""
    return [sum(type(s) is ConvolutionStep for s in steps[:i]) for i in range(len(steps))]


class Names(NamedTuple):
    """What `bnorm.core.region` calls the operands of a call."""

    tensors: list[str]
    buffers: list[str]
    scalars: list[str]
    steps: dict[str, int]
    """The step that each tensor and buffer belongs to."""


@functools.lru_cache(REMEMBERED)
def operand_names(steps: tuple[Step, ...]) -> Names:
    names = Names(["x", "residual"], [], [], {"x": 0, "residual": len(steps) - 1})
    for i, (step, link) in enumerate(zip(steps, link_numbers(steps), strict=True)):
        if isinstance(step, NormStep):
            own = [f"leak{link}"] * step.has_leak + [f"factor{link}"] * step.has_factor
            for n, norm in enumerate((step.settings, step.residual_settings), link):
                if norm is not None:
                    own += f"weight{n}", f"bias{n}"
                    names.buffers.extend(f"{name}{n}" for name in BUFFERS)
                    names.scalars.extend((f"eps{n}", f"momentum{n}"))
        elif isinstance(step, GateStep):
            own = [f"factor{link}"]
        else:
            own = [f"kernel{link}", f"kernel_bias{link}"]
        names.tensors.extend(own)
        names.steps.update({n: i for n in (*own, *names.buffers) if n not in names.steps})
    return names
