"""Checks a convolution's arguments, and turns them into a `Window` for each axis."""

from typing import Any

from bnorm.core import checks
from bnorm.core.convolutions import Window, same_padding
from bnorm.core.dtypes import Shape


def _for_each_axis(name: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    numbers = checks.integers(name, value)
    if len(numbers) not in (1, axes) or min(numbers) < least:
        many = "one number" if axes == 1 else f"one number or {axes}"
        raise ValueError(f"{name} is {value}, but must be {many}, of at least {least}")
    return numbers * (axes // len(numbers))


def _pairs(padding: Any, axes: int) -> list[tuple[int, ...]]:
    if not isinstance(padding, tuple | list):
        return [_for_each_axis("padding", padding, 2, 0)] * axes
    if len(padding) != axes:
        raise ValueError(
            f"padding is {padding}, but must have one entry for each of the {axes} axes that are "
            "convolved; an uneven entry is a pair, as in [(2, 0)]"
        )
    return [_for_each_axis("an entry of padding", entry, 2, 0) for entry in padding]


def windows_of(
    shape: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Window, Window]:
    """The two windows for an x with channels on axis 1. A sequence's second window has one tap."""
    channels, lengths, axes = shape[1], shape[2:], len(shape) - 2
    if kernel[:-axes] not in ((channels,), (channels, 1)) or 0 in kernel:
        taps = "length" if axes == 1 else "rows, columns"
        raise ValueError(
            f"kernel has shape {kernel}, but x needs one of shape ({channels}, {taps})"
        )
    steps = _for_each_axis("stride", stride, axes, 1), _for_each_axis("dilation", dilation, axes, 1)
    moves = [*zip(kernel[-axes:], *steps, strict=True)]
    if not isinstance(padding, str) or padding == "valid":
        pairs = _pairs(0 if isinstance(padding, str) else padding, axes)
    elif padding == "same":
        pairs = [same_padding(*move, length) for move, length in zip(moves, lengths, strict=True)]
    else:
        raise ValueError(f"padding is {padding!r}, but must be 'same', 'valid' or numbers")
    windows = [Window(*move, *pair) for move, pair in zip(moves, pairs, strict=True)]
    for window, length in zip(windows, lengths, strict=True):
        if window.outputs(length) < 1:
            raise ValueError(
                f"the kernel spans {window.reach + 1} positions, but x has only "
                f"{window.before + length + window.after} along that axis, with its padding"
            )
    return windows[0], windows[1] if axes == 2 else Window()
