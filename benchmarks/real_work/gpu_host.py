"""The host's time to issue a step of norm and ReLU to a GPU. Run it in a process of its own.

Without a GPU, Triton's real compiler and launcher talk to the tests' stand-in for the driver, which
here runs nothing. That leaves out the driver's own time, and CUDA's allocator.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch

import bnorm.torch as bt

# A pass over the first is one launch, and over the second three.
SHAPES = [(16, 256, 14, 14), (16, 16, 56, 56)]
_STEPS = 300


def _device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    os.environ["BNORM_TESTS_EXECUTOR"] = "90"
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support import gpu

    gpu.EXECUTOR.run_nothing()
    return "cpu"


def seconds(shape: tuple[int, ...]) -> float:
    """Of the forward call and of `autograd.grad`, with no wait for the device."""
    device = _device()
    block = bt.Fused(bt.BatchNorm2d(shape[1], backend="triton", device=device), "relu")
    x = torch.randn(shape, device=device, requires_grad=True)
    leaves, dy, times = [x, *block.parameters()], torch.randn_like(x), []
    for _ in range(_STEPS):
        start = time.perf_counter()
        torch.autograd.grad(block(x), leaves, dy)
        times.append(time.perf_counter() - start)
        if device == "cuda":
            torch.cuda.synchronize()
    return statistics.median(times)
