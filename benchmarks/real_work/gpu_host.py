"""The host's time to issue a step of norm and ReLU to a GPU. Run it in a process of its own.

Without a GPU, Triton's real compiler and launcher talk to the tests' stand-in for the driver, which
here runs nothing. That leaves out the driver's own time, and CUDA's allocator.
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import bnorm.torch as bt
from benchmarks.real_work.layers import apply_nothing

# A pass over the first is one launch, and over the second three.
SHAPES = [(16, 256, 14, 14), (16, 16, 56, 56)]
_STEPS = 2000


def _device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    os.environ["BNORM_TESTS_EXECUTOR"] = "90"
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support import gpu

    gpu.EXECUTOR.run_nothing()
    return "cpu"


def seconds(shape: tuple[int, ...]) -> list[float]:
    """Of the forward call and `autograd.grad` with no wait: ours, and an empty function's."""
    device = _device()
    block = bt.Fused(bt.BatchNorm2d(shape[1], backend="triton", device=device), "relu")
    x = torch.randn(shape, device=device, requires_grad=True)
    leaves, dy = [x, *block.parameters()], torch.randn_like(x)

    def timed(forward: Callable[[Tensor], Tensor]) -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        torch.autograd.grad(forward(x), leaves, dy)
        return time.perf_counter() - start

    empty = functools.partial(apply_nothing, block.norm)
    times = [(timed(block), timed(empty)) for _ in range(_STEPS)]
    return [*map(statistics.median, zip(*times, strict=True))]
