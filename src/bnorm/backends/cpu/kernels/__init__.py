"""The stages of a pass, and the cache of their compiled variants.

`moments`, `forward` and `backward` say what happens to a vector and to a channel. `planar` and
`interleaved` say in what order a tile's vectors come. `frame` is how all of them find their data.
"""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

from bnorm.backends.cpu.kernels.frame import Frame
from bnorm.backends.vector import Builder, Module, load
from bnorm.backends.vector.jit import Code
from bnorm.backends.vector.target import Target
from bnorm.core.activation import Function
from bnorm.utilities.cache import CodeCache


def key_text(value: object) -> str:
    """Spells a kernel or a plan, or a field of one, the same way in every process."""
    if isinstance(value, FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Function):
        return repr(value.graph)
    if isinstance(value, frozenset):
        return repr(sorted(value))
    return f"({', '.join(map(key_text, value))})" if isinstance(value, tuple) else repr(value)


class Kernel(NamedTuple):
    """A stage with everything that enters its code. Sizes, strides and constants do not."""

    stage: Callable[..., None]
    signature: Any
    options: tuple[Hashable, ...] = ()
    frame: Callable[[Builder, Any], Any] = Frame
    """Makes the frame that the stage is called with, from a builder and the signature."""
    arguments: int = 6
    """How many words the function takes. A helper of the stages has others than they have."""

    def build(self, target: Target) -> Module:
        module = Module(target)
        with module.function("stage", self.arguments) as b:
            self.stage(self.frame(b, self.signature), *self.options)
        return module

    def compile(self, target: Target) -> Code:
        return _compiled.get((self, target), lambda: load(key_text(self), target, self.build))


_compiled: CodeCache[tuple[Kernel, Target], Code] = CodeCache()
