"""Parameters in the shapes that callers give, and as the vectors that back ends take."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bnorm.core.dtypes import Array, Shape


class Channels(NamedTuple):
    """A channel is a position on all the axes along which any parameter may vary."""

    kept: Shape
    """x's shape, with 1 on the other axes."""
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
        """A view of a vector with the shape `kept`."""
        in_memory = vector.reshape([self.kept[a] for a in self.order])
        return in_memory.transpose(np.argsort(self.order))

    def as_given(self, vector: Array, lined_up: Shape, shape: Shape) -> Array:
        """The parameter that a vector was broadcast from."""
        return self.arranged(vector)[tuple(slice(n) for n in lined_up)].reshape(shape)
