"""Recognizing PyTorch's layers: those that a region can take, and those that need not end one."""

from collections.abc import Sequence
from operator import attrgetter
from types import BuiltinMethodType
from typing import Any, Literal

from torch import Tensor, is_autocast_enabled, nn

from bnorm.torch import compat, patches, tables
from bnorm.torch.dispatch.regions.steps import ConvolutionStep
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.padding import Widths
from bnorm.torch.fusion.steps import AS_LINEAR, Convolving
from bnorm.torch.tensors import PLAIN_TYPES


def _forwards(*names: str) -> dict[Any, Any]:
    """Return, as keys, the `forward` functions of these classes of `torch.nn` in every rank."""
    found = (getattr(nn, name + rank, None) for name in names for rank in ("", "1d", "2d", "3d"))
    return patches.stock_forwards(*filter(None, found))


# These layers return a tensor that nothing else refers to.
LINEAR = _forwards("Conv", "ConvTranspose", "Linear")
# These layers only read their input, and so may run while a norm waits.
HARMLESS = LINEAR | _forwards("AvgPool", "MaxPool", "AdaptiveAvgPool", "ZeroPad", "Upsample")
_DROPOUTS = _forwards("Dropout", "AlphaDropout", "FeatureAlphaDropout")
_IDENTITY = _forwards("Identity")
MAY_DO_NOTHING = _DROPOUTS | _IDENTITY
CONVOLUTION_FORWARDS, _LINEAR_FORWARDS = _forwards("Conv"), _forwards("Linear")
_settings_of = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")
_ONES = ((1, 1), (1,), (1, 1, 1))

# All but the first are pointwise.
Kind = Literal["depthwise", "pointwise", "widening", "strided"]
DEPTHWISE: Kind = "depthwise"
POINTWISE: Kind = "pointwise"
WIDENING: Kind = "widening"
STRIDED: Kind = "strided"


def does_nothing(forward: Any, module: Any) -> bool:
    """Whether the module, which has that function as its `forward`, returns its input."""
    if forward not in _DROPOUTS:
        return forward in _IDENTITY
    return drops_nothing(module.p, bool(module.training))


def drops_nothing(p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    """Whether `F.dropout`, with these arguments after the first, returns its input."""
    is_off = type(p) in (int, float) and (p == 0 or (training is False and 0 <= p <= 1))
    return is_off and not patches.DROPOUT.are_patched()


def averages_images(callee: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether a module, `F.adaptive_avg_pool2d` or a tensor's `mean` takes the mean of each image,
    given these arguments beside the tensor."""
    if type(callee) is BuiltinMethodType and callee.__name__ == "mean":
        is_plain = (
            len(args) == 1 and kwargs.keys() <= {"keepdim"} and type(args[0]) in (tuple, list)
        )
        return is_plain and [*args[0]] in ([2, 3], [-2, -1], [-1, -2])
    if type(callee) is nn.AdaptiveAvgPool2d:
        args = (callee.output_size,)
    elif callee is not nn.functional.adaptive_avg_pool2d:
        return False
    is_plain = len(args) == 1 and type(args[0]) in (int, tuple)
    return is_plain and args[0] in (1, (1, 1)) and not patches.AVERAGE.are_patched()


def keeps_input(layer: Any) -> bool:
    """Whether the layer is a convolution that is known to keep its very input for backward.

    With any padding but a given number of zeros, it may keep a padded copy instead.
    """
    plain = getattr(layer, "padding_mode", None) == "zeros" and not isinstance(layer.padding, str)
    return plain and layer.weight.requires_grad and compat.runs_only_forward(layer)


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


def convolving(
    layer: Any, function: Any, widths: Widths, shape: tuple[int, ...] | None = None
) -> Convolving | str:
    """The step for a call of a convolution or linear layer, or why no region can take that.

    `function` is the layer's `forward`. A subclass's own is tried on an input of that `shape`.
    """
    weight, bias = tables.tensors_of_layer(layer)
    if type(weight) not in PLAIN_TYPES:
        return "its weight is computed, or is no plain tensor"
    if function in _LINEAR_FORWARDS:
        is_usual = not widths and not patches.LINEAR.are_patched()
        linear = Convolving(layer, weight, bias, AS_LINEAR, (), False)
        return linear if is_usual else "F.linear is patched"
    if function in CONVOLUTION_FORWARDS:
        own = layer.stride, layer.padding, layer.dilation, layer.groups
        if not compat.convolves_as_usual(layer) or patches.CONVOLUTION.are_patched():
            return "a function that it calls is overridden or patched"
        if layer.padding_mode != "zeros":
            return "it pads with other values than zeros"
        step = ConvolutionStep._make((*own, widths))
    else:
        if shape is None:
            return "a class's own forward is followed only for depthwise convolutions in eager code"
        traced = padding.trace(layer, shape, widths, (), {})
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
        return None if widths else Convolving(layer, *tensors, AS_LINEAR, (), False)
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
