"""Stand-ins for the operands that a back end cannot take as they are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnorm.arrays.allocate import allocator
from bnorm.arrays.channels import Channels
from bnorm.core.dtypes import FLOAT64, Array, DType, Shape
from bnorm.core.layout import dense_strides, follows


class StandIn(NamedTuple):
    reason: str
    dtype: DType
    allocate: Callable[[], Array]
    fill: Callable[[Array, Array], None]
    """(stand-in, operand), before the run."""
    drain: Callable[[Array, Array], None]
    """(operand, stand-in), after the run, if the operand is written."""


def _assign(target: Array, source: Array) -> None:
    target[...] = source.reshape(target.shape)


def _unreadable(array: Array, dtype: DType) -> str | None:
    if array.dtype != dtype:
        return f"{array.dtype} becomes {dtype}"
    if any(stride % dtype.itemsize for stride in array.strides):
        return "its strides are not whole elements"
    return None


def for_tensor(
    array: Array, dtype: DType, shape: Shape, order: tuple[int, ...]
) -> tuple[tuple[int, ...], StandIn | None]:
    """The strides that the back end will see, and the stand-in if one is needed.

    `shape` is the array's own, padded to x's rank.
    """
    strides = (0,) * (len(shape) - array.ndim) + tuple(s // array.itemsize for s in array.strides)
    reason = _unreadable(array, dtype)
    if not reason and not follows(shape, strides, order):
        reason = f"its strides {array.strides} do not form contiguous rows in x's order"
    stand_in = None
    if reason:
        strides = dense_strides(shape, order)
        stand_in = StandIn(reason, dtype, allocator(shape, dtype, order), _assign, _assign)
    return tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), stand_in


def _not_a_vector(array: Array, dtype: DType, lined_up: Shape, channels: Channels) -> str | None:
    if lined_up != channels.kept:
        return f"it is broadcast over {channels.count} channels"
    if not channels.is_vector(lined_up) or not array.flags.c_contiguous:
        return "it is not contiguous in x's order"
    return _unreadable(array, dtype)


def for_parameter(
    array: Array, dtype: DType, lined_up: Shape, channels: Channels
) -> StandIn | None:
    reason = _not_a_vector(array, dtype, lined_up, channels)

    def fill(vector: Array, parameter: Array) -> None:
        channels.arranged(vector)[...] = parameter.reshape(lined_up)

    def drain(parameter: Array, vector: Array) -> None:
        _assign(parameter, channels.arranged(vector))

    if reason is None:
        return None
    return StandIn(reason, dtype, allocator((channels.count,), dtype), fill, drain)


def for_gradient(
    array: Array, dtype: DType, lined_up: Shape, channels: Channels, *, accumulate: bool
) -> StandIn | None:
    """Its stand-in starts at 0, and is summed in float64 over the axes that were broadcast."""
    reason = _not_a_vector(array, dtype, lined_up, channels)
    broadcast = tuple(a for a, size in enumerate(lined_up) if size != channels.kept[a])

    def drain(gradient: Array, vector: Array) -> None:
        total = np.asarray(channels.arranged(vector).sum(broadcast)).reshape(gradient.shape)
        gradient[...] = total + gradient.astype(FLOAT64) if accumulate else total

    if reason is None:
        return None
    allocate = allocator((channels.count,), FLOAT64)
    return StandIn(reason, FLOAT64, allocate, lambda vector, _: vector.fill(0), drain)
