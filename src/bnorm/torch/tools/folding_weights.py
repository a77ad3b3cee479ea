"""The arithmetic of moving one norm into the layer before it."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.core import formulas
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.fusion.folded import Folded, FoldedFeatures, FoldedRank
from bnorm.torch.nn import foreign
from bnorm.torch.nn.statistics import moved

# Rounding errors may grow by at most this factor where `FoldedFeatures` takes a fold back.
MAX_ERROR_GROWTH = 100


class Absorbed(NamedTuple):
    """The layer's new parameters, and what is left of the norm."""

    weight: nn.Parameter
    bias: nn.Parameter
    stand_in: nn.Module
    """The module that takes the norm's place."""


def channels_of(layer: Any) -> int:
    """Return the layer's output channels, by its weight: pruning may leave attributes stale."""
    is_transposed = getattr(layer, "transposed", False)
    return int(layer.weight.shape[1] * layer.groups if is_transposed else len(layer.weight))


def _affine(norm: Any, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the norm's scale and shift, and the layer's new bias, all in float64."""

    def wide(t: Tensor | None, absent: float) -> Tensor:
        full = torch.full(norm.running_mean.shape, absent, dtype=torch.float64, device="cpu")
        return full if t is None else t.detach().cpu().double()

    described = foreign.describe(norm)
    eps = norm.eps if described is None or described.eps is None else described.eps
    var = TensorTerm(wide(norm.running_var, 1))
    mean = wide(norm.running_mean, 0)
    bias = wide(norm.bias, 0)
    scale = formulas.inverse_std(var, eps, training=False).array * wide(norm.weight, 1)
    return scale, bias - mean * scale, (wide(layer.bias, 0) - mean) * scale + bias


def _scaled_weight(layer: Any, scale: Tensor) -> Tensor:
    weight = layer.weight.detach().cpu().double()
    if not getattr(layer, "transposed", False):
        return weight * scale.view(-1, *[1] * (weight.dim() - 1))  # type: ignore[no-any-return]
    by_group = weight.unflatten(0, (layer.groups, -1))
    return (by_group * scale.view(layer.groups, 1, -1, *[1] * (weight.dim() - 2))).flatten(0, 1)  # type: ignore[no-any-return]


def absorbed(norm: Any, layer: Any, into: str) -> Absorbed | str:
    """Return the result of folding the norm into the layer named `into`, or why there is none."""
    scale, shift, bias = _affine(norm, layer)
    weight = _scaled_weight(layer, scale).to(layer.weight.dtype)
    bias = bias.to(layer.weight.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return f"the folded parameters would not be finite in {layer.weight.dtype}"
    stand_in: nn.Module = Folded(into)
    rank, axis = layer.weight.dim(), getattr(norm, "axis", 1)
    if rank == 3 and axis == 1:
        stand_in = FoldedRank(into, rank)
    elif rank == 2 and axis == 1:
        growth = (shift / scale).abs().max() * scale.abs().max() / (1 + shift.abs().max())
        if not growth <= MAX_ERROR_GROWTH:
            return "its axis depends on the rank of its input, and a weight is too small to undo"
        wide = torch.promote_types(layer.weight.dtype, torch.float32)
        stand_in = FoldedFeatures(into, *(moved(t, layer.weight, wide) for t in (scale, shift)))
    old = layer.weight
    weight = nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad)
    bias = nn.Parameter(moved(bias, old, old.dtype), old.requires_grad)
    described = foreign.describe(norm)
    if described is not None and described.then:
        following = [(name, getattr(norm, name)) for name in described.then]
        stand_in = nn.Sequential(OrderedDict([("folded", stand_in), *following]))
    stand_in.training = False
    return Absorbed(weight, bias, stand_in)
