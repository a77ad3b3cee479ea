"""Refusing a call in which a replaced `forward` has passed over a norm's mask or options.

The replacement runs in any case. Only then can it be known whether it has called the original.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.parameter import UninitializedBuffer

from bnorm.torch.dispatch import collectives
from bnorm.torch.nn import blocks, norms, statistics

# Whether `self` is a converted norm whose `forward` is not bnorm's. Every call of a module asks,
# and after `compat.compile_whole_call` so does a compiled one.
CONDITION = (
    "self.bnorm_conversion is not None and self.bnorm_conversion.norm is not None "
    "and getattr(self.forward, '__func__', None) not in self.bnorm_conversion.flowing"
)


def _is_overridden(cls: Any) -> bool:
    """Whether the class has its `forward` from the body of a subclass, and not from a patch."""
    code = getattr(cls.forward, "__code__", None)
    return any(getattr(code, "co_qualname", "") == f"{b.__qualname__}.forward" for b in cls.__mro__)


def _at_stake(layer: Any) -> list[str]:
    """What only bnorm's own `forward` would do in this call."""
    chosen = norms.choices(layer)
    names = [n for n in chosen if n == "axis" or (layer.training and n != "backend")]
    found = [f"{name}={chosen[name]!r}" for name in names]
    if layer.training and blocks.updates_of(layer) is not None:
        found.append("its block of paused or pooled updates")
    if layer.training and layer.bnorm_is_synchronized:
        found += ["the other ranks"] * (collectives.describe(layer.process_group)[1] > 1)
    return found + ["its mask"] * (blocks.padding_of(layer) is not None)


def checked(call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do `call(layer, ...)`. If that drops anything, put the layer's buffers back and raise."""
    if not (at_stake := _at_stake(layer)):
        return call(layer, *args, **kwargs)
    buffers = layer.buffers(recurse=False)
    before = [(t, t.clone()) for t in buffers if not isinstance(t, UninitializedBuffer)]
    receipt = blocks.Receipt()
    y = blocks.call_inside(receipt, call, layer, *args, **kwargs)
    if receipt.is_signed:
        return y
    statistics.store(before)
    raise RuntimeError(
        f"the forward of a {type(layer).__name__} has been replaced by one that does not call the "
        f"original, and so would ignore {' and '.join(at_stake)}; call the original from it, or "
        "undo the replacement"
    )


def around_call(call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the call of a norm for which `CONDITION` holds."""
    if "forward" not in vars(layer) and _is_overridden(type(layer)):
        return call(layer, *args, **kwargs)
    return checked(call, layer, *args, **kwargs)
