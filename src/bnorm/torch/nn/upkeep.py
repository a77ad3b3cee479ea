"""What a converted norm does around PyTorch's methods that call a module or set its state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bnorm import backends
from bnorm.torch import compat, patches, tables
from bnorm.torch.dispatch import devices, first_runs
from bnorm.torch.fusion.converted import Around, Method
from bnorm.torch.nn import replacements, resets, statistics

Original = Callable[..., Any]


def _train(train: Original, layer: Any, *args: Any) -> Any:
    result = train(layer, *args)
    if layer.bnorm_frozen is not None:
        layer.training = False
    return result


def _cast(cast: Original, layer: Any, convert: Original, *args: Any) -> Any:
    before = statistics.of(layer)
    widened = [t for t in before.values() if layer.online or t is before["running_count"]]

    def narrowing(t: Tensor) -> Any:
        """What bnorm has made float64 must not go to a device that lacks it."""
        if any(t is own for own in widened) and t.dtype == torch.float64:
            t = t.to(devices.widest(convert(t.new_empty(0, dtype=torch.float32)).device))
        return convert(t)

    result = cast(layer, narrowing, *args)
    statistics.widen(layer, before)
    statistics.place_skipped(layer)
    return result


def _register_buffer(register: Original, layer: Any, name: str, tensor: Any, *args: Any) -> None:
    """Widen a running statistic first. Assignments come here too."""
    register(layer, name, statistics.admitted(layer, name, tensor), *args)


def _set_attribute(set_attribute: Original, layer: Any, name: str, value: Any) -> None:
    if name == "training":
        first_runs.note_new_mode(layer)
    if name != "momentum" or layer.bnorm_frozen is None:
        set_attribute(layer, name, value)
        return
    resets.undo_if_mistaken(layer)
    resets.note_before_momentum(layer)
    set_attribute(layer, name, value)
    resets.undo_if_mistaken(layer)


def _reset(reset: Original, layer: Any) -> None:
    resets.note_before(layer, *resets.BUFFERS)
    reset(layer)
    if (count := tables.buffer(layer, "running_count")) is not None:
        count.zero_()
    statistics.forget_skipped(layer)


def _load(load: Original, layer: Any, *args: Any) -> None:
    """Statistics that are loaded owe nothing to what the layer has been through."""
    load(layer, *args)
    layer.bnorm_before_reset = None
    resets.remember(layer)
    statistics.forget_skipped(layer)


def _set_state(set_state: Original, layer: Any, state: Any) -> None:
    """In pickles of 0.1.0 and 0.2.0, the back end "cpu" is the default one."""
    set_state(layer, state)
    resets.remember(layer)
    if layer.backend == "cpu":
        layer.backend = backends.AUTO


_AROUND: dict[tuple[Any, str], Callable[..., Any]] = {
    (nn.Module, "train"): _train,
    (nn.Module, compat.CAST): _cast,
    (nn.Module, "register_buffer"): _register_buffer,
    (nn.Module, "__setstate__"): _set_state,
    (compat.BatchNormBase.__base__, compat.LOAD): _load,
    (nn.Module, "__setattr__"): _set_attribute,
    (compat.BatchNormBase.__base__, "reset_running_stats"): _reset,
}


def methods() -> list[Method]:
    found = ((patches.stock_method(*place), around) for place, around in _AROUND.items())
    own: list[Method] = [Around(function, around) for function, around in found if function]
    if call := patches.stock_method(nn.Module, compat.OWN_CALL):
        own.append(Around(call, replacements.around_call, condition=replacements.CONDITION))
    return own
