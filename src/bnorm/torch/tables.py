"""Fast look-ups in a module's private tables of parameters, buffers and children.

As in `compat`, each has a fallback on the public API.
"""

import functools
import operator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bnorm.torch.compat import CONVOLVES, HAS_TABLES, is_pytorchs_own

CHILDREN = "_modules"
"""The attribute that holds a module's children. If PyTorch renamed it, `fold` would prove less."""
UPDATED = ("running_mean", "running_var", "running_count", "num_batches_tracked", "_buffers")
"""Through these attributes code can see what a norm changes when it runs."""
OF_LAYERS = {"weight", "bias"}
OF_NORMS = {*OF_LAYERS, "running_mean", "running_var", "num_batches_tracked"}
_GETATTR = nn.Module.__getattr__ if is_pytorchs_own(nn.Module.__getattr__, "__getattr__") else None
tables_in = operator.itemgetter("_parameters", "_buffers", "_modules")
"""Gets them from the `__dict__` of a module whose class `leaves_to_tables`."""


@functools.lru_cache(1024)
def _namespaces(cls: type[Any]) -> tuple[Any, ...]:
    """Live views of the names that a module's classes define, beyond those of every module."""
    return tuple(vars(base).keys() for base in cls.__mro__ if base not in (nn.Module, object))


def leaves_to_tables(cls: Any, names: set[str] = OF_NORMS) -> bool:
    """Whether nothing in a module's class comes before its tables, for these attributes."""
    for defined in _namespaces(cls):
        if not defined.isdisjoint(names):
            return False
    is_usual = cls.__getattr__ is _GETATTR and cls.__getattribute__ is object.__getattribute__
    return is_usual and HAS_TABLES


def _finds_in_tables(module: Any, names: set[str]) -> bool:
    """Whether Python's own look-up of these attributes would end in the module's tables.

    It takes a microsecond for each to get there, but a property or an attribute may come first.
    """
    return (
        not is_dynamo_compiling()
        and leaves_to_tables(type(module), names)
        and module.__dict__.keys().isdisjoint(names)
    )


def tensors_of_norm(norm: Any, is_left_to_tables: bool = False) -> tuple[Any, ...]:
    """A norm's running mean and variance, weight, bias, running count and batch counter.

    `is_left_to_tables` says that `leaves_to_tables` is known to hold for its class.
    """
    if (
        norm.__dict__.keys().isdisjoint(OF_NORMS)
        if is_left_to_tables
        else _finds_in_tables(norm, OF_NORMS)
    ):
        buffers, parameters = norm._buffers, norm._parameters
        try:
            return (
                buffers["running_mean"],
                buffers["running_var"],
                parameters["weight"],
                parameters["bias"],
                buffers.get("running_count"),
                buffers["num_batches_tracked"],
            )
        except KeyError:
            pass
    count, counter = buffer(norm, "running_count"), getattr(norm, "num_batches_tracked", None)
    return norm.running_mean, norm.running_var, norm.weight, norm.bias, count, counter


def tensors_of_layer(layer: Any) -> tuple[Any, Any]:
    """A convolution's weight and bias. The weight is None if other code computes one of them."""
    if _finds_in_tables(layer, OF_LAYERS):
        try:
            return layer._parameters["weight"], layer._parameters["bias"]
        except KeyError:
            pass
    is_computed = any(hasattr(type(layer), name) for name in OF_LAYERS)
    return (None, None) if is_computed else (layer.weight, layer.bias)


def tensors_in_tables(layer: Any) -> tuple[Any, Any] | None:
    """The weight and bias of a layer whose class `leaves_to_tables`. It is None if the layer itself
    has another attribute of those names, or a method of its own to convolve with."""
    state = layer.__dict__
    if "weight" in state or "bias" in state or CONVOLVES in state:
        return None
    parameters = state["_parameters"]
    return (parameters["weight"], parameters["bias"]) if parameters.keys() >= OF_LAYERS else None


def buffer(module: Any, name: str) -> Any:
    """The module's buffer of that name, or None if it has none."""
    return module._buffers.get(name) if HAS_TABLES else getattr(module, name, None)


def put_buffer(module: Any, name: str, tensor: Tensor) -> None:
    """Replace an existing buffer, bypassing whatever the module does to newly assigned ones."""
    if HAS_TABLES:
        module._buffers[name] = tensor
    else:
        setattr(module, name, tensor)


def child(module: Any, name: str) -> Any:
    """A faster `getattr` for submodules, which that finds only after a failed lookup."""
    if _finds_in_tables(module, {name}) and name in module._modules:
        return module._modules[name]
    return getattr(module, name)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A module's children with their names. One that is registered twice is listed twice."""
    if HAS_TABLES:
        return [(name, child) for name, child in module._modules.items() if child is not None]
    named = module.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in named if name and "." not in name]
