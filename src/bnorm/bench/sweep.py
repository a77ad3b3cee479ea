"""Seeded random layers beside `torch.nn`'s, to find the cliffs between the usual shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bnorm import activations
from bnorm.bench import cases, timing
from bnorm.bench.contenders import as_tensor
from bnorm.bench.copy import copier
from bnorm.core.dtypes import named

SMALLEST_BYTES, LARGEST_BYTES = 4 << 10, 1 << 30
MOST_CHANNELS = 4096
CASES = [f"random {seed:03}" for seed in range(300)]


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


def measure(name: str, rounds: int, allocator: str = "default") -> list[dict[str, Any]]:
    import torch

    import bnorm.torch as bt

    case, dtype = draw(CASES.index(name))
    data = cases.data(case, dtype)
    if allocator == "reused":
        timing.touch_heap(data.x.nbytes)
    x, dy = as_tensor(data.x).requires_grad_(), as_tensor(data.dy)
    norm = getattr(torch.nn, f"BatchNorm{max(x.dim() - 2, 1)}d")
    modules = {name.lower(): kind for name, kind in vars(torch.nn).items()}

    def layer(converted: bool) -> Any:
        plain = norm(x.shape[1], dtype=as_tensor(data.mean).dtype)
        if case.activation == "none":
            return bt.convert(plain) if converted else plain
        module = modules[case.activation.replace("_", "")]
        return bt.Fused(plain, module()) if converted else torch.nn.Sequential(plain, module())

    def call(model: Any, task: str) -> Callable[[], Any]:
        inputs = x, *model.train(task == "step").parameters()
        if task == "step":
            return lambda: torch.autograd.grad(model(x), inputs, dy)
        return lambda: model(x)

    rows = []
    for task in ("step", "inference"):
        calls = {"torch": call(layer(False), task), "bnorm": call(layer(True), task)}
        with torch.set_grad_enabled(task == "step"):
            calls["bnorm"]()
            seconds = timing.in_turns({"copy": copier(data.x), **calls}, rounds)
        about = {"dtype": dtype, "task": task, "bytes": data.x.nbytes}
        rows.append(case._asdict() | about | {"seconds": seconds})
    return rows
