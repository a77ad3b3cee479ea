"""The tape: the cost of an op, how recording scales, and how good an estimate is."""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bnorm.bench import timing
from bnorm.graph import Tape, Tensor, Workspace

NORMS = 50
REPLAYED = (f"{NORMS} norms on 8x64, training", f"{NORMS} norms on 8x64, eval")
ONLINE = "one online step on 64 features"
SCALING = ("1000 ops", "10000 ops")
ESTIMATED = {
    "estimate 64x256x56x56": ((64, 256, 56, 56), 1),
    "estimate 64x56x56x256": ((64, 56, 56, 256), -1),
    "estimate 32x256x28x28": ((32, 256, 28, 28), 1),
}
CASES = [*REPLAYED, ONLINE, *SCALING, *ESTIMATED]


def _chain(norms: int, shape: tuple[int, ...], **options: Any) -> tuple[Tape, Tensor]:
    tape = Tape()
    y = tape.input("x", shape)
    for _ in range(norms):
        y = tape.batch_norm(y, **options)
    return tape, y


def _filled(tape: Tape) -> Workspace:
    ws = tape.workspace()
    np.random.default_rng(0).standard_normal(out=ws["x"], dtype=np.float32)
    return ws


def _replayed(training: bool, with_torch: bool) -> dict[str, Callable[[], object]]:
    tape, y = _chain(NORMS, (8, 64), training=training)
    ws = _filled(tape)
    calls: dict[str, Callable[[], object]] = {"bnorm": functools.partial(tape.run, ws)}
    if with_torch:
        import torch

        layers = torch.nn.Sequential(*(torch.nn.BatchNorm1d(64) for _ in range(NORMS)))
        layers.train(training).requires_grad_(False)
        calls["torch"] = functools.partial(layers, torch.from_numpy(ws["x"]))
        tape.run(ws)
        if not np.allclose(ws[y], layers(torch.from_numpy(ws["x"])), atol=1e-4):
            sys.exit("the tape's result is not PyTorch's")
    return calls


def _estimated(case: str, rounds: int) -> dict[str, Any]:
    shape, axis = ESTIMATED[case]
    tape, _ = _chain(3, shape, training=True, axis=axis, activation="relu")
    ws = _filled(tape)
    tape.run(ws)
    errors, costs, runs = [], [], []
    for _ in range(rounds * 3):
        start = time.perf_counter()
        tape.run(ws)
        runs.append((middle := time.perf_counter()) - start)
        errors.append(tape.estimate(ws) / runs[-1])
        costs.append((time.perf_counter() - middle) / runs[-1])
    low, median, high = np.percentile(errors, [25, 50, 75])
    cost = statistics.median(costs)
    remark = f"is {median:.2f}x ±{(high - low) / 2:.2f} the time, and takes {cost:.0%} of it"
    return {"tape": case, "ops": 3, "seconds": {"bnorm": runs}, "remark": remark}


def measure(case: str, rounds: int, with_torch: bool) -> list[dict[str, Any]]:
    if case in ESTIMATED:
        return [_estimated(case, rounds)]
    if case in SCALING:
        ops = int(case.split()[0])
        record = functools.partial(_chain, ops, (8, 64), training=True)
        load = functools.partial(Tape.from_bytes, record()[0].to_bytes())
        return [
            {"tape": f"{verb} {case}", "ops": ops, "seconds": timing.in_turns({"bnorm": call}, 3)}
            for verb, call in (("record", record), ("load", load))
        ]
    if case == ONLINE:
        tape, _ = _chain(1, (64,), training=True, axis=0, online=True, running_count=True)
        ops, calls = 1, {"bnorm": functools.partial(tape.run, _filled(tape))}
        return [{"tape": case, "ops": ops, "seconds": timing.in_turns(calls, rounds)}]
    seconds = timing.in_turns(_replayed(case == REPLAYED[0], with_torch), rounds)
    return [{"tape": case, "ops": NORMS, "seconds": seconds}]
