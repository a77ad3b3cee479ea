"""The shapes that are measured, and the data that fills them."""

import math
from typing import NamedTuple

import numpy as np

from bnorm.arrays.allocate import allocator
from bnorm.core.dtypes import Array, Shape, compute_dtype, named

DTYPES = ("float32", "bfloat16", "float16", "float64")

_SHAPES: dict[str, list[Shape]] = {
    "resnet50": [
        (32, 64, 112, 112),
        (32, 64, 56, 56),
        (32, 256, 56, 56),
        (32, 128, 28, 28),
        (32, 512, 28, 28),
        (32, 256, 14, 14),
        (32, 1024, 14, 14),
        (32, 512, 7, 7),
        (32, 2048, 7, 7),
    ],
    "mobilenetv2": [
        (32, 96, 112, 112),
        (32, 24, 56, 56),
        (32, 144, 56, 56),
        (32, 192, 28, 28),
        (32, 576, 14, 14),
        (32, 960, 7, 7),
    ],
    "images": [(32, 3, 224, 224)],
    "volume": [(2, 32, 64, 64, 64)],
    "tall": [(262144, 64)],
    "wide": [(512, 16384)],
    "tiny": [(8, 64), (4, 16, 8, 8)],
}
_QUICK = {(32, 64, 56, 56), (32, 2048, 7, 7), (8, 64)}


class Case(NamedTuple):
    source: str
    shape: Shape
    """With the channels on axis 1, however they lie in memory."""
    layout: str
    activation: str = "relu"
    """A name, or "none"."""

    @property
    def name(self) -> str:
        return f"{self.source} {'x'.join(map(str, self.shape))} {self.layout}"

    @property
    def order(self) -> tuple[int, ...]:
        spatial = range(2, len(self.shape))
        return (0, 1, *spatial) if self.layout == "planar" else (0, *spatial, 1)


def cases(quick: bool) -> list[Case]:
    return [
        Case(source, shape, layout)
        for layout in ("planar", "interleaved")
        for source, shapes in _SHAPES.items()
        for shape in shapes
        if (len(shape) > 2 or layout == "interleaved") and (shape in _QUICK or not quick)
    ]


def chosen(among: list[Case], only: str) -> list[Case]:
    if not (found := [case for case in among if only in case.name]):
        raise ValueError(f"no case has {only!r} in its name; one name is {among[0].name!r}")
    return found


class Data(NamedTuple):
    x: Array
    dy: Array
    mean: Array
    var: Array
    weight: Array
    bias: Array


def data(case: Case, dtype_name: str) -> Data:
    dtype = named(dtype_name)
    rng = np.random.default_rng(0)

    def tensor(mean: float) -> Array:
        array = allocator(case.shape, dtype, case.order)()
        in_memory = array.transpose(case.order)
        noise = rng.standard_normal(math.prod(case.shape), np.float32)
        noise += mean
        in_memory[...] = noise.reshape(in_memory.shape)
        return array

    vectors = rng.uniform(0.5, 1.5, (4, case.shape[1])).astype(compute_dtype(dtype))
    return Data(tensor(1), tensor(0), *(vector.copy() for vector in vectors))
