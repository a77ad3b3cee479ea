"""The steps that wait in a box, and how they run: as one region if they can, or else apart."""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn

from bnorm.torch import compat, context, patches, tables
from bnorm.torch.dispatch import regions
from bnorm.torch.dispatch.regions.steps import ConvolutionStep, Cut, FactorStep, NormStep
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.padding import Widths
from bnorm.torch.options import Act
from bnorm.torch.tensors import PLAIN_TYPES

CONVOLUTION_FORWARDS = patches.stock_forwards(nn.Conv1d, nn.Conv2d, nn.Conv3d)
LINEAR_FORWARDS = patches.stock_forwards(nn.Linear)
_LINEAR = ConvolutionStep()
_settings_of = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")
_ONES = ((1, 1), (1,), (1, 1, 1))
# `report` reads why these norms and convolutions were left out of a region in their latest call.
RAN_APART: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class Added(NamedTuple):
    """A residual, and how the model's code has added it."""

    residual: Any
    is_right: bool
    """Whether the residual is the right operand."""
    in_place: bool
    is_kept: bool
    """Whether backward keeps the residual in any case."""


class Normalizing(NamedTuple):
    """A norm, an add and an activation, any of which may be missing."""

    normalizer: Normalizer | None
    module: Any
    added: Added | None
    activation: Act | None


class Convolving(NamedTuple):
    module: Any
    weight: Tensor
    bias: Tensor | None
    step: ConvolutionStep
    widths: Widths
    """Those of the padding that comes before the module's own."""
    is_depthwise: bool


class Scaling(NamedTuple):
    """A product with a gate. It can only start a region, and a pointwise convolution follows it."""

    factor: Tensor
    is_right: bool
    module: None = None

    def times(self, x: Tensor) -> Tensor:
        return x * self.factor if self.is_right else self.factor * x


def is_gate(factor: Any, x: Any) -> bool:
    """Whether the factor has one value for each sample and channel of x, which has more."""
    if not (type(factor) is type(x) is Tensor and factor.layout == x.layout == torch.strided):
        return False
    if factor.is_nested or x.is_nested or x.dim() < 3 or factor.dtype != x.dtype:
        return False
    return factor.shape == (*x.shape[:2], *[1] * (x.dim() - 2)) != x.shape and factor.is_cpu


Waiting = Normalizing | Convolving | Scaling
# All but the first are pointwise.
Kind = Literal["depthwise", "pointwise", "widening", "strided"]
DEPTHWISE: Kind = "depthwise"
POINTWISE: Kind = "pointwise"
WIDENING: Kind = "widening"
STRIDED: Kind = "strided"


@compat.constant_under_compile
def note_apart(module: Any, why: str | None) -> bool:
    """Note why the module has run apart, or with None that it has not. The compiler runs this while
    it traces."""
    if why is None:
        RAN_APART.pop(module, None)
    else:
        RAN_APART[module] = why
    return True


def is_depthwise(module: Any) -> bool:
    """Whether the module is a 1-D or 2-D convolution with one filter for each of its channels."""
    return isinstance(module, nn.Conv1d | nn.Conv2d) and (
        1 < module.groups == module.in_channels == module.out_channels
    )


def kind_of(layer: Any) -> Kind | None:
    """What a convolution or linear layer would be in a region, if anything."""
    if isinstance(layer, nn.Linear):
        return WIDENING if layer.out_features > layer.in_features else POINTWISE
    if layer.transposed:
        return None
    if layer.groups != 1:
        return DEPTHWISE if is_depthwise(layer) else None
    if layer.kernel_size not in _ONES:
        return None
    if layer.stride not in _ONES:
        return STRIDED
    return WIDENING if layer.out_channels > layer.in_channels else POINTWISE


def keeps_more(first: Waiting, x: Tensor) -> bool:
    """Whether a region that starts with this step would keep x for backward, where the original
    keeps a copy or nothing. Other code may then still change x."""
    if isinstance(first, Normalizing):
        is_kept = first.normalizer is not None and first.normalizer.original_keeps_input
    elif isinstance(first, Scaling):
        is_kept = first.factor.requires_grad
    elif first.step is _LINEAR:
        is_kept = first.weight.requires_grad
    else:
        is_kept = not first.step.widths and first.step.padding != "same"
    if is_kept or not is_grad_enabled() or context.is_compiling():
        return False
    own = () if first.module is None else first.module.parameters()
    return x.requires_grad or any(parameter.requires_grad for parameter in own)


def convolving(
    layer: Any, function: Any, widths: Widths, shape: tuple[int, ...] | None = None
) -> Convolving | str:
    """The step for a call of a convolution or linear layer, or why no region can take that.

    `function` is the layer's `forward`. A subclass's own is tried on an input of that `shape`.
    """
    weight, bias = tables.tensors_of_layer(layer)
    if type(weight) not in PLAIN_TYPES:
        return "its weight is computed, or is no plain tensor"
    if function in LINEAR_FORWARDS:
        is_usual = not widths and not patches.LINEAR.are_patched()
        return (
            Convolving(layer, weight, bias, _LINEAR, (), False)
            if is_usual
            else "F.linear is patched"
        )
    if function in CONVOLUTION_FORWARDS:
        own = layer.stride, layer.padding, layer.dilation, layer.groups
        if not compat.convolves_as_usual(layer) or patches.CONVOLUTION.are_patched():
            return "a function that it calls is overridden or patched"
        if layer.padding_mode != "zeros":
            return "it pads with other values than zeros"
        step = ConvolutionStep._make((*own, widths))
    else:
        traced = None if shape is None else padding.trace(layer, shape, widths, (), {})
        if traced is None or traced.convolution is None or traced.convolution[0] is not weight:
            return "its class does more than pad and convolve"
        _, bias, *rest = traced.convolution
        step = ConvolutionStep._make((*rest, traced.widths))
    if list in (type(step.stride), type(step.padding), type(step.dilation)):
        step = ConvolutionStep._make([tuple(v) if type(v) is list else v for v in step])
    return Convolving(layer, weight, bias, step, widths, step.groups != 1)


