"""Whole models, as they are and converted.

Each runs in a process of its own, because two on one heap set each other's page faults. The
processes take turns, so that they meet the same noise.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.real_work import models

TURN_SECONDS = 0.15
# The other process's threads spin for a while after its turn.
REST_SECONDS = 0.02


class Timing(NamedTuple):
    seconds: float
    """Of a step."""
    ratios: list[float]
    """The quartiles of its speed-up over the first variant, in the same turns."""
    faults: float


def _step(case: models.Case, trains: bool, variant: str) -> Callable[[], object]:
    """A variant is "original" or "deleted", or has "converted", "folded" or both."""
    model, x = models.build(case)
    if variant == "deleted":
        models.keep_values_normal(models.without_norms(model), x)
        return models.trainer(model, x, rate=0)
    step = (models.trainer if trains else models.predictor)(model, x)
    if variant != "original":
        import bnorm.torch as bt

        if "converted" in variant:
            bt.convert(model, instance=True)
        if "folded" in variant:
            bt.fold(model, x)
    return step


def _serve(pipe: Connection, *arguments: Any) -> None:
    step = _step(*arguments)
    while duration := pipe.recv():
        times: list[float] = []
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        while not times or sum(times) < duration:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        pipe.send((statistics.median(times), faults / len(times)))


@contextmanager
def _process(*arguments: Any) -> Iterator[Any]:
    """Gives a function that runs steps for so many seconds, and returns their time and faults."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, *arguments))
    process.start()
    theirs.close()

    def turn(seconds: float) -> Any:
        time.sleep(REST_SECONDS)
        ours.send(seconds)
        return ours.recv()

    try:
        yield turn
    finally:
        process.kill()
        process.join()


def compare(
    case: models.Case,
    trains: bool,
    rounds: int,
    variants: Sequence[str] = ("original", "converted"),
) -> list[Timing]:
    with ExitStack() as stack:
        sides = [stack.enter_context(_process(case, trains, variant)) for variant in variants]
        for turn in sides * 2:
            turn(TURN_SECONDS)
        turns = [[turn(TURN_SECONDS) for turn in sides] for _ in range(rounds)]
    return [
        Timing(
            statistics.median(turn[side][0] for turn in turns),
            statistics.quantiles([turn[0][0] / turn[side][0] for turn in turns]),
            statistics.median(turn[side][1] for turn in turns),
        )
        for side in range(len(variants))
    ]


def _first_step(case: models.Case, variant: str) -> float:
    """How much longer it takes than a later one."""
    with _process(case, True, variant) as turn:
        first, _ = turn(1e-9)
        return float(first - turn(TURN_SECONDS)[0])


def pauses(case: models.Case) -> tuple[float, float]:
    """What converting adds to the first step: with an empty cache, and in a later process."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, BNORM_CACHE=folder):
        usual = _first_step(case, "original")
        return _first_step(case, "converted") - usual, _first_step(case, "converted") - usual
