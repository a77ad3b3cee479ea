"""A chain: `[norm, activation] -> depthwise convolution -> [norm] -> [activation]`."""

import functools
import operator
import weakref
from typing import Any

import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from bnorm.core.depthwise import same_padding
from bnorm.torch import compat, context, patches
from bnorm.torch.dispatch import depthwise
from bnorm.torch.dispatch.depthwise.convolution import (
    Convolution,
    ConvolutionGeometry,
    convolve,
)
from bnorm.torch.dispatch.pad_widths import as_pairs, as_widths
from bnorm.torch.dispatch.terms import activate
from bnorm.torch.fusion import padding
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.effects import CONVOLUTION_FORWARDS
from bnorm.torch.fusion.folded import Folded, FoldedRank
from bnorm.torch.options import Act
from bnorm.torch.tensors import PLAIN_TYPES
from bnorm.utilities.cache import REMEMBERED

_FOLDED_FORWARDS = (Folded.forward, FoldedRank.forward)
# `report` reads this set of the convolutions and leading norms that were left out of their chain in
# their latest call.
RAN_APART: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# A norm that is part of a chain is given by its normalizer and its module.
Link = tuple[Normalizer, Any]


def is_depthwise(module: Any) -> bool:
    """Whether the module is a 1-D or 2-D convolution with one filter for each channel."""
    return (
        isinstance(module, nn.Conv1d | nn.Conv2d)
        and not hasattr(module, "parametrizations")
        and type(module.weight) in PLAIN_TYPES
        and tuple(module.weight.shape[:2]) == (module.groups, 1)
    )


