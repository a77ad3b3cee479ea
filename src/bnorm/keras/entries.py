"""How a layer of Keras' comes to run bnorm's code, and whether it still runs Keras' own.

`convert` only marks a layer. The method is replaced on the class, and asks for that mark. A method
on the instance would go on using the original's weights in the copies that NNX makes.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from bnorm.keras import activating, compat

MARK = "bnorm_is_converted"
# Keras' own methods lie in the first. The entries and bnorm's layer lie in the second.
_KNOWN_FOLDERS = str(Path(keras.__file__).parent), str(Path(__file__).parent)
_ON_TORCH = keras.backend.backend() == "torch"


def is_marked(layer: Any) -> bool:
    return MARK in vars(layer)


def is_unpatched(function: Any) -> bool:
    """Whether a method is Keras' own or bnorm's. A wrapper can copy a name, but not the code."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_KNOWN_FOLDERS)


def install(
    cls: Any, name: str, ours: Callable[..., Any], applies: Callable[[Any], bool] = is_marked
) -> None:
    """Makes a method do `ours(own, self, ...)` if that `applies` to the instance, where `own` is
    the method as it was. A method that someone has patched is left to run."""
    own = getattr(cls, name)
    if not is_unpatched(own):
        return

    @functools.wraps(own)
    def entry(self: Any, *given: Any, **keywords: Any) -> Any:
        if applies(self):
            return ours(own, self, *given, **keywords)
        return own(self, *given, **keywords)

    setattr(cls, name, entry)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this code."""
    return _ON_TORCH and bool(sys.modules["torch"].compiler.is_compiling())


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of a function that sees no tensors, and that it cannot trace."""
    if not _ON_TORCH:
        return function
    from bnorm.torch.compat import outside_graphs

    return outside_graphs(function)


def _has_hooks(operation: Any) -> bool:
    if not (_ON_TORCH and isinstance(operation, keras.Layer)):
        return False
    from bnorm.torch.compat import are_modules_watched, hooks_in

    return are_modules_watched() or any(hooks_in(vars(operation)))


def is_unwatched(operation: Any) -> bool:
    """Whether nothing could tell if a call of this layer or operation were fused with another."""
    kind = type(operation)
    return (
        (activating.class_name(operation) is not None or kind.__module__.startswith("bnorm."))
        and vars(operation).keys().isdisjoint(("call", "forward"))
        and is_unpatched(kind.call)
        and is_unpatched(kind.__call__)
        and is_unpatched(getattr(kind, "forward", kind.call))
        and getattr(operation, "activity_regularizer", None) is None
        and not compat.is_rematerialized(operation)
        and not _has_hooks(operation)
    )
