"""Giving every norm of a model one padding mask, for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bnorm.core import checks
from bnorm.torch import compat
from bnorm.torch.dispatch import devices, functional, masks
from bnorm.torch.fusion.folded import Folded
from bnorm.torch.nn import blocks
from bnorm.torch.tools.conversion import check_model, converted_norms


def _padding(given: Any, dim: int) -> masks.BlockMask:
    try:
        values = torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError):
        kind = type(given).__name__
        raise TypeError(f"mask_or_lengths is a {kind}, but must be a tensor or a list") from None
    if checks.integer("dim", dim) == 0:
        raise ValueError("dim is 0, which is the batch, but must be the axis that is padded")
    if values.dim() == 0:
        raise ValueError(f"mask_or_lengths is {values.item()}, but needs an axis for the batch")
    if values.dim() > 1 or values.dtype == torch.bool:
        return masks.BlockMask(functional.as_mask(values).clone(), None, dim)
    if values.is_floating_point() and len(values):
        raise TypeError(f"the lengths have dtype {values.dtype}, but must be integers")
    is_readable = len(values) > 0 and devices.is_host(values.device)
    shortest, longest = torch.stack(values.aminmax()).tolist() if is_readable else (0, 0)
    if shortest < 0:
        raise ValueError(f"a length is {shortest}, but none may be negative")
    return masks.BlockMask(values.clone(), longest, dim)


@contextmanager
def mask(model: nn.Module, mask_or_lengths: Any, *, dim: int = -1) -> Iterator[None]:
    """Inside the block every norm of the model acts as `norm(x, mask)`, also if it is run again.

    Norms that have not been converted are converted first, and stay so. A size that does not match
    a norm's input raises when that norm is called. The block holds in every thread, and so another
    thread's that overlaps with it is refused.

    Args:
        mask_or_lengths: `(N,)` integer lengths, or a boolean or 0/1 mask that is true where there
            is data: of shape `(N, T)`, or that of the input without its channels. One of shape
            `(N,)` must be boolean.
        dim: Which of the input's axes, not counting the channels, is `T`.
    """
    padding = _padding(mask_or_lengths, dim)
    check_model(model)
    if any(isinstance(module, Folded) for module in model.modules()):
        raise ValueError("the model has folded norms, which can no longer zero the padding")
    named = converted_norms(model, "take a mask", stacklevel=4)
    padding.names = {id(norm): name for name, norm in named.items()}
    padding.is_in_backward = compat.graph_task() != -1
    with blocks.entered(dict.fromkeys(named.values(), padding)):
        yield
