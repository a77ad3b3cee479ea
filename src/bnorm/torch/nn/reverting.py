"""Turning modules back into PyTorch's own: for good, or as twins for `jit.script` and `fx`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import compat
from bnorm.torch.fusion.chaining import MARK
from bnorm.torch.nn import handles, norms, statistics


def revert_module(module: Any) -> None:
    """Undo one module's conversion, unless it is a layer with an option that PyTorch's lack."""
    is_trainable_norm = norms.is_trainable_norm(module)
    vars(module).pop(MARK, None)
    # A synchronized class names what it was made from, and that may be one of bnorm's again.
    while (original := vars(type(module)).get("bnorm_original")) is not None:
        if "bnorm_recipe" not in vars(type(module)) and norms.choices(module):
            return
        module.__class__ = original
    if handles.handle_of(module) is not None and is_trainable_norm and norms.choices(module):
        return
    handles.detach(module)
    if is_trainable_norm and not norms.is_trainable_norm(module):
        for name in norms.ATTRIBUTES:
            vars(module).pop(name, None)
        statistics.narrow(module)


def twin(module: Any) -> Any:
    """A reverted copy of the module and its children, which shares their tensors."""
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copied = copy.copy(module)
    vars(copied).update({n: t.copy() for n, t in vars(copied).items() if isinstance(t, dict)})
    for name, child in compat.children(module):
        copied.register_module(name, twin(child))
    revert_module(copied)
    return copied


def record(layer: nn.Module, x: Any, mask: Any) -> Tensor:
    """Put a call of the layer's twin in an fx graph, where the layer would be traced through."""
    tracer = x.tracer
    path = tracer.path_of_module(layer)
    if not getattr(tracer, "bnorm_has_twin", False):
        # The graph module takes its submodules from here, and the model stays as it is.
        tracer.root, tracer.bnorm_has_twin = twin(tracer.root), True
    if mask is not None or not path or type(tracer.root.get_submodule(path)) is type(layer):
        raise TypeError(
            "torch.fx traces a layer only inside a model, without a mask or bnorm's own options; "
            "torch.export has no such limit"
        )
    y: Tensor = tracer.create_proxy("call_module", path, (x,), {})
    return y
