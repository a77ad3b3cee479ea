"""The tape: the cost of an op, how recording scales, and how good an estimate is.

`estimate` is set against the run next to it, on three norms with ReLU.
"""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.blocks import Shape, named
from benchmarks.sections import Trial
from bnorm.bench import timing
from bnorm.bench.figures import Row
from bnorm.graph import Tape, Tensor, Workspace

NORMS = 50
SMALL = 8, 64
# Each shape, and its channel axis.
ESTIMATED = [((64, 256, 56, 56), 1), ((64, 56, 56, 256), -1), ((32, 256, 28, 28), 1)]


def _chain(norms: int, shape: Shape, **options: Any) -> tuple[Tape, Tensor]:
    tape = Tape()
    y = tape.input("x", shape)
    for _ in range(norms):
        y = tape.batch_norm(y, **options)
    return tape, y


def _filled(tape: Tape) -> Workspace:
    ws = tape.workspace()
    np.random.default_rng(0).standard_normal(out=ws["x"], dtype=np.float32)
    return ws


def _replayed(training: bool, rounds: int) -> Row:
    tape, y = _chain(NORMS, SMALL, training=training)
    ws = _filled(tape)
    layers = torch.nn.Sequential(*(torch.nn.BatchNorm1d(SMALL[1]) for _ in range(NORMS)))
    layers.train(training).requires_grad_(False)
    calls = {
        "torch": functools.partial(layers, torch.from_numpy(ws["x"])),
        "bnorm": functools.partial(tape.run, ws),
    }
    tape.run(ws)
    if not np.allclose(ws[y], calls["torch"](), atol=1e-4):
        raise SystemExit("the tape's result is not PyTorch's")
    return {"seconds": timing.in_turns(calls, rounds)}


def _online(rounds: int) -> Row:
    tape, _ = _chain(1, (64,), training=True, axis=0, online=True, running_count=True)
    (seconds,) = timing.in_turns({"": functools.partial(tape.run, _filled(tape))}, rounds).values()
    return {"figures": {"Time (us)": statistics.median(seconds) * 1e6}}


def _recorded(ops: int, rounds: int) -> Row:
    record = functools.partial(_chain, ops, SMALL, training=True)
    load = functools.partial(Tape.from_bytes, record()[0].to_bytes())
    seconds = timing.in_turns({"Recording (us)": record, "Loading (us)": load}, min(rounds, 3))
    return {"figures": {n: statistics.median(own) / ops * 1e6 for n, own in seconds.items()}}


def _estimated(shape: Shape, axis: int, rounds: int) -> Row:
    tape, _ = _chain(3, shape, training=True, axis=axis, activation="relu")
    ws, estimates = _filled(tape), []
    tape.run(ws)
    turns = {
        "run": lambda: timing.burst(lambda: tape.run(ws)),
        "estimate": lambda: timing.burst(lambda: estimates.append(tape.estimate(ws))),
    }
    runs, costs = map(np.array, timing.in_rounds(turns, 3 * rounds).values())
    figures = {
        "Over the real time": np.median(estimates / runs),
        "Its cost (% of a run)": 100 * np.median(costs / runs),
    }
    return {"figures": figures}


def trials() -> Iterator[Trial]:
    for mode, training in (("training", True), ("eval mode", False)):
        group = f"{NORMS} norms on {named(SMALL)} in {mode}"
        yield Trial(group, named(SMALL), functools.partial(_replayed, training))
    yield Trial("One online step", "64 features", _online)
    for ops in (1000, 10_000):
        yield Trial("For each op", f"{ops} ops", functools.partial(_recorded, ops))
    for shape, axis in ESTIMATED:
        measure = functools.partial(_estimated, shape, axis)
        yield Trial("`estimate`", named(shape, axis == -1), measure)
