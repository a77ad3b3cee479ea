"""Converting a `torch.fx.GraphModule`, which writes its `forward` anew and copies itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import module_of
from bnorm.torch.nn import handles


def convert(module: nn.Module) -> nn.Module:
    functions = {name: method.function for name, method in methods.reachable(type(module)).items()}
    functions |= {name: _as_reverted(name) for name in ("recompile", "__reduce_package__")}
    functions |= {"__deepcopy__": _deepcopy, "__reduce_ex__": _reduce}
    handles.attach(module, handles.Conversion(functions, {}, restore, ()))
    return module


@contextmanager
def _reverted(owner: Any) -> Iterator[Any]:
    """Revert the module for the block, and then convert it again with the code that it has then."""
    module = module_of(owner)
    was_converted = handles.handle_of(module) is not None
    handles.detach(module)
    try:
        yield module
    finally:
        if was_converted:
            convert(module)


def _as_reverted(name: str) -> Callable[..., Any]:
    """A method that calls the module's own method `name` while the module is reverted."""

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        with _reverted(owner) as module:
            return getattr(module, name)(*args, **kwargs)

    return method


def _deepcopy(owner: Any, memo: dict[int, Any]) -> nn.Module:
    with _reverted(owner) as module:
        return convert(module.__deepcopy__(memo))


def _reduce(owner: Any, protocol: int) -> tuple[Any, ...]:
    with _reverted(owner) as module:
        rebuild, arguments, *rest = module.__reduce_ex__(protocol)
    return restore, (rebuild, arguments), *rest


def restore(rebuild: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """Rebuild a pickled graph module and convert it. Pickles name this function."""
    return convert(rebuild(*arguments))
