"""Turning modules back into PyTorch's own: for good, or as twins for `jit.script` and `fx`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import compat, tables
from bnorm.torch.fusion.converted import conversion_of
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.fusion.shortcuts import SHORTCUTS
from bnorm.torch.nn import norms, statistics


def revert_module(module: Any) -> None:
    """Undo one module's conversion, unless it is a layer with an option that PyTorch's lack."""
    is_trainable_norm = norms.is_trainable_norm(module)
    vars(module).pop("bnorm_chain", None)  # Pickles of version 0.2.0 have this mark.
    keeps_options = is_trainable_norm and bool(norms.choices(module))
    conversion = conversion_of(module)
    # A synchronized class names what it was made from, and that may be one of bnorm's again.
    while (original := vars(type(module)).get("bnorm_original")) is not None:
        if "bnorm_recipe" not in vars(type(module)) and keeps_options:
            break
        module.__class__ = original
    if conversion is None or hasattr(type(module), "bnorm_base"):
        return
    if keeps_options and conversion.rebuild is not None:
        vars(module).update(norms.ATTRIBUTES | vars(module))
        vars(module)[CONVERSION] = conversion.rebuild(type(module), *conversion.recipe[1:])
        return
    for name in (
        CONVERSION,
        SHORTCUTS,
        *(norms.ATTRIBUTES if is_trainable_norm else ["bnorm_blocks"]),
    ):
        vars(module).pop(name, None)
    if is_trainable_norm:
        statistics.narrow(module)
        compat.compile_whole_call(module, False)


def twin(module: Any) -> Any:
    """A reverted copy of the module and its children, which shares their tensors."""
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copied = copy.copy(module)
    vars(copied).update({n: t.copy() for n, t in vars(copied).items() if isinstance(t, dict)})
    for name, child in tables.children(module):
        copied.register_module(name, twin(child))
    revert_module(copied)
    return copied


def _needs_twin(norm: Any) -> bool:
    """Whether `jit.script`, which compiles the class's own code, could not take the norm."""
    if used := norms.choices(norm):
        raise TypeError(f"torch.jit.script cannot compile a norm with the option {min(used)}")
    dtypes = {t.dtype for t in (norm.weight, norm.running_mean) if t is not None}
    return len(dtypes) > 1 or hasattr(type(norm), "bnorm_base")


def _scriptable(model: nn.Module) -> Any:
    """The module that `jit.script` should compile, which is this one unless a norm needs a twin.

    The whole model gets one, since PyTorch would put a norm's own into the caller's model.
    """
    needs = [_needs_twin(module) for module in model.modules() if norms.is_trainable_norm(module)]
    return twin(model) if any(needs) else model


def prepare_for_scripting() -> None:
    if not hasattr(nn.Module, "__prepare_scriptable__"):
        nn.Module.__prepare_scriptable__ = _scriptable  # type: ignore[attr-defined]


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
