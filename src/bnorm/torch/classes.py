"""The functions that pickles of converted modules name. Their names and arguments must stay."""

from typing import Any

from torch import nn

from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.nn import layers
from bnorm.torch.nn.converting import block_conversion
from bnorm.torch.nn.layers import empty_synchronized, norm_conversion

__all__ = ["block_conversion", "empty_synchronized", "norm_conversion", "restore"]


def restore(original: Any, kind: str, description: tuple[Any, ...]) -> nn.Module:
    """Make an empty converted module, for a pickle of 0.1.0 or 0.2.0."""
    if kind.startswith("synchronized"):
        module = empty_synchronized(original, kind.split()[1], description)
    elif kind == "block":
        module = original.__new__(original)
        vars(module)[CONVERSION] = block_conversion(original)
    else:
        layers.attach(module := original.__new__(original), kind, description)
    if hasattr(module, "skip_nonfinite"):
        vars(module)["skip_nonfinite"] = False  # Unless the pickle says more, that was the default.
    return module
