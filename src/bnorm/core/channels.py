"""Maps between parameters in the shapes that callers give and the vectors that back ends take."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bnorm.core.dtypes import Array, Shape


class Channels(NamedTuple):
    """A channel is a position on all the axes along which any parameter may vary."""

    kept: Shape
    """The shape of x, with 1 on every axis that does not hold channels."""
    axes: tuple[int, ...]
    order: tuple[int, ...]
    """All of x's axes, outermost in memory first."""

    @staticmethod
    def of(
        shape: Shape, axes: tuple[int, ...], order: tuple[int, ...], lined_up: Mapping[str, Shape]
    ) -> "Channels":
        varying = {a for sizes in lined_up.values() for a, size in enumerate(sizes) if size != 1}
        axes = tuple(sorted(varying.union(axes)))
        return Channels(tuple(n if a in axes else 1 for a, n in enumerate(shape)), axes, order)

    @property
    def number(self) -> int:
        return math.prod(self.kept)

    def is_vector(self, lined_up: Shape) -> bool:
        """Whether a contiguous parameter of this shape is already one value a channel, in order."""
        moving = [a for a in self.order if self.kept[a] > 1]
        return lined_up == self.kept and moving == sorted(moving)

    def arranged(self, vector: Array) -> Array:
        """A view of a back end's vector that has the shape `kept`, and so lines up with x."""
        in_memory = vector.reshape([self.kept[a] for a in self.order])
        return in_memory.transpose(np.argsort(self.order))

    def as_given(self, vector: Array, lined_up: Shape, shape: Shape) -> Array:
        """Recovers the parameter of that `shape` from which a back end's vector was broadcast."""
        return self.arranged(vector)[tuple(slice(n) for n in lined_up)].reshape(shape)
