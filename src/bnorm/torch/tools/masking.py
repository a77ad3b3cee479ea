"""Giving every norm of a model one padding mask, for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bnorm.core import checks
from bnorm.torch import compat, context
from bnorm.torch.dispatch import functional, masks
from bnorm.torch.nn.folded import Folded
from bnorm.torch.nn.norms import is_layer
from bnorm.torch.tools.conversion import check_model, layers_of


def _padding(given: Any, dim: int) -> masks.Padding:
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
        return masks.Padding(functional.as_mask(values).clone(), None, dim)
    if values.is_floating_point() and len(values):
        raise TypeError(f"the lengths have dtype {values.dtype}, but must be integers")
    shortest, longest = torch.stack(values.aminmax()).tolist() if len(values) else (0, 0)
    if shortest < 0:
        raise ValueError(f"a length is {shortest}, but none may be negative")
    return masks.Padding(values.clone(), longest, dim)


@contextmanager
def mask(model: nn.Module, mask_or_lengths: Any, *, dim: int = -1) -> Iterator[None]:
    """Inside the block every norm of the model acts as `norm(x, mask)`, also if it is run again.

    Norms that have not been converted are, and stay so. A size that does not match a norm's input
    raises when that norm is called.

    Args:
        mask_or_lengths: `(N,)` integer lengths, or a boolean or 0/1 mask that is true where there
            is data: of shape `(N, T)`, or that of the input without its channels. One of shape
            `(N,)` must be boolean.
        dim: Which of the input's axes, not counting the channels, is `T`.
    """
    block = masks.Block(_padding(mask_or_lengths, dim), compat.next_node_number())
    check_model(model)
    if any(isinstance(module, Folded) for module in model.modules()):
        raise ValueError("the model has folded norms, which can no longer zero the padding")
    layers = list(layers_of(model, "take a mask").values())
    before = [layer.bnorm_padding for layer in layers]
    from_backward = context.is_recomputing()
    try:
        for layer in layers:
            layer.bnorm_padding = block.padding, from_backward
            if not from_backward:
                masks.remember(layer, block)
        yield
    finally:
        block.stop = compat.next_node_number()
        for layer, outer in zip(layers, before, strict=True):
            if is_layer(layer):  # It may have been reverted inside the block.
                layer.bnorm_padding = outer
