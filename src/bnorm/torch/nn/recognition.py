"""Which modules are batch norms, and what stands in the way of converting one."""

import inspect
import types
from typing import Any

from torch import nn

from bnorm.torch import compat
from bnorm.torch.fusion import entries
from bnorm.torch.nn import foreign, forwards, instances, layer_calls, norms

OWN_FORWARD = "it has a forward of its own; see register"


def is_norm(module: nn.Module) -> bool:
    """Whether the module is a batch norm of any kind, or at least looks like one."""
    if isinstance(module, compat.BatchNormBase):
        return True
    cls = type(module)
    if cls.__module__.startswith("torch.nn.") or isinstance(module, compat.InstanceNormBase):
        return False
    if "batchnorm" in cls.__name__.lower() and hasattr(module, "running_mean"):
        return True
    buffers = {name for name, _ in module.named_buffers(recurse=False)}
    return {"running_mean", "running_var"} <= buffers or foreign.describe(module) is not None


def _why_not_delegating(cls: Any) -> str | None:
    """Why the class's `forward` may not come to PyTorch's, or None if it does."""
    _, inherited, *_ = (vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if inherited not in forwards.PYTORCHS_FORWARDS:
        return "its base class has a forward of its own too"
    names = entries.code_of(inspect.unwrap(cls.forward)).co_names
    if "forward" not in names or "batch_norm" in names:
        return "its forward does not leave the norm to super().forward"
    return None


def obstacle(module: nn.Module, *, sync: bool = False) -> str | None:
    """Why a norm cannot be converted, or None if it can."""
    cls, described = type(module), foreign.describe(module)
    if not isinstance(foreign.forward_of(cls), types.FunctionType):
        return "its forward is not written in Python; use the model that was not scripted"
    if "forward" in vars(module) or hasattr(module, "parametrizations"):
        return "it is parametrized, or its forward has been replaced; convert it before that"
    if taken := [name for name in norms.ATTRIBUTES if hasattr(module, name)]:
        return f"it has an attribute {taken[0]!r}, which a converted norm needs; rename that"
    if layer_calls.is_instance_norm(module):
        return instances.obstacle(module)
    if described is None:
        base = nn.SyncBatchNorm if isinstance(module, nn.SyncBatchNorm) else compat.BatchNormBase
        if cls.forward is not base.forward:
            return OWN_FORWARD
        if not compat.is_pytorchs_own(cls.forward, "forward"):
            return "its class has been patched; undo that"
    elif described.calls_super and (why := _why_not_delegating(cls)):
        return why
    else:
        needed = ["running_mean", "running_var", "weight", "bias", *described.then]
        needed += ["eps"] * (described.eps is None)
        if missing := [name for name in needed if not hasattr(module, name)]:
            return f"it is registered, but has no {missing[0]}"
    if isinstance(module, nn.SyncBatchNorm) and not sync:
        return "it is PyTorch's synchronized norm, which only sync=True replaces"
    return None


def way_to_register(module: nn.Module) -> str:
    """Advice on how to `register` a norm whose obstacle is `OWN_FORWARD`."""
    name = type(module).__name__
    call = f"call register({name}, calls_super=True) first"
    if not isinstance(module, compat.BatchNormBase):
        return (
            f"derive {name} from one of torch.nn's batch norms, or if its statistics never change, "
            f"call register({name}, frozen=True) first"
        )
    if _why_not_delegating(type(module)) is None:
        return call
    return f"have it normalize with super().forward of torch.nn's class, and {call}"
