"""Converting and reverting a whole model. `bnorm.torch.nn` does it for each module."""

from typing import Any, TypeVar

import torch
from torch import nn

from bnorm.core import checks, options
from bnorm.torch import compat
from bnorm.torch.analysis.survey import blocks_to_convert
from bnorm.torch.dispatch.memory import release_memory
from bnorm.torch.nn import converting, instances, layers, norms, recognition, reverting
from bnorm.torch.nn import statistics as running_statistics
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.statistics import FLOAT32, MODEL
from bnorm.torch.tools import coverage

M = TypeVar("M", bound=nn.Module)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def converted_norms(
    model: nn.Module, purpose: str, *, follows_mode: bool = False, stacklevel: int = 3
) -> dict[str, Any]:
    """Convert the norms that still can be, and return by name all that run on bnorm.

    Any other norm gets an error or a warning. `follows_mode` is as for `coverage.gaps`.
    """
    coverage.check_convertible(model, purpose)
    if unconverted := [m for m in model.modules() if _is_convertible(m)]:
        converted = filter(norms.is_trainable_norm, model.modules())
        wanted: Any = next((layer.bnorm_statistics for layer in converted), FLOAT32)
        for module in unconverted:
            layers.convert_norm(module)
            _set_up(module, isinstance(module, nn.SyncBatchNorm), wanted, {})
        fuse_blocks(model)
    coverage.warn(coverage.gaps(model, follows_mode=follows_mode), purpose, stacklevel)
    return {name: m for name, m in model.named_modules() if norms.norm_of(m) is not None}


def _is_convertible(module: nn.Module) -> bool:
    is_unconverted = norms.norm_of(module) is None and recognition.is_norm(module)
    return is_unconverted and recognition.obstacle(module, sync=True) is None


def _set_up(module: nn.Module, sync: Any, statistics: str | None, chosen: Any) -> None:
    if is_instance_norm(module):
        chosen = {name: value for name, value in chosen.items() if name in instances.OPTIONS}
    elif sync is not False:
        layers.synchronize(module, sync)
    if norms.is_trainable_norm(module):
        running_statistics.choose(module, statistics, chosen)


def _check_options(
    model: nn.Module, sync: Any, statistics: str | None, chosen: dict[str, Any]
) -> None:
    """Raise if any norm cannot take the options, before any norm has been changed."""
    for name, module in model.named_modules():
        if not isinstance(module, compat.BatchNormBase):
            continue
        own = options.of_layer(module) if norms.is_trainable_norm(module) else {}
        try:
            joined = options.Options(**own | chosen).validated()
            running_statistics.check_options(module, joined, chosen, statistics)
            if sync is not False or isinstance(module, layers.SyncBatchNorm):
                joined.check_synchronized()
        except ValueError as error:
            raise ValueError(f"{coverage.label(name)} cannot take these options: {error}") from None


def fuse_blocks(model: nn.Module) -> None:
    """Choose anew which blocks are rewritten."""
    converting.revert_blocks(model)
    converting.convert_blocks(blocks_to_convert(model))


def _convert_norms(
    model: nn.Module, sync: Any, instance: bool, statistics: str | None, chosen: dict[str, Any]
) -> None:
    """With `statistics` None, norms that are converted already keep their choice."""
    _check_options(model, sync, statistics, chosen)
    for module in model.modules():
        layers.convert_norm(module, instance)
        _set_up(module, sync, statistics, chosen)


@options.as_keywords
def convert(
    model: M,
    *,
    fuse: bool = True,
    sync: Any = False,
    instance: bool = False,
    statistics: str = "float32",
    **keywords: Any,
) -> M:
    """Put a model's batch norms on bnorm's kernels, in place, and return it.

    Classes, names, parameters, hooks and `state_dict` keys stay as they are. `report` shows what
    was done. Any option that is given goes to every norm, and one that cannot take it, or `sync`,
    gets a warning.

    Args:
        fuse: Whether a norm and the add and activation that follow it run as one call, wherever
            the model's code shows that to be safe.
        sync: True or a process group, to make each norm a `SyncBatchNorm`. PyTorch's own are
            replaced too.
        instance: Whether `nn.InstanceNorm1d`, `2d` and `3d` are converted too.
        statistics: "float32" keeps running statistics from becoming narrower than that. With
            "model" they follow the model's dtype, as PyTorch's do.
    """
    if not isinstance(statistics, str) or statistics not in (FLOAT32, MODEL):
        raise ValueError(f"statistics is {statistics!r}, but must be 'float32' or 'model'")
    checked = options.checked(keywords, "convert")
    chosen = {name: getattr(checked, name) for name in keywords}
    fuse, instance = checks.flag("fuse", fuse), checks.flag("instance", instance)
    check_model(model)
    if not isinstance(sync, getattr(torch.distributed, "ProcessGroup", ())):
        sync = checks.flag("sync", sync)
    _convert_norms(model, sync, instance, statistics, chosen)
    (fuse_blocks if fuse else converting.revert_blocks)(model)
    if purposes := ["be synchronized"] * (sync is not False) + [f"take {name}" for name in chosen]:
        coverage.warn(coverage.gaps(model), " or ".join(purposes), stacklevel=2)
    if instance or not any(map(recognition.is_norm, model.modules())):
        coverage.warn(coverage.unconverted_instance_norms(model), "be converted", stacklevel=2)
    if refused := [name for name in checked.changed() if name not in instances.OPTIONS]:
        named = (item for item in model.named_modules() if norms.is_trainable_norm(item[1]))
        reasons = {name: "it stays an instance norm" for name, m in named if is_instance_norm(m)}
        coverage.warn(reasons, f"take {' or '.join(refused)}", stacklevel=2)
    return model


def convert_keeping_choices(model: nn.Module, instance: bool) -> None:
    """Like `convert`, but norms that are already converted keep their choice of `statistics`."""
    _convert_norms(model, False, instance, None, {})
    fuse_blocks(model)
    if instance:
        coverage.warn(coverage.unconverted_instance_norms(model), "be converted", stacklevel=2)


def revert(model: M) -> M:
    """Undo `convert`, in place, and return the model.

    Layers that were built from `bnorm.torch` become PyTorch's too. A norm with an option that
    PyTorch's do not have stays bnorm's, with a warning.
    """
    check_model(model)
    reasons = {
        name: f"PyTorch's norms have no option {min(used)}; set it back to its default first"
        for name, module in revert_quietly(model).named_modules()
        if norms.is_trainable_norm(module) and (used := norms.choices(module))
    }
    coverage.warn(reasons, "be reverted", stacklevel=2)
    return model


def revert_quietly(model: M) -> M:
    for module in model.modules():
        reverting.revert_module(module)
        converting.close_methods(module)
    release_memory()
    return model
