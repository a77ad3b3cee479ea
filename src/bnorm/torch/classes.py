"""The classes that converted modules take on: subclasses with the names of their originals.

A class, unlike a function stored on the module, stays right in a copy or replica of it.
"""

import functools
from typing import Any

from torch import nn

from bnorm.torch import foreign
from bnorm.torch.fusion.methods import fused_methods
from bnorm.torch.layers import Layer, scriptable
from bnorm.torch.synchronized import SyncBatchNorm

_MIXINS: dict[str, tuple[type[Any], ...]] = {
    "block": (),
    "layer": (Layer,),
    "synchronized layer": (SyncBatchNorm,),
    "synchronized trainable": (foreign.Trainable, SyncBatchNorm),
    "trainable": (foreign.Trainable,),
    "frozen": (foreign.Frozen,),
}
# Converted classes that no module has any more are few and small, and so are made anew if needed.
_REMEMBERED = 1024


def restore(original: Any, kind: str, description: tuple[Any, ...]) -> nn.Module:
    """What pickles of converted modules call. Its name and arguments must not change."""
    cls = converted(original, kind, foreign.Description(*description))
    return cls.__new__(cls)


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    cls = type(self)
    reduced = cls.bnorm_original.__reduce_ex__(self, max(protocol, 2))
    if "bnorm_recipe" not in vars(cls):
        return reduced  # type: ignore[no-any-return]
    return restore, cls.bnorm_recipe, *reduced[2:]


@functools.lru_cache(_REMEMBERED)
def converted(original: Any, kind: str, description: foreign.Description) -> type[nn.Module]:
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": _reduce,
        "__prepare_scriptable__": scriptable,
        "bnorm_original": original,
        "bnorm_recipe": (original, kind, tuple(description)),
        **(fused_methods(original) if kind == "block" else {"bnorm_description": description}),
    }
    return type(original)(original.__name__, (*_MIXINS[kind], original), namespace)  # type: ignore[no-any-return]


def original_of(module: nn.Module) -> type[nn.Module] | None:
    return vars(type(module)).get("bnorm_original")
