"""PyTorch's own modules in place of converted ones, for `torch.jit.script` and `torch.fx`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch.conversion import revert


def _copied(module: Any) -> Any:
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    twin = copy.copy(module)
    twin._buffers = module._buffers.copy()
    twin._modules = {name: _copied(child) for name, child in module._modules.items()}
    return twin


def twin(module: nn.Module) -> nn.Module:
    """A reverted copy over the same tensors."""
    result: nn.Module = revert(_copied(module))
    return result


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
