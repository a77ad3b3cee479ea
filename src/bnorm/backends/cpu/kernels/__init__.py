"""The stages of a pass, and the cache of their compiled variants.

`moments`, `forward` and `backward` say what happens to a vector and to a channel. `planar` and
`interleaved` say in what order a tile's vectors come. `frame` is how all of them find their data.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

from bnorm.backends.cpu.kernels.frame import Frame, Signature
from bnorm.backends.cpu.vector import Module
from bnorm.backends.cpu.vector.jit import Code
from bnorm.backends.cpu.vector.target import Target
from bnorm.core.cache import REMEMBERED, Cache


class Kernel(NamedTuple):
    """All that enters a stage's code. Sizes, strides and constants do not."""

    stage: Callable[..., None]
    signature: Signature
    options: tuple[Hashable, ...] = ()

    def build(self, target: Target) -> Module:
        module = Module(target)
        with module.function("stage", 6) as b:
            self.stage(Frame(b, self.signature), *self.options)
        return module

    def compile(self, target: Target) -> Code:
        key = (self, target.name)
        code = _alive.get(key) or _alive.setdefault(key, self.build(target).compile())
        return _recent.get(key) or _recent.keep(key, code)


# LLVM keeps some memory of every compile for good, so code is found for as long as any program
# holds it. The recent kernels outlast their programs, which new shapes keep pushing out.
_alive: WeakValueDictionary[tuple[Kernel, str], Code] = WeakValueDictionary()
_recent: Cache[tuple[Kernel, str], Code] = Cache(REMEMBERED)
