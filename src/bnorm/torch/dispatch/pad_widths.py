"""The two ways to spell padding: a pair for each axis, and the flat widths of `F.pad`."""

import itertools
from collections.abc import Iterable, Sequence


def as_widths(pairs: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """Flatten each axis' (start, end) padding into the widths of `F.pad`, last axis first."""
    return tuple(side for pair in reversed([*pairs]) for side in pair)


def as_pairs(widths: Sequence[int]) -> list[tuple[int, int]]:
    """The inverse of `as_widths`."""
    return [*zip(widths[::2], widths[1::2], strict=True)][::-1]


def added(widths: Sequence[int], more: Sequence[int]) -> tuple[int, ...]:
    """The widths of two paddings that are applied one after the other."""
    return tuple(map(sum, itertools.zip_longest(widths, more, fillvalue=0)))
