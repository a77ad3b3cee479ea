"""The steps that wait in a box, as the model's code has asked for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled

from bnorm.torch import context
from bnorm.torch.dispatch import regions
from bnorm.torch.dispatch.regions.steps import ConvolutionStep, Step
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.padding import Widths
from bnorm.torch.options import Act

AS_LINEAR = ConvolutionStep()


class Added(NamedTuple):
    """A residual, and how the model's code has added it."""

    residual: Any
    is_right: bool
    """Whether the residual is the right operand."""
    in_place: bool
    is_kept: bool
    """Whether backward keeps the residual in any case."""
    norm: Any = None
    """The `Normalizing` of a norm that the residual has yet to pass through, if any."""


class Normalizing(NamedTuple):
    """A norm, a factor for each sample, an add and an activation, any of which may be missing."""

    normalizer: Normalizer | None = None
    module: Any = None
    activation: Act | None = None
    added: Added | None = None
    leak: Tensor | None = None
    """The slopes of a PReLU, for which `activation` stands."""
    factor: Tensor | None = None
    activates_first: bool = False
    """Whether the activation comes before the factor and the add."""

    @property
    def is_lone_call(self) -> bool:
        """Whether a norm's own call does all of this. Anything more takes a region."""
        if self.leak is not None or self.factor is not None or self.activates_first:
            return False
        return self.added is None or self.added.norm is None


class Convolving(NamedTuple):
    module: Any
    weight: Tensor
    bias: Tensor | None
    step: ConvolutionStep
    widths: Widths
    """Those of the padding that comes before the module's own."""
    is_depthwise: bool
    is_pooled: bool = False
    """Whether it starts a box from one position of each image, as the layers of a gate do."""


class Gating(NamedTuple):
    """A product with a gate. It can only be the first step."""

    factor: Tensor
    is_right: bool
    module: None = None

    def kept_factor(self, x: Tensor) -> Tensor:
        """The factor for a call that keeps it. PyTorch does so only for a gradient by x."""
        return self.factor if x.requires_grad or not is_grad_enabled() else self.factor.clone()

    def times(self, x: Tensor) -> Tensor:
        return x * self.factor if self.is_right else self.factor * x


def is_gate(factor: Any, x: Any) -> bool:
    """Whether the factor has one value for each sample and channel of x, which has more."""
    if not (type(factor) is type(x) is Tensor and factor.layout == x.layout == torch.strided):
        return False
    if factor.is_nested or x.is_nested or x.dim() < 3 or factor.dtype != x.dtype:
        return False
    return factor.shape == (*x.shape[:2], *[1] * (x.dim() - 2)) != x.shape and factor.is_cpu


Waiting = Normalizing | Convolving | Gating


class Described(NamedTuple):
    """Steps as `regions.forward` takes them."""

    steps: tuple[Step, ...]
    weights: list[Any]
    """The tensors after x and the residual."""
    buffers: list[Any]
    scalars: list[Any]
    norms: list[Any]
    """The module of each norm."""
    afterwards: list[Callable[[], None]]
    """What is left to do once they have run."""
    members: tuple[int, ...]
    """The ids of the steps' modules, as `outcomes.Ran` has them. Compiled code has none."""


def keeps_more(first: Waiting, x: Tensor) -> bool:
    """Whether a region that starts with this step would keep x for backward, where the original
    keeps a copy or nothing. Other code may then still change x."""
    if isinstance(first, Normalizing):
        is_kept = first.normalizer is not None and first.normalizer.original_keeps_input
    elif isinstance(first, Gating):
        is_kept = first.factor.requires_grad
    elif first.step is AS_LINEAR:
        is_kept = first.weight.requires_grad
    else:
        is_kept = not first.step.widths and first.step.padding != "same"
    if is_kept or not is_grad_enabled() or context.is_compiling():
        return False
    own = () if first.module is None else first.module.parameters()
    return x.requires_grad or any(parameter.requires_grad for parameter in own)


def output_shape(steps: Sequence[Waiting], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the steps' result for an input of that shape, or None if they do not fit it."""
    for step in steps:
        if isinstance(step, Convolving):
            outputs, _, *sizes = step.weight.shape
            if len(sizes) != len(shape) - 2 or (windows := step.step.windows(sizes)) is None:
                return None
            shape = (
                shape[0],
                outputs,
                *(w.outputs(n) for w, n in zip(windows, shape[2:], strict=True)),
            )
    return shape


def empty_result(steps: Sequence[Waiting], x: Tensor) -> Tensor | None:
    """A tensor with the rank, dtype and channels of the steps' result, if those are sure."""
    if not isinstance(last := steps[-1], Convolving) or is_autocast_enabled("cpu"):
        return None
    return x.new_empty((0, last.weight.shape[0], *x.shape[2:]))


def output_dtype(steps: Sequence[Waiting], x: Tensor) -> torch.dtype:
    """A convolution or a PReLU takes a tensor to any autocast dtype, unless it is float64."""
    casts = [
        isinstance(step, Convolving) or getattr(step, "leak", None) is not None for step in steps
    ]
    is_cast = any(casts) and x.dtype != torch.float64
    return (regions.autocast_dtype(x) if is_cast else None) or x.dtype
