"""Keeping a layer's running statistics wide, and a frozen layer's from being lost.

`layer` is any module with the attributes of `norms.ATTRIBUTES`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bnorm.core import options
from bnorm.torch import compat
from bnorm.torch.dispatch.standard import NARROW

NAMES = ("running_mean", "running_var", "running_count")
# The values of `convert`'s argument `statistics`.
FLOAT32, MODEL = "float32", "model"
_INITIAL = {"running_mean": 0, "running_var": 1}


def of(layer: Any) -> dict[str, Any]:
    return {name: compat.buffer(layer, name) for name in NAMES}


def _wider_dtype(layer: Any, name: str, buffer: Any) -> torch.dtype | None:
    """None if the buffer may stay as it is."""
    if name not in NAMES or not isinstance(buffer, Tensor) or is_lazy(buffer):
        return None
    if layer.online or name == "running_count":
        return None if buffer.dtype == torch.float64 else torch.float64
    return torch.float32 if buffer.dtype in NARROW and layer.bnorm_statistics != MODEL else None


def widen(layer: Any, before: dict[str, Any] | None = None) -> None:
    """Where a running statistic has become too narrow, take it from `before` instead."""
    for name, now in of(layer).items():
        if wide := _wider_dtype(layer, name, now):
            source = now if before is None or before[name].is_meta else before[name]
            setattr(layer, name, source.to(now.device, wide))


def widen_in_place(layer: Any) -> None:
    """Before an update, for buffers that came in past the module's methods, as through `.data`.

    Whoever put them there may hold them still, and expects to see the update.
    """
    for name, buffer in of(layer).items():
        if wide := _wider_dtype(layer, name, buffer):
            with torch.inference_mode(buffer.is_inference()):
                buffer.data = buffer.data.to(wide)


def fit_to_options(layer: Any) -> None:
    """After they have been set. Some need a count for each channel, or wider statistics."""
    chosen = options.Options(**options.of_layer(layer))
    keeps_count = chosen.keeps_count(layer.track_running_stats, layer.momentum)
    if keeps_count and compat.buffer(layer, "running_count") is None:
        # An online layer counts values, and with none it starts from the first that it sees.
        seen = 0 if layer.online else layer.num_batches_tracked
        layer.register_buffer("running_count", torch.zeros_like(layer.running_mean).double() + seen)
    widen(layer)


def check_options(norm: Any, chosen: options.Options, statistics: str | None) -> None:
    """For a norm that may have yet to be converted."""
    needs_count = chosen.keeps_count(norm.track_running_stats, norm.momentum)
    if chosen.online and statistics == MODEL:
        raise ValueError("online=True needs float64 statistics, but statistics is 'model'")
    if needs_count and is_lazy(norm.running_mean):
        raise ValueError("it is lazy and needs a count for each channel; call the model once first")


def choose(layer: Any, statistics: str | None) -> None:
    """Apply `convert`'s argument, where None leaves the layer's own choice, and its options."""
    was_widened = layer.bnorm_statistics == FLOAT32 and statistics == MODEL
    layer.bnorm_statistics = statistics or layer.bnorm_statistics
    if was_widened:
        narrow(layer)
    fit_to_options(layer)


def narrow(layer: Any) -> None:
    """PyTorch's own layers want them in the dtype of their weight."""
    # Under `torch.fx` the attribute is a proxy.
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is not None and weight.dtype in NARROW:
        for name in _INITIAL:
            if (buffer := compat.buffer(layer, name)) is not None and not is_lazy(buffer):
                setattr(layer, name, buffer.to(weight.dtype))


def admitted(layer: Any, name: str, buffer: Any) -> Any:
    """What is stored when that buffer is registered or assigned."""
    if name in _INITIAL:
        _note_before_reset(layer, name)
    wide = _wider_dtype(layer, name, buffer)
    return buffer if wide is None else buffer.to(wide)


def _are_initial(layer: Any) -> bool:
    buffers = {compat.buffer(layer, name): value for name, value in _INITIAL.items()}
    return all(
        buffer is not None and not buffer.is_meta and bool((buffer == value).all())
        for buffer, value in buffers.items()
    )


def _note_before_reset(layer: Any, *names: str) -> None:
    """Before a frozen layer's statistics are changed, in case that proves to be a mistake."""
    if layer.bnorm_frozen is not None:
        _, noted = layer.bnorm_before_reset or (None, {})
        buffers = layer.named_buffers(recurse=False)
        new = {n: t.clone() for n, t in buffers if n in names and not (is_lazy(t) or t.is_meta)}
        layer.bnorm_before_reset = layer.momentum, noted | new


def reset(layer: Any, reset_as_pytorch: Callable[[], None]) -> None:
    _note_before_reset(layer, *NAMES, "num_batches_tracked")
    reset_as_pytorch()
    if (count := compat.buffer(layer, "running_count")) is not None:
        count.zero_()


def undo_reset(layer: Any) -> None:
    """Weight averaging resets every norm and sets its momentum, to estimate the statistics anew.

    A frozen norm would estimate nothing, and so gets its statistics back. A reset after which the
    momentum is the same number as before is meant to last.
    """
    momentum, buffers = layer.bnorm_before_reset
    layer.bnorm_before_reset = None
    if (layer.momentum is None or layer.momentum != momentum) and _are_initial(layer):
        for name, old in buffers.items():
            if (now := compat.buffer(layer, name)) is not None and now.shape == old.shape:
                now.data.copy_(old)
