"""The host's time to issue a step of norm and ReLU to a GPU.

Without a GPU, Triton's real compiler and launcher talk to the tests' stand-in for the driver, which
here runs nothing. That leaves out the driver's own time, and CUDA's allocator.

A step is `Fused` and `autograd.grad`, with no wait. No norm written in Python can cost much less
than the empty function.
"""

import functools
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import bnorm.torch as bt
from benchmarks import ROOT, blocks
from benchmarks.sections import Trial
from bnorm.bench import timing
from bnorm.bench.figures import Row

# A pass over the first is one launch, and over the second three.
SHAPES = [(16, 256, 14, 14), (16, 16, 56, 56)]
STEPS_IN_A_ROUND = 400


class _Nothing(torch.autograd.Function):
    """The least that any norm written in Python costs: a node, and two vectors of gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, weight = ctx.saved_tensors
        return dy, torch.empty_like(weight), torch.empty_like(weight)


def _device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    os.environ["BNORM_TESTS_EXECUTOR"] = "90"
    sys.path.append(str(ROOT / "tests"))
    from support import gpu

    gpu.EXECUTOR.run_nothing()
    return "cpu"


def _measure(shape: blocks.Shape, device: str, rounds: int) -> Row:
    """The forward call and `autograd.grad` with no wait: ours, and an empty function's."""
    block = bt.Fused(bt.BatchNorm2d(shape[1], backend="triton", device=device), "relu")
    x = torch.randn(shape, device=device, requires_grad=True)
    leaves, dy = [x, *block.parameters()], torch.randn_like(x)
    steps = {
        "bnorm (us)": lambda: torch.autograd.grad(block(x), leaves, dy),
        "An empty autograd function (us)": lambda: torch.autograd.grad(
            _Nothing.apply(*leaves), leaves, dy
        ),
    }
    wait = torch.get_device_module(device).synchronize
    turns = {name: functools.partial(timing.queued, step, 1, wait) for name, step in steps.items()}
    times = timing.in_rounds(turns, rounds * STEPS_IN_A_ROUND)
    hosts = {name: statistics.median(host for _, host in own) for name, own in times.items()}
    return {"figures": {name: seconds * 1e6 for name, seconds in hosts.items()}}


def trials() -> Iterator[Trial]:
    device = _device()
    group = "On a GPU" if device == "cuda" else "On a stand-in for the driver"
    for shape in SHAPES:
        yield Trial(group, blocks.named(shape), functools.partial(_measure, shape, device))