def is_usual(layer: Any) -> bool:
    """Whether `usual_convolving` may serve layers of this class, once `convolving` has taken one.

    The answer holds until other code runs.
    """
    return tables.leaves_to_tables(type(layer), tables.OF_LAYERS)


def usual_convolving(layer: Any, widths: Widths) -> Convolving | None:
    """Does `convolving` in a fraction of the time, or else returns None."""
    if (tensors := tables.tensors_in_tables(layer)) is None or type(tensors[0]) is not nn.Parameter:
        return None
    if type(layer) is nn.Linear:
        return None if widths else Convolving(layer, *tensors, _LINEAR, (), False)
    stride, zeros, dilation, groups, mode = _settings_of(layer)
    if mode != "zeros" or not (type(stride) is type(zeros) is type(dilation) is tuple):
        return None
    step = ConvolutionStep(stride, zeros, dilation, groups, widths)
    return Convolving(layer, *tensors, step, widths, groups != 1)


def fits(step: Convolving, x: Tensor, earlier: Sequence[Any]) -> bool:
    """Whether the step's weight suits what the earlier steps make of x. If it does not, PyTorch
    gets the call at once, so that its error points at the model's own line."""
    shape, channels = step.weight.shape, None
    if earlier and type(earlier[-1]) is Convolving:
        channels = earlier[-1].weight.shape[0]
    if len(shape) != x.dim() or not (step.weight.dtype == x.dtype or is_autocast_enabled("cpu")):
        return False
    return bool(shape[1] * step.step.groups == (x.shape[1] if channels is None else channels))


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


class Apart(Protocol):
    """Runs a norm's step by itself. `is_ours` says that nobody else can reach x."""

    def __call__(self, step: Normalizing, x: Tensor, is_ours: bool) -> Tensor: ...


def _at_once(steps: Sequence[Waiting], x: Tensor, is_ordinary: bool) -> Tensor | Cut:
    described: list[Any] = []
    tensors: list[Any] = [x, None]
    buffers: list[Any] = []
    scalars: list[Any] = []
    afterwards: tuple[Any, ...] = ()
    repeating = None
    for step in steps:
        if isinstance(step, Convolving):
            described.append(step.step)
            tensors += step.weight, step.bias
            continue
        if isinstance(step, Scaling):
            described.append(FactorStep())
            tensors += step.factor, None
            continue
        normalizer, module, added, activation = step
        settings = weight = bias = None
        if normalizer is not None:
            if (
                is_ordinary
                and type(module) is not repeating
                and normalizer.may_repeat(type(module))
            ):
                repeating = type(module)
            if (call := normalizer.in_region(module, x, type(module) is repeating)) is None:
                return Cut(len(described), len(described) + 1, "it is masked, or is no usual norm")
            (mean, var, weight, bias, count), counter, momentum, eps, settings, _, later = call
            buffers += mean, var, count, counter
            scalars += eps, momentum
            afterwards += later
        described.append(NormStep(settings, added is not None, activation))
        tensors += weight, bias
        if added is not None:
            tensors[1] = added.residual
    y = regions.forward(tuple(described), tensors, buffers, scalars)
    if type(y) is not Cut:
        for finish in afterwards:
            finish()
    return y


def one_by_one(steps: Sequence[Waiting], x: Tensor, is_ours: bool, apart: Apart) -> Tensor:
    for step in steps:
        if isinstance(step, Convolving):
            x = step.module.forward(F.pad(x, step.widths) if step.widths else x)
        elif isinstance(step, Scaling):
            x = step.times(x)
        else:
            x = apart(step, x, is_ours)
        is_ours = True
    return x


def run(
    steps: Sequence[Waiting], x: Tensor, is_ours: bool, is_ordinary: bool, apart: Apart
) -> Tensor:
    """Run as many of the steps at once as the kernels take, and the others as the model would.

    `is_ours` is as for `Apart`, and `is_ordinary` says that `context.is_ordinary()` holds.
    """
    if len(steps) < 2 and not (steps and type(steps[0]) is Convolving and steps[0].is_depthwise):
        return one_by_one(steps, x, is_ours, apart)
    y = _at_once(steps, x, is_ordinary)
    if not isinstance(y, Cut):
        for step in steps if not is_ordinary or RAN_APART else ():
            if step.module is not None:
                note_apart(step.module, None)
        return y
    start, stop, reason = y
    x = run(steps[:start], x, is_ours, is_ordinary, apart)
    x = one_by_one(steps[start:stop], x, is_ours or start > 0, apart)
    x = run(steps[stop:], x, is_ours or stop > 0, is_ordinary, apart)
    for step in steps[start:stop]:
        if step.module is not None:
            note_apart(step.module, reason)
    return x
