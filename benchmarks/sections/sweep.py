"""Seeded random layers beside `torch.nn`'s, to find the cliffs between the usual shapes.

The layers have 1 to 4,096 channels, up to three spatial axes, 4 KB to 1 GB, and every dtype and
activation. No result is checked.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from benchmarks import blocks
from benchmarks.sections import Trial
from bnorm import activations
from bnorm.bench import cases, heaps, report, timing
from bnorm.bench.contenders import as_tensor
from bnorm.bench.figures import Row
from bnorm.core.dtypes import named

SMALLEST_BYTES, LARGEST_BYTES = 4 << 10, 1 << 30
MOST_CHANNELS = 4096
SEEDS, PUBLISHED_SEEDS = 300, 40
SMALL_BYTES = 100_000
# PyTorch runs these in place at no cost. The others would first copy their input for backward.
IN_PLACE = ("relu", "leaky_relu", "elu", "selu")


def draw(seed: int) -> tuple[cases.Case, str]:
    """A case and its dtype. Small tensors are the likelier, as large ones take long to time."""
    rng = np.random.default_rng(seed)

    def up_to(most: float) -> int:
        return max(round(math.exp(rng.uniform(0, math.log(max(most, 1))))), 1)

    dtype = str(rng.choice(cases.DTYPES))
    size = SMALLEST_BYTES * (LARGEST_BYTES / SMALLEST_BYTES) ** rng.triangular(0, 0.4, 1)
    elements = size / named(dtype).itemsize
    channels = up_to(min(MOST_CHANNELS, elements / 2))
    if rng.random() < 0.5:
        channels = 1 << channels.bit_length() - 1
    values, rank = elements / channels, int(rng.choice([0, 1, 2, 2, 2, 3]))
    batch = 1 if rng.random() < 0.15 else up_to(min(values, 1024))
    plane = [max(round((values / batch) ** (1 / rank)), 1) for _ in range(rank)]
    batch = max(round(values / math.prod(plane)), 1 + (math.prod(plane) == 1))
    layout = "planar" if rank == 1 or (rank and rng.random() < 0.5) else "interleaved"
    activation = rng.choice([*activations.NAMES, *["none", "relu"] * 4])
    return cases.Case("random", (batch, channels, *plane), layout, str(activation)), dtype


def _measure(case: cases.Case, dtype: str, trains: bool, rounds: int) -> Row:
    data = cases.data(case, dtype)
    heaps.touch(data.x.nbytes)
    x, dy = as_tensor(data.x).requires_grad_(), as_tensor(data.dy)
    original = blocks.norm(case.shape, dtype=as_tensor(data.mean).dtype)
    if case.activation != "none":
        modules = {name.lower(): kind for name, kind in vars(nn).items()}
        options = {"inplace": True} if case.activation in IN_PLACE else {}
        original = nn.Sequential(original, modules[case.activation.replace("_", "")](**options))
    calls = {
        name: functools.partial(blocks.both_passes, block, x, dy)
        if trains
        else functools.partial(block, x)
        for name, block in blocks.pair(original.train(trains)).items()
    }
    with torch.set_grad_enabled(trains):
        return {"seconds": timing.in_turns(calls, rounds)}


def _size_class(size: int) -> str:
    if size < SMALL_BYTES:
        return "under 100 KB"
    return "100 KB to 4 MB" if size < report.LARGE_BYTES else "from 4 MB"


def trials() -> Iterator[Trial]:
    for seed in range(SEEDS):
        case, dtype = draw(seed)
        size = _size_class(math.prod(case.shape) * named(dtype).itemsize)
        name = f"{blocks.named(case.shape)} {case.layout}, {dtype}, {case.activation}"
        for task, trains in (("Step", True), ("Inference", False)):
            measure = functools.partial(_measure, case, dtype, trains)
            yield Trial(f"{task}, {size}", name, measure, is_extra=seed >= PUBLISHED_SEEDS)
