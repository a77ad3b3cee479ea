"""How tensors lie in memory, classified once for every back end.

Axes are sorted by x's strides and merged wherever every operand allows. What is left is

    channels x rows x inner

where `inner` counts the elements of one channel that follow each other in memory. Dense tensors
have one axis of channels and at most one of rows; padding, crops and channel axes that are not
neighbours only add axes, each with a stride for every operand.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from bnorm.core.dtypes import Shape
from bnorm.core.sizes import maximum, minimum

# A plane shorter than this spends too much of its time in its first and last vector. Such planes
# are taken many at a time, as one row whose parameters repeat.
SHORT_PLANE = 256
# Laying out the repeated parameters costs about as much as normalizing a few rows. So with few rows
# a plane is short only up to this many elements for each row, or if it is a vector or two.
SHORT_PLANE_PER_ROW = 8
TINY_PLANE = 32
# A mask may repeat along such a row too, if a plane has this many elements and so holds the widest
# vector.
REPEATED_MASK_FROM = 16

# The tensors that may have one value for many elements.
BROADCAST = ("mask", "factor")


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """The stride of each of the layout's operands, in elements."""


class Runs(NamedTuple):
    """How `ghost` splits the samples. Each run has channels of its own in a layout."""

    number: int
    length: int
    """How many samples each run but the last has."""
    longest: int
    """How many samples the last run has."""

    @staticmethod
    def of(shape: Shape, ghost: int | None) -> "Runs | None":
        """The runs that `ghost` makes of a batch, or None if the whole batch is one run."""
        if ghost is None or 0 in shape or (number := shape[0] // ghost) <= 1:
            return None
        return Runs(number, ghost, shape[0] - (number - 1) * ghost)

    def shortened(self, count: int) -> int:
        """Scales a count for the last run, such as its rows, to the count for any other run."""
        return count * self.length // self.longest


@dataclass(frozen=True)
class Layout:
    shape: Shape
    channel_axes: tuple[int, ...]
    """The axes of x that hold channels, outermost first. Vectors are dense in this order."""
    operands: tuple[str, ...]
    family: Literal["planar", "interleaved"]
    """A planar row holds one channel. An interleaved row holds the whole `span`, back to back."""
    groups: tuple[Axis, ...]
    """The channel axes outside the span, outermost first."""
    span: Axis
    """The innermost channel axis."""
    rows: tuple[Axis, ...]
    """The reduced axes outside a row, outermost first; never empty."""
    inner: int
    """How many elements of one channel follow each other in memory."""
    mask_per_row: bool
    """Whether one value of the mask covers a whole row."""
    runs: Runs | None = None
    """The runs of a ghost batch, which are the first of the `groups`. The `rows` are the last
    run's, and the other runs stop earlier along the first of those axes."""

    def is_per_row(self, name: str) -> bool:
        """Whether one value of that tensor covers a whole row."""
        return name == "factor" or (name == "mask" and self.mask_per_row)

    @property
    def mask_repeats(self) -> bool:
        """Whether the short planes of an interleaved row all have the same `inner` mask values."""
        if self.family != "interleaved" or "mask" not in self.operands or self.mask_per_row:
            return False
        return bool(self.inner > 1 and self.span.strides[self.operands.index("mask")] == 0)

    @property
    def channels(self) -> int:
        return self.span.size * math.prod(axis.size for axis in self.groups)

    @property
    def channels_of_a_run(self) -> int:
        """How many channels one run has, which is the length of a per-channel vector."""
        return self.channels if self.runs is None else self.channels // self.runs.number

    @property
    def row_count(self) -> int:
        return math.prod(axis.size for axis in self.rows)

    @property
    def rows_adjoin(self) -> bool:
        """Whether, in every operand, an interleaved row ends where the next begins."""
        width = self.span.size * self.inner
        adjoin = True
        for name, stride in zip(self.operands, self.rows[-1].strides, strict=True):
            adjoin &= stride == (0 if self.is_per_row(name) else width)
        return adjoin


def memory_order(shape: Shape, strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes from outermost to innermost. Those of length 1 keep their place."""
    moving = [a for a, size in enumerate(shape) if size > 1 and 0 not in shape]
    by_stride = iter(sorted(moving, key=lambda a: (bool(strides[a]), -abs(strides[a]))))
    return tuple(next(by_stride) if a in moving else a for a in range(len(shape)))


def samples_first(order: tuple[int, ...]) -> tuple[int, ...]:
    """Moves axis 0 to the front of `order`, as a tensor needs it to be split into `Runs`."""
    return (0, *[a for a in order if a != 0])


def ceil_div(a: int, b: int) -> int:
    """`a / b` rounded up, for a positive `b`."""
    return (a + (b - 1)) // b


def dense_strides(shape: Shape, order: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements, of a dense array whose axes lie in `order`, outermost first."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return tuple(strides)


def is_dense(shape: Shape, strides: tuple[int, ...], order: tuple[int, ...] | None = None) -> bool:
    """Whether the elements follow each other in `order`, by default that of the axes."""
    dense = dense_strides(shape, order or tuple(range(len(shape))))
    axes = zip(shape, strides, dense, strict=True)
    return 0 in shape or all(size == 1 or stride == wanted for size, stride, wanted in axes)


def extent(shape: Shape, strides: tuple[int, ...]) -> int:
    """How many elements lie from the first to the last, for strides that are not negative."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else last + 1


def pieces(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Yields contiguous parts of a C-ordered array, in order, each of up to `most` elements."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= most)
    step, inner = most // math.prod(shape[axis + 1 :]), [slice(0, n) for n in shape[axis + 1 :]]
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (
                *(slice(i, i + 1) for i in outer),
                slice(start, min(start + step, shape[axis])),
                *inner,
            )


def follows(shape: Shape, strides: tuple[int, ...], order: tuple[int, ...]) -> bool:
    """Whether a tensor lies in `order` with contiguous rows. If not, copying it first is faster."""
    steps = [strides[a] for a in order if shape[a] > 1]
    if not steps or 0 in shape:
        return True
    padded_rows_of_one = shape[-1] == 1 and steps[-1] > 1
    ordered = all(abs(outer) > abs(inner) for outer, inner in pairwise(steps))
    return bool(ordered and (steps[-1] == 1 or padded_rows_of_one))


def _continues(outer: Axis, inner: Axis) -> bool:
    """Whether two axes can merge: in every operand, a step of `outer` spans all of `inner`."""
    return outer.strides == tuple(stride * inner.size for stride in inner.strides)


def classify(
    shape: Shape,
    channel_axes: tuple[int, ...],
    order: tuple[int, ...],
    strides: Mapping[str, tuple[int, ...]],
    runs: Runs | None = None,
) -> Layout:
    """Merges the axes, taken in `order`, and chooses between the planar and interleaved families.

    `strides` holds every tensor operand's strides in elements. They are 0 where it broadcasts.
    """
    operands = tuple(strides)
    single = Axis(1, (0,) * len(operands))
    merged: list[tuple[bool, Axis]] = []
    of_runs: list[Axis] = []
    if runs is not None:
        sample = tuple(s[0] for s in strides.values())
        of_runs = [Axis(runs.number, tuple(stride * runs.length for stride in sample))]
        merged = [(False, Axis(runs.longest, sample))] if runs.longest > 1 else []
        # Without an axis of channels in between, the samples would merge into `inner`.
        merged += [(True, single)] if all(shape[a] == 1 for a in channel_axes) else []
    for a in order[len(of_runs) :]:
        is_channel, axis = a in channel_axes, Axis(shape[a], tuple(s[a] for s in strides.values()))
        if axis.size == 1:
            continue
        if merged and merged[-1][0] == is_channel and _continues(merged[-1][1], axis):
            axis = Axis(merged.pop()[1].size * axis.size, axis.strides)
        merged.append((is_channel, axis))

    steps = dict(zip(operands, merged[-1][1].strides, strict=True)) if merged else {}
    mask_step, factor_step = steps.pop("mask", 0), steps.pop("factor", 0)
    is_contiguous = steps and all(step == 1 for step in steps.values())
    if not is_contiguous or mask_step not in (0, 1) or factor_step or 0 in shape:
        merged.append((True, single))
        mask_step = 0

    last_is_channel, last = merged[-1]
    channels = [axis for is_channel, axis in merged if is_channel] or [single]
    rows = [axis for is_channel, axis in merged[:-1] if not is_channel] or [single]
    inner = 1 if last_is_channel else last.size
    short = math.prod(axis.size for axis in rows) * SHORT_PLANE_PER_ROW
    short = minimum(maximum(short, TINY_PLANE), SHORT_PLANE)
    span = channels[-1]
    if mask_step and inner >= REPEATED_MASK_FROM:
        steps = dict(zip(operands, span.strides, strict=True))
        span = Axis(span.size, tuple((steps | {"mask": steps["mask"] or inner}).values()))
    interleaved = last_is_channel or (inner < short and _continues(span, last))
    return Layout(
        shape=shape,
        channel_axes=tuple(a for a in order if a in channel_axes),
        operands=operands,
        family="interleaved" if interleaved else "planar",
        groups=(*of_runs, *channels[:-1]),
        span=channels[-1],
        rows=tuple(rows),
        inner=inner,
        mask_per_row=not mask_step,
        runs=runs,
    )