def _per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A setting with one integer for each axis, or () if it has too many or too few.

    It raises `TypeError` unless they are integers.
    """
    values = tuple(map(operator.index, value if type(value) is tuple else (value,)))
    values *= axes if len(values) == 1 else 1
    return values if len(values) == axes else ()


@functools.lru_cache(REMEMBERED)
def _geometry(
    kernel: tuple[int, ...], stride: Any, zeros: Any, dilation: Any, widths: Any
) -> tuple[ConvolutionGeometry, bool] | None:
    """The geometry of a convolution, and whether PyTorch would convolve a padded copy.

    It takes the kernel's shape, the arguments of `F.conv2d`, and the widths of an `F.pad` before
    that. The result is None if they are not valid.
    """
    axes = len(kernel) - 2
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    if min(stride, default=0) < 1 or min(dilation, default=0) < 1:
        return None
    if zeros == "same" and max(stride) == 1:
        pairs = [same_padding(k, 1, d, 1) for k, d in zip(kernel[2:], dilation, strict=True)]
    else:
        pairs = [(n, n) for n in _per_axis(0 if zeros == "valid" else zeros, axes)]
    if not pairs or min(pairs)[0] < 0:
        return None
    pads_a_copy = bool(widths) or any(before != after for before, after in pairs)
    if widths:
        pairs = as_pairs(padding.added(as_widths(pairs), widths))
    return ConvolutionGeometry(stride, dilation, tuple(pairs)), pads_a_copy


def is_passed_over(module: Any, x: Any) -> bool:
    """Whether the module is what `fold` has left of a norm, and would return x unchanged."""
    forward = getattr(module.forward, "__func__", None)
    if forward is FoldedRank.forward and isinstance(x, Tensor):
        return bool(x.dim() == module.rank)
    return forward in _FOLDED_FORWARDS


class Chain(Normalizer):
    """Steps that wait in a box as a norm does. An activation may follow them, but no add.

    The steps are a norm, an activation, padding by `widths`, the convolution `layer` and another
    norm, in that order, and any may be missing. Once there is a layer, `convolution` has its
    weight, bias and geometry, and the geometry includes the padding.
    """

    def __init__(
        self,
        before: Link | None = None,
        activation: Act | None = None,
        widths: padding.Widths = (),
        layer: Any = None,
        convolution: Any = None,
        after: Link | None = None,
    ) -> None:
        self.before, self.activation, self.widths = before, activation, widths
        self.layer, self.convolution, self.after = layer, convolution, after

    def followed_by(self, after: Link | None) -> "Chain":
        return Chain(self.before, self.activation, (), self.layer, self.convolution, after)

    def modules(self, module: Any) -> list[Any]:
        return [link[1] for link in (self.before, self.after) if link is not None]

    def convolved(self, layer: Any, shape: tuple[int, ...]) -> "Chain | None":
        """Return this chain extended by the layer, for an input of this shape.

        Return None if calling the layer is not known to be just a depthwise convolution.
        """
        (weight, bias), widths = compat.tensors_of_layer(layer), self.widths
        if type(weight) not in PLAIN_TYPES or len(kernel := weight.shape) != len(shape):
            return None
        bound = layer.forward
        if getattr(bound, "__func__", None) in CONVOLUTION_FORWARDS:
            is_usual = bound.__self__ is layer and compat.convolves_as_usual(layer)
            if not is_usual or patches.CONVOLUTION.are_patched() or layer.padding_mode != "zeros":
                return None
            given: Any = weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups
        else:
            widths, given = padding.trace(layer, shape, widths, (), {}) or ((), None)
            if given is None or given[0] is not weight:
                return None
        _, bias, stride, zeros, dilation, groups = given
        if not (groups == kernel[0] == shape[1] and kernel[1] == 1):
            return None
        settings: tuple[Any, ...] = stride, zeros, dilation
        if list in map(type, settings):
            settings = tuple(tuple(v) if type(v) is list else v for v in settings)
        try:
            found = _geometry(kernel, *settings, widths)
        except TypeError:  # PyTorch will name the setting.
            return None
        if found is None:
            return None
        return Chain(self.before, self.activation, (), layer, Convolution(weight, bias, *found))

    def normalize(
        self,
        module: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        saves_like_pytorch: bool = False,
    ) -> Tensor:
        return _run(self, x, activation)


def _at_once(chain: Chain, x: Tensor, last: Act | None) -> Tensor | None:
    """Run the chain and the activation `last` as one call, or return None if no kernel can."""
    before = after = None
    if chain.before and (before := chain.before[0].as_link(chain.before[1], x)) is None:
        return None
    if chain.after:
        after = chain.after[0].as_link(chain.after[1], x)
        if after is None or after.settings.training:
            return None
    convolution = chain.convolution
    if convolution.pads_a_copy and before is None and is_grad_enabled():
        # Backward must keep a copy, as the original did, since code may change x in place.
        zeros = convolution.geometry.padding
        x = F.pad(x, as_widths(zeros))
        unpadded = convolution.geometry._replace(padding=((0, 0),) * len(zeros))
        convolution = convolution._replace(geometry=unpadded)
    if (y := depthwise.forward(x, before, chain.activation, convolution, after, last)) is not None:
        for call in filter(None, (before, after)):
            call.finish()
    return y


def _run(chain: Chain, x: Tensor, last: Act | None) -> Tensor:
    """Run as much of the chain at once as the kernels take, and the rest step by step."""
    if chain.layer is not None and (y := _at_once(chain, x, last)) is not None:
        if RAN_APART:
            RAN_APART.discard(chain.layer)
            if chain.before is not None:
                RAN_APART.discard(chain.before[1])
        return y
    if chain.after is not None:
        norm, module = chain.after
        y = _run(chain.followed_by(None), x, None)
        # Nobody else has y, and so the norm may write over it.
        z = None
        if context.is_ordinary() and norm.may_repeat(type(module)):
            z = norm.normalize_again(module, y, None, None, last, True, True)
        return norm.normalize(module, y, None, last, None, True) if z is None else z
    if chain.before is not None:
        norm, module = chain.before
        RAN_APART.add(module)
        x = norm.normalize(module, x, None, chain.activation, None, True)
    else:
        x = activate(x, chain.activation)
    if chain.layer is None:
        return activate(F.pad(x, chain.widths) if chain.widths else x, last)
    if chain.before is not None or chain.activation is not None:
        return _run(Chain(layer=chain.layer, convolution=chain.convolution), x, last)
    RAN_APART.add(chain.layer)
    return activate(convolve(x, chain.convolution), last)
