"""Converting and reverting a whole model. `bnorm.torch.nn` does it for each module."""

from typing import Any, TypeVar

import torch
from torch import nn

from bnorm.core import checks
from bnorm.torch import compat
from bnorm.torch.analysis.survey import survey
from bnorm.torch.fusion.run import method_of
from bnorm.torch.nn import converting, handles, norms, reverting
from bnorm.torch.nn.layers import SyncBatchNorm

M = TypeVar("M", bound=nn.Module)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def why_not_as_converted(norm: nn.Module) -> str | None:
    """Why a converted norm no longer runs on bnorm, or may not."""
    if handles.handle_of(norm) is None:
        return None
    if (method := method_of(getattr(norm.forward, "__func__", None))) is None:
        return "its forward has been replaced"
    return None if method.applies(norm) else "its class or F.batch_norm has been patched"


def _is_unconverted(module: nn.Module) -> bool:
    return isinstance(module, compat.BatchNormBase) and norms.norm_of(module) is None


def check_known(model: nn.Module, purpose: str) -> None:
    """That every norm which can train does what is expected of it."""
    check_model(model)
    for name, module in model.named_modules():
        is_unknown = _is_unconverted(module) and type(module) is not nn.SyncBatchNorm
        if is_unknown and (why := converting.obstacle(module)):
            raise ValueError(f"{name or 'the model'} cannot {purpose}: {why}")


def layers_of(model: nn.Module, purpose: str) -> dict[str, Any]:
    """Every norm that can train. If some have not been converted, the model is."""
    check_known(model, purpose)
    if any(map(_is_unconverted, model.modules())):
        for module in model.modules():
            if type(module) is nn.SyncBatchNorm:
                converting.synchronize(module, True)
        convert(model)
    return {name: module for name, module in model.named_modules() if norms.is_layer(module)}


def _revert_blocks(model: nn.Module) -> None:
    for module in filter(converting.is_converted_block, model.modules()):
        handles.detach(module)


def fuse_blocks(model: nn.Module) -> None:
    _revert_blocks(model)
    converting.convert_blocks(survey(model, assume_converted=True).blocks)


def convert(model: M, *, fuse: bool = True, sync: Any = False) -> M:
    """Put a model's batch norms on bnorm's kernels, in place, and return it.

    Classes, names, parameters, hooks and `state_dict` keys stay as they are. `report` shows what
    was done.

    Args:
        fuse: Whether a norm and the add and activation that follow it become one kernel, wherever
            the model's code shows that to be safe.
        sync: True or a process group, to make each norm a `SyncBatchNorm`. PyTorch's own are
            replaced too.
    """
    check_model(model)
    fuse = checks.flag("fuse", fuse)
    if not isinstance(sync, getattr(torch.distributed, "ProcessGroup", ())):
        sync = checks.flag("sync", sync)
    for module in model.modules():
        converting.convert_norm(module)
        if sync is not False:
            converting.synchronize(module, sync)
    (fuse_blocks if fuse else _revert_blocks)(model)
    return model


def revert(model: M) -> M:
    """Undo `convert`, in place, and return the model.

    Layers that were built from `bnorm.torch` become PyTorch's too, unless they use an option that
    PyTorch's do not have.
    """
    check_model(model)
    for module in model.modules():
        reverting.revert_module(module)
    return model


def _convert_sync_batchnorm(module: nn.Module, process_group: Any = None) -> nn.Module:
    """`convert(module, sync=...)`, under the name that PyTorch has for it."""
    return convert(module, sync=True if process_group is None else process_group)


SyncBatchNorm.convert_sync_batchnorm = staticmethod(_convert_sync_batchnorm)
