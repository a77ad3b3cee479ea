"""Moving norms into the layers before them. `analysis.pairs` finds where that is safe."""

from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.core import formulas
from bnorm.torch import compat
from bnorm.torch.analysis.pairs import Pairs, has_other_uses
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.nn import foreign, norms
from bnorm.torch.nn.converting import is_converted_block, is_norm, obstacle, original_of
from bnorm.torch.nn.folded import Folded, FoldedFeatures, FoldedRank
from bnorm.torch.nn.fused import Fused
from bnorm.torch.tools.conversion import M, check_model, fuse_blocks, why_not_as_converted

# Of the rounding error, where `FoldedFeatures` takes a fold back.
MAX_ERROR_GROWTH = 100

Path = list[tuple[nn.Module, str]]


def _paths(model: nn.Module) -> dict[nn.Module, list[Path]]:
    found: dict[nn.Module, list[Path]] = {}
    pending: list[tuple[nn.Module, Path]] = [(model, [])]
    for module, path in pending:
        found.setdefault(module, []).append(path)
        children = compat.children(module) if len(found[module]) <= 2 else ()
        pending += [(child, [*path, (module, name)]) for name, child in children]
    return found


def _affine(norm: Any, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """In float64: the norm's scale and shift, and the layer's new bias."""

    def wide(t: Tensor | None, absent: float) -> Tensor:
        full = torch.full(norm.running_mean.shape, absent, dtype=torch.float64, device="cpu")
        return full if t is None else t.detach().cpu().double()

    described = foreign.describe(original_of(norm))
    eps = norm.eps if described is None or described.eps is None else described.eps
    var, mean, bias = (
        TensorTerm(wide(norm.running_var, 1)),
        wide(norm.running_mean, 0),
        wide(norm.bias, 0),
    )
    scale = formulas.inverse_std(var, eps, training=False).tensor * wide(norm.weight, 1)
    return scale, bias - mean * scale, (wide(layer.bias, 0) - mean) * scale + bias


def _scaled_weight(layer: Any, scale: Tensor) -> Tensor:
    weight = layer.weight.detach().cpu().double()
    if not getattr(layer, "transposed", False):
        return weight * scale.view(-1, *[1] * (weight.dim() - 1))  # type: ignore[no-any-return]
    by_group = weight.unflatten(0, (layer.groups, -1))
    return (by_group * scale.view(layer.groups, 1, -1, *[1] * (weight.dim() - 2))).flatten(0, 1)  # type: ignore[no-any-return]


def _why_not_alone(norm: Any) -> str | None:
    if norms.norm_of(norm) is not None:
        if why := why_not_as_converted(norm):
            return why
    elif not isinstance(norm, nn.SyncBatchNorm) and (why := obstacle(norm)):
        return why
    if (
        norm.training
        and not isinstance(norms.norm_of(norm), norms.Frozen)
        and not getattr(foreign.describe(type(norm)), "frozen", False)
    ):
        return "it is in training mode"
    if norm.running_mean is None:
        return "it tracks no statistics"
    return None if compat.runs_only_forward(norm) else "it has hooks"


def _why_not_into(norm: Any, layer: Any, owners: Counter[Any]) -> str | None:
    is_dense = isinstance(layer, nn.Linear)
    rank, channels = (
        (2, layer.out_features) if is_dense else (layer.weight.dim(), layer.out_channels)
    )
    ranks = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
    takes = next((r for cls, r in ranks.items() if isinstance(norm, cls)), None)
    axis = norm.axis if norms.is_layer(norm) else 1
    on_features = is_dense and axis == -1
    if len(norm.running_mean) != channels or not (
        on_features or (axis in (1, 1 - rank) and rank in (takes or [rank]))
    ):
        return "it normalizes another axis than the outputs of the layer before it"
    if not is_dense and not compat.convolves_as_usual(layer):
        return "the layer before it has its own way of convolving"
    own = [t for t in (layer.weight, layer.bias) if t is not None]
    if (
        any(type(t) is not nn.Parameter or t.is_meta for t in own)
        or not layer.weight.is_floating_point()
    ):
        return "the layer before it is parametrized, lazy, quantized or sharded"
    if any(owners[t.untyped_storage().data_ptr() + t.storage_offset()] > 1 for t in own):
        return "the layer before it shares its parameters"
    return None


def _fold(norm: Any, layer: Any, into: str) -> nn.Module | str:
    """What takes the norm's place, or why nothing was changed."""
    scale, shift, bias = _affine(norm, layer)
    weight = _scaled_weight(layer, scale).to(layer.weight.dtype)
    bias = bias.to(layer.weight.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return f"the folded parameters would not be finite in {layer.weight.dtype}"
    stand_in: nn.Module = Folded(into)
    rank = layer.weight.dim()
    if rank == 3:
        stand_in = FoldedRank(into, rank) if getattr(norm, "axis", 1) == 1 else stand_in
    elif rank == 2 and getattr(norm, "axis", 1) == 1:
        growth = (shift / scale).abs().max() * scale.abs().max() / (1 + shift.abs().max())
        if not growth <= MAX_ERROR_GROWTH:
            return "its axis depends on the rank of its input, and a weight is too small to undo"
        wide = torch.promote_types(layer.weight.dtype, torch.float32)
        stand_in = FoldedFeatures(into, *(t.to(layer.weight.device, wide) for t in (scale, shift)))
    old = layer.weight
    layer.weight = nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad)
    layer.bias = nn.Parameter(bias.to(old.device), old.requires_grad)
    described = foreign.describe(original_of(norm))
    if described is not None and described.then:
        following = [(name, getattr(norm, name)) for name in described.then]
        stand_in = nn.Sequential(OrderedDict([("folded", stand_in), *following]))
    stand_in.training = False
    return stand_in


def fold(model: M) -> M:
    """Move each eval-mode norm into the convolution or linear layer before it, in place.

    It reads the model's code and does not run it. What cannot be shown to be safe is left, and
    `report` says why. This cannot be undone, and changes the keys of `state_dict`.
    """
    check_model(model)
    paths = _paths(model)
    pairs = Pairs(model, lambda m: is_norm(m) or isinstance(m, Fused))
    parameters = (
        p for _, p in model.named_parameters(remove_duplicate=False) if type(p) is nn.Parameter
    )
    owners = Counter(p.untyped_storage().data_ptr() + p.storage_offset() for p in parameters)

    def attempt(norm: nn.Module, path: Path) -> nn.Module | str:
        called, called_path = norm, path
        if path and isinstance(path[-1][0], Fused):
            called, called_path = path[-1][0], path[:-1]
        sources = set(pairs.before.get(called, ()))
        if why := _why_not_alone(norm):
            return why
        if not sources:
            return "no code that can be read calls it"
        if len(sources) > 1 or (layer := sources.pop()) not in paths:
            return (
                "its input is not always, and only for it, that of one convolution or linear layer"
            )
        assert layer is not None
        if len(paths[norm]) > 1 or len(paths[layer]) > 1:
            return "it or the layer before it is in the model twice"
        layer_path = paths[layer][0]
        holder = layer_path[-1][0]
        together = isinstance(holder, nn.Sequential) and holder is called_path[-1][0]
        if pairs.calls[layer] != pairs.calls[called]:
            return "the layer before it is also used without it"
        if any(has_other_uses(each, pairs, together) for each in (layer_path, called_path)):
            return "it or the layer before it is also named in code that was not followed"
        into = ".".join(name for _, name in paths[layer][0])
        return _why_not_into(norm, layer, owners) or _fold(norm, layer, into)

    with torch.no_grad():
        for norm, (path, *_) in paths.items():
            if is_norm(norm):
                outcome = attempt(norm, path)
                if isinstance(outcome, str):
                    norm.bnorm_unfolded = outcome  # type: ignore[assignment]
                else:
                    setattr(*path[-1], outcome)
    if any(map(is_converted_block, model.modules())):
        fuse_blocks(model)
    return model
