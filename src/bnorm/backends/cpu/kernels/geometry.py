"""The table of sizes and strides that kernels read at run time. `table` writes it in Python, and
`Geometry` reads it in generated code."""

import functools
from typing import NamedTuple

from bnorm.backends.cpu.tiling import Tiling
from bnorm.backends.vector import Pointer, Value
from bnorm.core.layout import Layout
from bnorm.core.plan import TENSORS


class KernelSettings(NamedTuple):
    """What a kernel is told beyond its layout and tiling."""

    table_bytes: int
    """The distance between the per-column tables in a thread's scratch."""
    samples: int
    """How many values of a channel its pivot is averaged from."""
    float32_sums: int
    """Whether the moments are first tried in float32."""
    fetches_slabs: int
    """Whether a sweep fetches its share of the next slab, rather than what it will soon need."""
    records: int
    """How many ranks' moments are merged."""


_SCALARS = (
    *(*KernelSettings._fields, *Tiling._fields),
    *(
        "channels",
        "channels_of_a_run",
        "inner",
        "row_count",
        "rows_of_a_run",
        "outer_rows",
        "groups",
    ),
)
# An axis is its size, then a stride for each of TENSORS. After the scalars come the span, the axes
# of rows and those of groups, each from the innermost on. The last two scalars count those axes.
_AXIS = 1 + len(TENSORS)
_FIXED_AXES = ("span", "row")


def table(layout: Layout, tiling: Tiling, settings: KernelSettings) -> list[int]:
    words = [*settings, *tiling, layout.channels, layout.channels_of_a_run, layout.inner]
    rows = layout.row_count
    words += rows, rows if layout.runs is None else layout.runs.shortened(rows)
    words += len(layout.rows) - 1, len(layout.groups)
    for axis in (layout.span, *reversed(layout.rows), *reversed(layout.groups)):
        strides = dict(zip(layout.operands, axis.strides, strict=True))
        words += axis.size, *(strides.get(name, 0) for name in TENSORS)
    return words


class Words:
    """A table as generated code sees it. Each word is loaded once, on entry."""

    def __init__(self, words: Pointer, names: tuple[str, ...]) -> None:
        """`names` name the table's first words, which can then be read as attributes."""
        self._words, self._names = words, names
        self.word = functools.cache(self._load)

    def _load(self, index: int) -> Value:
        with self._words.b.at_entry():
            return self._words[index]

    def __getattr__(self, name: str) -> Value:
        return self.word(self._names.index(name))


class Geometry(Words):
    def __init__(self, words: Pointer) -> None:
        super().__init__(words, _SCALARS)

    @staticmethod
    def _start(axis: str) -> int:
        return len(_SCALARS) + _FIXED_AXES.index(axis) * _AXIS

    def size(self, axis: str) -> Value:
        """The size of the axis "span", or of "row", which is the innermost axis of rows."""
        return self.word(self._start(axis))

    def stride(self, axis: str, tensor: str) -> Value:
        return self.word(self._start(axis) + 1 + TENSORS.index(tensor))

    def offsets(self, axes: str, index: Value, tensors: list[str]) -> dict[str, Value]:
        """Where the `index`-th position of "outer_rows" or "groups" lies in each tensor."""
        b, first = index.b, self._words + (self._start("row") + _AXIS)
        if axes == "groups":
            first += self.outer_rows * _AXIS
        rest = b.variable(index)
        offsets = {name: b.variable(0) for name in tensors}
        with b.loop(0, getattr(self, axes)) as n:
            axis = first + n * _AXIS
            position = rest.value % axis[0]
            rest.value //= axis[0]
            for name, offset in offsets.items():
                offset.value += position * axis[1 + TENSORS.index(name)]
        return {name: offset.value for name, offset in offsets.items()}
