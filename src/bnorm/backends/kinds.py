"""Remembers what was decided for each kind of call, so that a new shape only fills in numbers.

Calls of one kind differ only in numbers such as sizes and strides; see `bnorm.core.sizes`.
"""

from array import array
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from bnorm.backends import ABILITIES
from bnorm.backends.cpu import runtime
from bnorm.backends.cpu.runtime import recipes
from bnorm.core import sizes
from bnorm.utilities.cache import REMEMBERED, Cache

T = TypeVar("T")

# A kind has a recipe for each choice of kernels and each way in which its axes merge. They are
# tried in turn, and the oldest one goes when there are more than this.
MAX_RECIPES = 32
# The others are far slower than any deciding, and must run where no code can be generated.
_RECORDED = tuple(name for name, can in ABILITIES.items() if can.is_generated)


class Kinds(Generic[T]):
    """The recipes for each kind of call.

    It takes no lock: two threads that miss together only do the same work twice.
    """

    def __init__(self) -> None:
        self._recipes: Cache[Hashable, tuple[sizes.Recipe[T], ...]] = Cache(REMEMBERED)

    def fill(self, kind: Hashable, numbers: bytes) -> T | None:
        """What `decide` would return, or None if no earlier call of the kind went the same way."""
        for words, build in self._recipes.get(kind, ()):
            if (outputs := runtime.builtins().follow(words, numbers)) is not None:
                return build(outputs)
        return None

    def decide(
        self, kind: Hashable, numbers: bytes, decide: Callable[[list[int]], T], backend: str
    ) -> T:
        """Calls `decide` on those 64-bit numbers, and keeps a recipe for `fill`.

        Everything else that the decision depends on has to be in `kind`.
        """
        integers = array("q", numbers).tolist()
        if backend not in _RECORDED:
            return decide(integers)
        result, recipe = sizes.record(decide, integers)
        if recipes.can_follow(recipe.words):
            self._recipes.keep(kind, (recipe, *self._recipes.get(kind, ()))[:MAX_RECIPES])
        return result

    def clear(self) -> None:
        self._recipes.clear()
