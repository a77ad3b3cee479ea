"""`convert` and `revert`."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm.core import checks
from bnorm.torch import classes, foreign
from bnorm.torch.fusion.run import Norm
from bnorm.torch.fusion.survey import survey
from bnorm.torch.layers import DROP_INS, Layer
from bnorm.torch.synchronized import SyncBatchNorm

M = TypeVar("M", bound=nn.Module)
_ADDED_NAMES = sorted(set(dir(Layer)) - set(dir(_BatchNorm)) - {"__prepare_scriptable__"})


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch norm of any kind, or at least named like one."""
    named = "batchnorm" in type(module).__name__.lower() and hasattr(module, "running_mean")
    return (
        named or isinstance(module, _BatchNorm | Norm) or foreign.describe(type(module)) is not None
    )


def obstacle(module: nn.Module) -> str | None:
    """Why a norm cannot be converted."""
    cls, described = type(module), foreign.describe(type(module))
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; convert the model after its first call"
    if "forward" in vars(module) or hasattr(module, "parametrizations"):
        return "it is parametrized, or its forward has been replaced"
    if isinstance(module, nn.SyncBatchNorm):
        return "it is PyTorch's synchronized norm, which only sync=True replaces"
    if taken := [name for name in _ADDED_NAMES if hasattr(module, name)]:
        return f"it has an attribute {taken[0]!r}, which a converted norm needs for itself"
    if described is None:
        return (
            None
            if cls.forward is _BatchNorm.forward
            else "it has a forward of its own; see register"
        )
    needed = ["running_mean", "running_var", "weight", "bias", *described.then]
    missing = [
        name for name in [*needed, *["eps"] * (described.eps is None)] if not hasattr(module, name)
    ]
    return f"it is registered, but has no {missing[0]}" if missing else None


def _converted_class(module: nn.Module) -> type[nn.Module]:
    cls: Any = type(module)
    if (described := foreign.describe(cls)) is None:
        return DROP_INS.get(cls) or classes.converted(cls, "layer", foreign.Description())
    return classes.converted(cls, "frozen" if described.frozen else "trainable", described)


def _convert_norm(module: nn.Module) -> None:
    if is_norm(module) and not isinstance(module, Norm) and obstacle(module) is None:
        module.__class__ = _converted_class(module)
        if isinstance(module, Layer):
            module.widen_statistics(module._buffers)


def _synchronize(module: Any, sync: Any) -> None:
    cls: Any = classes.original_of(module) or type(module)
    if cls is nn.SyncBatchNorm and "forward" not in vars(module):
        module.__class__ = SyncBatchNorm
        module.widen_statistics(module._buffers)
    elif isinstance(module, Layer) and not isinstance(module, SyncBatchNorm):
        described = getattr(module, "bnorm_description", foreign.Description())
        kind = "trainable" if isinstance(module, foreign.Trainable) else "layer"
        synchronized: Any = classes.converted(cls, f"synchronized {kind}", described)
        module.__class__ = synchronized
    if isinstance(module, SyncBatchNorm) and sync is not True:
        module.process_group = sync


def check_known(model: nn.Module, purpose: str) -> None:
    """That every norm which can train does what is expected of it."""
    check_model(model)
    for name, module in model.named_modules():
        can_train = isinstance(module, _BatchNorm) and not isinstance(module, Norm)
        if can_train and type(module) is not nn.SyncBatchNorm and (why := obstacle(module)):
            raise ValueError(f"{name or 'the model'} cannot {purpose}: {why}")


def layers_of(model: nn.Module, purpose: str) -> dict[str, Layer]:
    """Every norm that can train. If some have not been converted, the model is."""
    check_known(model, purpose)
    if any(isinstance(m, _BatchNorm) and not isinstance(m, Norm) for m in model.modules()):
        for module in model.modules():
            if type(module) is nn.SyncBatchNorm:
                _synchronize(module, True)
        convert(model)
    return {name: m for name, m in model.named_modules() if isinstance(m, Layer)}


def _revert_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, Norm) and (original := classes.original_of(module)):
            module.__class__ = original


def fuse_blocks(model: nn.Module) -> None:
    _revert_blocks(model)
    for block in survey(model, assume_converted=True).blocks:
        cls: Any = type(block)
        block.__class__ = classes.converted(cls, "block", foreign.Description())


def convert(model: M, *, fuse: bool = True, sync: Any = False) -> M:
    """Put a model's batch norms on bnorm's kernels, in place, and return it.

    Names, parameters, hooks and `state_dict` keys stay as they are. `report` shows what was done.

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
        _convert_norm(module)
        if sync is not False:
            _synchronize(module, sync)
    (fuse_blocks if fuse else _revert_blocks)(model)
    return model


def revert(model: M) -> M:
    """Undo `convert`, in place, and return the model.

    Layers that were built from `bnorm.torch` become PyTorch's too, unless they use an option that
    PyTorch's do not have.
    """
    check_model(model)
    _revert_blocks(model)
    theirs: dict[Any, Any] = {ours: original for original, ours in DROP_INS.items()}
    theirs[SyncBatchNorm] = nn.SyncBatchNorm
    for module in model.modules():
        original = classes.original_of(module)
        cls: Any = original or type(module)
        if cls in theirs and not cls.extras(module):
            original = theirs[cls]
        if original is not None and isinstance(module, Layer):
            module.become(original)
        elif original is not None:
            module.__class__ = original
    return model
