"""Giving a frozen layer its statistics back, when weight averaging has reset them."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bnorm.torch import tables

INITIAL = {"running_mean": 0, "running_var": 1}
BUFFERS = (*INITIAL, "running_count", "num_batches_tracked")


def is_frozen(module: Any) -> bool:
    return getattr(module, "bnorm_frozen", None) is not None


def _are_initial(layer: Any) -> bool:
    buffers = {tables.buffer(layer, name): value for name, value in INITIAL.items()}
    return all(
        buffer is not None and not buffer.is_meta and bool((buffer == value).all())
        for buffer, value in buffers.items()
    )


def _copies(layer: Any, names: Container[str]) -> dict[str, Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return {n: t.clone() for n, t in buffers if n in names and not (is_lazy(t) or t.is_meta)}


def remember(layer: Any) -> None:
    """Copy a frozen layer's buffers, since nothing announces a reset that writes to them."""
    vars(layer)["bnorm_remembered"] = _copies(layer, BUFFERS) if is_frozen(layer) else None


def follow_writes(layer: Any, mean: Any, var: Any) -> None:
    """Copy a frozen layer's statistics in each eager call: a write to `.data` leaves no trace."""
    if type(mean) is type(var) is Tensor and not mean.is_meta and mean.shape == var.shape:
        both = torch.stack((mean.detach(), var.detach()))
        vars(layer)["bnorm_remembered"] = (layer.bnorm_remembered or {}) | {"both": both}


def note_before(layer: Any, *names: str) -> None:
    """Save these buffers of a frozen layer, in case the coming change proves to be a mistake."""
    if layer.bnorm_frozen is not None:
        momentum, noted = layer.bnorm_before_reset or (layer.momentum, {})
        layer.bnorm_before_reset = momentum, noted | _copies(layer, names)


def note_before_momentum(layer: Any) -> None:
    """The reset may follow the change of momentum, or have come before it unannounced."""
    if layer.bnorm_before_reset is not None:
        return
    if _are_initial(layer):
        note_before(layer)
    elif layer.momentum is not None:
        note_before(layer, *BUFFERS)


def undo_if_mistaken(layer: Any) -> None:
    """Weight averaging resets every norm and sets its momentum, to estimate the statistics anew.

    A frozen norm would estimate nothing, and so gets its statistics back, whichever came first.
    A reset with the same number as momentum is meant to last.
    """
    if layer.bnorm_before_reset is None:
        return
    momentum, buffers = layer.bnorm_before_reset
    if (layer.momentum is None or layer.momentum != momentum) and _are_initial(layer):
        layer.bnorm_before_reset = None
        remembered = dict(layer.bnorm_remembered or {})
        remembered.update(zip(INITIAL, remembered.pop("both", ()), strict=False))
        for name, old in (remembered | buffers).items():
            if (now := tables.buffer(layer, name)) is not None and now.shape == old.shape:
                now.data.copy_(old)
