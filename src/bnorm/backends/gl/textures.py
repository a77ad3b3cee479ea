"""How tensors lie in textures.

Neighbouring axes along which the same operands vary are merged. Texels then follow each other in C
order, row by row. A packed texel holds four neighbours along the last merged axis, which is padded.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnorm.core import checks
from bnorm.core.dtypes import FLOAT32, Array, Shape, native_float
from bnorm.core.layout import ceil_div

LANES = 4


@dataclass(frozen=True)
class Texture:
    """A float32 texture, and the name of its sampler.

    Attributes:
        shape: That of the array which it holds.
        lined_up: That shape as it broadcasts against x.
        width, height: In texels.
        components: 4 (RGBA32F) or 1 (R32F).
        rows, length: The array as rows of that length. Each row starts a new texel.
    """

    name: str
    shape: Shape
    lined_up: Shape
    width: int
    height: int
    components: int
    rows: int
    length: int

    @property
    def _padded(self) -> int:
        return self.length + -self.length % self.components

    def _values(self, texels: Array) -> Array:
        used = texels.reshape(-1)[: self.rows * self._padded]
        return used.reshape(self.rows, self._padded)[:, : self.length]

    def pack(self, array: Any) -> Array:
        """The texels, as float32 of shape `(height, width, components)`. The padding is 0."""
        array = np.asarray(array)
        native_float(self.name, array.dtype)
        checks.same_shape(self.name, array.shape, "the program's", self.shape)
        texels = np.zeros((self.height, self.width, self.components), FLOAT32)
        with np.errstate(over="ignore"):
            self._values(texels)[...] = array.reshape(self.rows, self.length)
        return texels

    def unpack(self, texels: Any) -> Array:
        """The array, from texels as `pack` gives them or from their bytes."""
        is_bytes = isinstance(texels, bytes | bytearray) or getattr(texels, "format", "") == "B"
        values = np.frombuffer(texels, FLOAT32) if is_bytes else np.asarray(texels, FLOAT32)
        if values.size != self.height * self.width * self.components:
            size = f"{self.height} x {self.width} x {self.components}"
            raise ValueError(f"texels has {values.size} values, but {self.name} takes {size}")
        return self._values(values).copy().reshape(self.shape)


def merged(lined_up: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes on merged axes, of which there is at least one. "x" has the full shape."""
    axes: list[list[int]] = []
    for sizes, full in zip(zip(*lined_up.values(), strict=True), lined_up["x"], strict=True):
        if full == 1:
            continue
        if axes and [n == 1 for n in axes[-1]] == [n == 1 for n in sizes]:
            axes[-1] = [a * b for a, b in zip(axes[-1], sizes, strict=True)]
        else:
            axes.append(list(sizes))
    return {name: tuple(axis[i] for axis in axes) or (1,) for i, name in enumerate(lined_up)}


def in_texels(sizes: Shape, components: int) -> Shape:
    return *sizes[:-1], ceil_div(sizes[-1], components)


def texture(name: str, shape: Shape, lined_up: Shape, sizes: Shape, components: int) -> Texture:
    """`sizes` are merged. It is about square, and its width is a power of two."""
    texels = math.prod(in_texels(sizes, components))
    width = 1 << math.isqrt(texels - 1).bit_length()
    height, rows = ceil_div(texels, width), math.prod(sizes[:-1])
    return Texture(name, shape, lined_up, width, height, components, rows, sizes[-1])
