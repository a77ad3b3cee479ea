"""Converting a `torch.fx.GraphModule`, which writes its `forward` anew and copies itself."""

from collections.abc import Callable
from typing import Any

from torch import nn

from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import Around, Conversion
from bnorm.torch.fusion.entries import CONVERSION


def _as_reverted(method: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the method on the reverted module, and convert that again with the code it has then."""
    del vars(module)[CONVERSION]
    try:
        return method(module, *args, **kwargs)
    finally:
        convert(module)


def _deepcopy(*arguments: Any) -> nn.Module:
    return convert(_as_reverted(*arguments))


def _reduce(*arguments: Any) -> tuple[Any, ...]:
    rebuild, given, *rest = _as_reverted(*arguments)
    return restore, (rebuild, given), *rest


_AROUND: dict[str, Callable[..., Any]] = {
    "recompile": _as_reverted,
    "__reduce_package__": _as_reverted,
    "__deepcopy__": _deepcopy,
    "__reduce__": _reduce,
}


def convert(module: nn.Module) -> nn.Module:
    cls = type(module)
    around = [Around(getattr(cls, name), function) for name, function in _AROUND.items()]
    vars(module)[CONVERSION] = Conversion([*methods.reachable(cls).values(), *around], None)
    return module


def restore(rebuild: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """Rebuild a pickled graph module and convert it. Pickles name this function."""
    return convert(rebuild(*arguments))
