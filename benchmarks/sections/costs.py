"""What a converted model costs besides its steps: memory, the first step's pause, and Python."""

import copy
import functools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torchvision.models.mobilenetv2 import InvertedResidual

import bnorm
import bnorm.torch as bt
from benchmarks import peers, sides, zoo
from benchmarks.models import kept_bytes
from benchmarks.sections import Trial, training
from bnorm.bench import timing
from bnorm.bench.figures import Row

FIRST_STEPS = ["torchvision:mobilenet_v2 4x3x96x96", "plain:mlp 16x256"]
COUNTED_STEPS = 10


def memory(model: zoo.Model, rounds: int) -> Row:
    original, x = zoo.build(model)
    converted = bt.convert(copy.deepcopy(original))

    def kept(module: torch.nn.Module, block: Any = nullcontext) -> int:
        def forward() -> torch.Tensor:
            with block():
                return peers.loss_of(module(x))

        return kept_bytes(module, forward)

    theirs = kept(original)
    figures = {
        "PyTorch (MB)": theirs / 1e6,
        "bnorm (%)": 100 * kept(converted) / theirs,
        "With `recompute` (%)": 100 * kept(converted, bt.recompute) / theirs,
    }
    return {"figures": figures}


def pause(model: zoo.Model, rounds: int) -> Row:
    """How much longer the first step takes than a later one, less the same without bnorm."""
    with tempfile.TemporaryDirectory() as cache:
        ours = peers.side([model], True, "bnorm stock", BNORM_CACHE=cache)
        # The sides take their first steps in this order, so the last finds the cache filled.
        chosen = {"stock": peers.side([model], True, "stock"), "cold": ours, "warm": ours}
        (row,) = sides.in_turns(chosen, rounds)
    usual, cold, warm = (
        row["facts"][name]["first_seconds"] - statistics.median(row["seconds"][name])
        for name in chosen
    )
    figures = {"With an empty cache (s)": cold - usual, "In a later process (s)": warm - usual}
    return {"figures": figures}


def _python_calls(call: timing.Call) -> tuple[int, Any]:
    """How many times the call enters a Python function of bnorm's, and its result."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(bnorm.__path__[0]) for file in files), result


def calls(rounds: int) -> Row:
    """The least of several steps, since the first ones also make plans."""
    block = bt.convert(InvertedResidual(32, 32, stride=1, expand_ratio=6))
    x, dy = torch.randn(4, 32, 14, 14, requires_grad=True), torch.randn(4, 32, 14, 14)
    counts = []
    for _ in range(COUNTED_STEPS):
        forward, y = _python_calls(functools.partial(block, x))
        counts.append((forward, _python_calls(functools.partial(y.backward, dy))[0]))
    forward, backward = map(min, zip(*counts, strict=True))
    return {"figures": {"Forward": forward, "Backward": backward}}


def trials() -> Iterator[Trial]:
    for model in (training.MOBILENET, training.RESNET):
        yield Trial("Kept for backward", model, functools.partial(memory, zoo.Model.parse(model)))
    for model in FIRST_STEPS:
        yield Trial(
            "The first step's pause", model, functools.partial(pause, zoo.Model.parse(model))
        )
    yield Trial("Python calls in bnorm", "An inverted residual block", calls)
