"""Fills and drains the stand-ins for arrays that a back end cannot take as they are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bnorm.arrays.allocate import allocator
from bnorm.core.call import Arrangement, Copy
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.plan import PARAMETER_GRADIENTS, TENSORS


class StandIn(NamedTuple):
    allocate: Callable[[], Array]
    fill: Callable[[Array, Array], None]
    """Takes (stand-in, operand), and prepares the stand-in before the run."""
    drain: Callable[[Array, Array], None]
    """Takes (operand, stand-in), and copies back after the run, if the operand is written."""


def _assign(target: Array, source: Array) -> None:
    target[...] = source.reshape(target.shape)


def stand_in(name: str, copy: Copy, arranged: Arrangement, *, accumulate: bool) -> StandIn:
    channels, spec = arranged.channels, copy.spec
    if name in TENSORS:
        return StandIn(allocator(spec.shape, spec.dtype, channels.order), _assign, _assign)
    allocate, lined_up = (
        allocator(spec.shape, spec.dtype),
        arranged.lined_up[name.removeprefix("d")],
    )

    def fill(vector: Array, parameter: Array) -> None:
        channels.arranged(vector)[...] = parameter.reshape(lined_up)

    def drain(parameter: Array, vector: Array) -> None:
        _assign(parameter, channels.arranged(vector))

    def sum_gradient(gradient: Array, vector: Array) -> None:
        broadcast = tuple(a for a, size in enumerate(lined_up) if size != channels.kept[a])
        total = np.asarray(channels.arranged(vector).sum(broadcast)).reshape(gradient.shape)
        gradient[...] = total + gradient.astype(FLOAT64) if accumulate else total

    if name in PARAMETER_GRADIENTS:
        return StandIn(allocate, lambda vector, _: vector.fill(0), sum_gradient)
    return StandIn(allocate, fill, drain)
