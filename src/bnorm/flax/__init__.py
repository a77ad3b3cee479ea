"""bnorm for Flax: `linen.BatchNorm` and `nnx.BatchNorm`, to put in the place of Flax's."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bnorm.flax import linen, nnx

__all__ = ["linen", "nnx"]


def __getattr__(name: str) -> Any:
    """Each is imported on use, so that neither needs the other half of Flax to work."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
