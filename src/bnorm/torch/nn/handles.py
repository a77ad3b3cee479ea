"""Opening pickles of 0.2.0 in which a converted module's method is kept as an attribute.

Such a method was bound to a handle, and the pickle asks the handle for it by its function's name.
"""

from collections.abc import Callable
from types import NoneType
from typing import Any

from torch import nn

from bnorm.torch import compat
from bnorm.torch.fusion.entries import CONVERSION

_RENAMED = {
    "_train": "train",
    "_cast": compat.CAST,
    "_register_buffer": "register_buffer",
    "_reset": "reset_running_stats",
    "_scriptable": "__prepare_scriptable__",
    "_reduce": "__reduce_ex__",
    "_replicate": "_replicate_for_data_parallel",
}


class _Handle:
    def __init__(self, module: nn.Module) -> None:
        self.bnorm_module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.bnorm_module, _RENAMED.get(name, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()


def handle_for(module: nn.Module, restore: Callable[..., nn.Module], recipe: Any) -> _Handle:
    """Convert the module if the pickle has not yet, and return an object that has its methods."""
    if getattr(module, CONVERSION) is None:
        sample = restore(type(module), *recipe)
        vars(module).update(vars(sample) | vars(module))
    return _Handle(module)
