"""Keeping a layer's running statistics wide enough.

`layer` is any module with the attributes of `norms.ATTRIBUTES`.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bnorm.core import options
from bnorm.torch import tables
from bnorm.torch.dispatch.devices import widest
from bnorm.torch.dispatch.standard import HALF_DTYPES
from bnorm.torch.nn import resets

NAMES = ("running_mean", "running_var", "running_count")
# The values of `convert`'s argument `statistics`.
FLOAT32, MODEL = "float32", "model"


def of(layer: Any) -> dict[str, Any]:
    """The layer's running statistics by their names, with None for any that it lacks."""
    return {name: tables.buffer(layer, name) for name in NAMES}


def _wider_dtype(layer: Any, name: str, buffer: Any) -> torch.dtype | None:
    """The dtype to which the buffer has to be widened, or None if it may stay as it is."""
    if name not in NAMES or not isinstance(buffer, Tensor) or is_lazy(buffer):
        return None
    if layer.online or name == "running_count":
        return None if buffer.dtype == (wide := widest(buffer.device)) else wide
    is_narrow = buffer.dtype in HALF_DTYPES and layer.bnorm_statistics != MODEL
    return torch.float32 if is_narrow else None


def moved(t: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """`t` in that dtype, on the device of `like`. Either device may lack float64."""
    if t.device == like.device:
        return t.to(dtype)
    return t.to(like.device).to(dtype) if dtype == torch.float64 else t.to(dtype).to(like.device)


def widen(layer: Any, before: dict[str, Any] | None = None) -> None:
    """Widen the running statistics that are too narrow.

    `before` has the buffers from before a cast, which are used so that no digits are lost.
    """
    for name, now in of(layer).items():
        if wide := _wider_dtype(layer, name, now):
            source = now if before is None or before[name].is_meta else before[name]
            setattr(layer, name, moved(source, now, wide))


def widen_in_place(layer: Any) -> None:
    """Before an update, widen buffers that bypassed the module's methods, as through `.data`.

    They stay the same tensors, since whoever put them there may expect to see the update.
    """
    for name in NAMES:
        buffer = tables.buffer(layer, name)
        if buffer is None or (
            buffer.dtype is torch.float32 and name in resets.INITIAL and not layer.online
        ):
            continue
        if wide := _wider_dtype(layer, name, buffer):
            with torch.inference_mode(buffer.is_inference()):
                buffer.data = buffer.data.to(wide)


def fit_to_options(layer: Any, given: Container[str]) -> None:
    """Give the layer the counts or the wider statistics that its options need.

    `given` has the names of the options that the caller has chosen.
    """
    mean = layer.running_mean
    if _needs_count(layer, given) and tables.buffer(layer, "running_count") is None:
        # An online layer counts values, and with none it starts from the first that it sees.
        seen = 0 if layer.online else layer.num_batches_tracked
        zeros = torch.zeros_like(mean, dtype=widest(mean.device))
        layer.register_buffer("running_count", zeros + seen)
    place_skipped(layer)
    widen(layer)


def check_options(
    norm: Any, chosen: options.Options, given: Container[str], statistics: str | None
) -> None:
    """Raise if a norm, which may have yet to be converted, cannot take these options."""
    needs_count = chosen.keeps_count(norm.track_running_stats, norm.momentum, given)
    if chosen.online and statistics == MODEL:
        raise ValueError("online=True needs float64 statistics, but statistics is 'model'")
    if needs_count and is_lazy(norm.running_mean):
        raise ValueError("it is lazy and needs a count for each channel; call the model once first")


def choose(layer: Any, statistics: str | None, chosen: dict[str, Any]) -> None:
    """Apply `convert`'s options and its `statistics`, where None leaves the layer's own choice."""
    was_widened = layer.bnorm_statistics == FLOAT32 and statistics == MODEL
    was_online, needed_count = layer.online, _needs_count(layer, options.KEYWORDS)
    layer.bnorm_statistics = statistics or layer.bnorm_statistics
    vars(layer).update(chosen)
    is_needless = not _needs_count(layer, options.KEYWORDS) or was_online != layer.online
    if needed_count and is_needless and tables.buffer(layer, "running_count") is not None:
        layer.register_buffer("running_count", None)
    if was_online and not layer.online:
        _cast(layer, torch.get_default_dtype() if layer.weight is None else layer.weight.dtype)
    if was_widened:
        narrow(layer)
    fit_to_options(layer, chosen)


def store(results: list[tuple[Tensor, Any]]) -> None:
    """Copy each value into its buffer. After an error or an interrupt, no buffer has changed."""
    before = [buffer.clone() for buffer, _ in results]
    try:
        for buffer, value in results:
            buffer.copy_(torch.as_tensor(value))
    except BaseException:
        for (buffer, _), old in zip(results, before, strict=True):
            buffer.copy_(old)
        raise


def momentum_of(layer: Any, count: Any, counter: Any) -> Any:
    """The momentum of the layer's next update, given the counts that the update will use.

    For `momentum=None` it follows from the batch `counter`. It is 0 without one, and with a `count`
    for each channel, which the update then goes by.
    """
    if layer.momentum is not None:
        return layer.momentum
    if counter is None or count is not None:
        return 0.0
    return 1 / (counter + 1).to(widest(counter.device))


def batches_taken(layer: Any, mean: Tensor, counter: Tensor) -> Tensor:
    """For `momentum=None` without a `running_count`, how many batches each channel has taken.

    That is the layer's count of batches, less those that the channel has skipped.
    """
    skipped, dtype = layer.bnorm_skipped, widest(mean.device)
    if skipped is None or skipped.shape != mean.shape:
        return torch.zeros_like(mean, dtype=dtype) + counter
    return (counter - moved(skipped, mean, dtype)).clamp_(min=0)


def _store_skipped(layer: Any, skipped: Tensor) -> None:
    """Write to the tensor that is there if it can serve, since a captured graph goes on using it.

    A clone of the layer may share that tensor, so it names the counter that it belongs to. It is
    float32, which every device has.
    """
    old, owner = layer.bnorm_skipped, id(tables.buffer(layer, "num_batches_tracked"))
    is_own = getattr(old, "bnorm_owner", None) == owner
    if is_own and (old.shape, old.device) == (skipped.shape, skipped.device):
        old.copy_(skipped)
        return
    with torch.inference_mode(False):
        vars(layer)["bnorm_skipped"] = skipped.to(torch.float32, copy=True)
    layer.bnorm_skipped.bnorm_owner = owner


def place_skipped(layer: Any) -> None:
    """With `momentum=None`, keep the counts of skipped batches where the running statistics are."""
    mean, skipped = tables.buffer(layer, "running_mean"), layer.bnorm_skipped
    if mean is None or is_lazy(mean) or mean.is_meta:
        return
    if skipped is not None:
        _store_skipped(layer, moved(skipped, mean, torch.float32))
    elif layer.momentum is None:
        _store_skipped(layer, torch.zeros_like(mean))


def note_skipped(layer: Any, taken: Tensor, counter: Tensor) -> None:
    """Note what the result of `batches_taken` has become. That is no part of `state_dict`."""
    if torch.compiler.is_compiling():
        layer.bnorm_skipped.copy_(counter - taken)
    else:
        _store_skipped(layer, counter - taken)


def forget_skipped(layer: Any) -> None:
    if layer.bnorm_skipped is not None:
        _store_skipped(layer, torch.zeros_like(layer.bnorm_skipped))


def _needs_count(layer: Any, given: Container[str]) -> bool:
    chosen = options.Options.of(layer)
    return chosen.keeps_count(layer.track_running_stats, layer.momentum, given)


def _cast(layer: Any, dtype: torch.dtype) -> None:
    for name in resets.INITIAL:
        if (buffer := tables.buffer(layer, name)) is not None and not is_lazy(buffer):
            setattr(layer, name, buffer.to(dtype))


@contextmanager
def narrow_meanwhile(layer: Any) -> Iterator[None]:
    """Inside the block the statistics have the weight's dtype, for code that expects PyTorch's.

    What that code changes in them is copied back to the wide ones.
    """
    dtype = getattr(layer.weight, "dtype", None)
    wide = {name: tables.buffer(layer, name) for name in resets.INITIAL if dtype in HALF_DTYPES}
    copies = {name: t.to(dtype) for name, t in wide.items() if t is not None and t.dtype != dtype}
    try:
        for name, copy in copies.items():
            tables.put_buffer(layer, name, copy)
        yield
    finally:
        for name, copy in copies.items():
            if tables.buffer(layer, name) is copy:
                wide[name].copy_(torch.where(copy == wide[name].to(dtype), wide[name], copy))
                tables.put_buffer(layer, name, wide[name])


def narrow(layer: Any) -> None:
    """Cast the running statistics to the dtype of a 16-bit weight, as PyTorch's layers want."""
    # Under `torch.fx` the attribute is a proxy.
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is not None and weight.dtype in HALF_DTYPES:
        _cast(layer, weight.dtype)


def admitted(layer: Any, name: str, buffer: Any) -> Any:
    """The tensor to store when `buffer` is registered or assigned, which may be a wider copy."""
    if name in resets.INITIAL:
        resets.note_before(layer, name)
    wide = _wider_dtype(layer, name, buffer)
    return buffer if wide is None else buffer.to(wide)
