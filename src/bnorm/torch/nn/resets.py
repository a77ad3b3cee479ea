"""Giving a frozen layer its statistics back, when weight averaging has reset them."""

from typing import Any

from torch.nn.parameter import is_lazy

from bnorm.torch import compat

INITIAL = {"running_mean": 0, "running_var": 1}
BUFFERS = (*INITIAL, "running_count", "num_batches_tracked")


def _are_initial(layer: Any) -> bool:
    buffers = {compat.buffer(layer, name): value for name, value in INITIAL.items()}
    return all(
        buffer is not None and not buffer.is_meta and bool((buffer == value).all())
        for buffer, value in buffers.items()
    )


def note_before(layer: Any, *names: str) -> None:
    """Save these buffers of a frozen layer, in case the coming change proves to be a mistake."""
    if layer.bnorm_frozen is not None:
        momentum, noted = layer.bnorm_before_reset or (layer.momentum, {})
        buffers = layer.named_buffers(recurse=False)
        new = {n: t.clone() for n, t in buffers if n in names and not (is_lazy(t) or t.is_meta)}
        layer.bnorm_before_reset = momentum, noted | new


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
        for name, old in buffers.items():
            if (now := compat.buffer(layer, name)) is not None and now.shape == old.shape:
                now.data.copy_(old)
