"""The table of sizes and strides that kernels read at run time: who writes it, and who reads it."""

import functools
from typing import NamedTuple

from bnorm.backends.cpu.tiling import Tiling
from bnorm.backends.cpu.vector import Pointer, Value
from bnorm.core.checks import MAX_RANK
from bnorm.core.layout import Axis, Layout
from bnorm.core.plan import TENSORS


class Settings(NamedTuple):
    """What a kernel is told beyond its layout and tiling."""

    table_bytes: int
    """The distance between the per-column tables in a thread's scratch."""
    samples: int
    """How many values of a channel its pivot is averaged from."""
    records: int
    """The plan's."""


_SCALARS = (*Settings._fields, *Tiling._fields, "channels", "inner", "row_count")
# An axis is its size, then a stride for each of TENSORS. A list of axes is its length, then its
# axes from the innermost on.
_AXIS = 1 + len(TENSORS)
_LISTS = ("span", "row", "outer_rows", "groups")
_LIST = 1 + MAX_RANK * _AXIS


def table(layout: Layout, tiling: Tiling, settings: Settings) -> list[int]:
    def axis_words(axis: Axis) -> list[int]:
        strides = dict(zip(layout.operands, axis.strides, strict=True))
        return [axis.size, *(strides.get(name, 0) for name in TENSORS)]

    words = [*settings, *tiling, layout.channels, layout.inner, layout.row_count]
    for axes in ((layout.span,), layout.rows[-1:], layout.rows[:-1], layout.groups):
        listed = [len(axes), *(word for axis in reversed(axes) for word in axis_words(axis))]
        words += listed + [0] * (_LIST - len(listed))
    return words


class Geometry:
    """The table as generated code sees it. Each word is loaded once, on entry."""

    def __init__(self, words: Pointer) -> None:
        self._words = words
        self._word = functools.cache(self._load)

    def _load(self, index: int) -> Value:
        with self._words.b.at_entry():
            return self._words[index]

    def __getattr__(self, name: str) -> Value:
        return self._word(_SCALARS.index(name))

    @staticmethod
    def _start(axes: str) -> int:
        return len(_SCALARS) + _LISTS.index(axes) * _LIST

    def size(self, axis: str) -> Value:
        """Of the axis "span", or of "row", the innermost axis of rows."""
        return self._word(self._start(axis) + 1)

    def stride(self, axis: str, tensor: str) -> Value:
        return self._word(self._start(axis) + 2 + TENSORS.index(tensor))

    def offsets(self, axes: str, index: Value, tensors: list[str]) -> dict[str, Value]:
        """Where the `index`-th position of "outer_rows" or "groups" lies in each tensor."""
        b, start = index.b, self._start(axes)
        rest = b.variable(index)
        offsets = {name: b.variable(0) for name in tensors}
        with b.loop(0, self._word(start)) as n:
            axis = self._words + (n * _AXIS + (start + 1))
            position = rest.value % axis[0]
            rest.value //= axis[0]
            for name, offset in offsets.items():
                offset.value += position * axis[1 + TENSORS.index(name)]
        return {name: offset.value for name, offset in offsets.items()}
