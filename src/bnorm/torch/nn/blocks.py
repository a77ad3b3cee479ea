"""The `mask`, `pause_updates` and `pool_updates` blocks that a layer is in.

A block holds in every thread, and for the replicas that `nn.DataParallel` makes from a layer's
`__dict__`. Blocks may end in any order, and one that has ended holds for nobody.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import NoneType
from typing import Any

from bnorm.torch import compat, context
from bnorm.torch.dispatch.masks import BlockMask

PAUSED = "paused"
_changing = threading.RLock()
# The blocks that this thread or task has entered. Any other that is open overlaps with a new one.
_entered: ContextVar[tuple[object, ...]] = ContextVar("bnorm blocks", default=())


class Receipt:
    """A block's value that shows whether bnorm has run the layer, as it then asks for the mask."""

    is_signed = False


class _Setting:
    """What one block gives one layer: a mask, `PAUSED`, a pool or a `Receipt`, and then None."""

    def __init__(self, block: object, layer: Any, value: Any) -> None:
        self.block, self.layer_id, self.value = block, id(layer), value


class Blocks:
    """A layer's `bnorm_blocks`, the outermost first. A deep copy or a pickle is in none."""

    def __init__(self, settings: list[_Setting]) -> None:
        self.settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()


def _open(layer: Any) -> list[_Setting]:
    blocks = layer.bnorm_blocks
    return [] if blocks is None else [s for s in blocks.settings if s.value is not None]


def padding_of(layer: Any) -> BlockMask | None:
    """The mask of the innermost `mask` block."""
    if layer.bnorm_blocks is None:
        return None
    found = None
    for setting in _open(layer):
        if isinstance(setting.value, BlockMask):
            found = setting.value
        elif isinstance(setting.value, Receipt):
            setting.value.is_signed = True
    return found


def updates_of(layer: Any) -> Any:
    """Where the layer's updates go: None if to its buffers, or else `PAUSED` or a pool.

    A pool is the mean, variance and count of the outermost `pool_updates` block.
    """
    if layer.bnorm_blocks is None:
        return None
    found = [s.value for s in _open(layer) if isinstance(s.value, str | tuple)]
    if any(isinstance(value, str) for value in found):
        return PAUSED
    return found[0] if found else None


def _has_the_mask_of_another(layer: Any) -> bool:
    return any(
        isinstance(s.value, BlockMask) and s.layer_id == id(layer) and s.block not in _entered.get()
        for s in _open(layer)
    )


def _refresh(layer: Any, *new: _Setting) -> None:
    if hasattr(layer, "bnorm_blocks"):  # It may have been reverted inside the block.
        settings = [*_open(layer), *new]
        vars(layer)["bnorm_blocks"] = Blocks(settings) if settings else None


@contextmanager
def entered(values: Mapping[Any, Any]) -> Iterator[None]:
    """Inside the block each layer has its value, as `_Setting` describes it."""
    block = object()
    settings = {layer: _Setting(block, layer, value) for layer, value in values.items()}
    masked = [layer for layer, value in values.items() if isinstance(value, BlockMask)]
    try:
        with _changing:
            # On a GPU, a backward pass has another thread than the code that waits for it.
            if compat.graph_task() == -1 and any(map(_has_the_mask_of_another, masked)):
                raise RuntimeError(
                    "the model is in a mask block of another thread or task, which holds for all "
                    "of them; take turns, or give each its own copy of the model"
                )
            _entered.set((*_entered.get(), block))
            for layer, setting in settings.items():
                _refresh(layer, setting)
        yield
    finally:
        with _changing:
            for layer, setting in settings.items():
                setting.value = None
                _refresh(layer)
            _entered.set(tuple(other for other in _entered.get() if other is not block))


def call_inside(value: Any, call: Callable[..., Any], layer: Any, /, *args: Any, **kw: Any) -> Any:
    """Do `call(layer, ...)` in a block of that layer alone. The compiler can trace this."""
    if not context.is_compiling():
        with entered({layer: value}):
            return call(layer, *args, **kw)
    outer = layer.bnorm_blocks
    layer.bnorm_blocks = Blocks([*_open(layer), _Setting(None, None, value)])
    try:
        return call(layer, *args, **kw)
    finally:
        layer.bnorm_blocks = outer
