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
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.real_work import models

TURN_SECONDS = 0.15
# The other process's threads spin for a while after its turn.
REST_SECONDS = 0.02


class Comparison(NamedTuple):
    seconds: tuple[float, float]
    """A step's, as it is and converted."""
    ratios: list[float]
    """The quartiles of the speed-up over the turns."""
    faults: tuple[float, float]


def _serve(pipe: Connection, case: models.Case, trains: bool, converts: bool) -> None:
    model, x = models.build(case)
    step = (models.trainer if trains else models.predictor)(model, x)
    if converts:
        import bnorm.torch as bt

        bt.convert(model)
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


def compare(case: models.Case, trains: bool, rounds: int) -> Comparison:
    with _process(case, trains, False) as original, _process(case, trains, True) as converted:
        for turn in (original, converted) * 2:
            turn(TURN_SECONDS)
        turns = [(original(TURN_SECONDS), converted(TURN_SECONDS)) for _ in range(rounds)]
    seconds, faults = (
        [statistics.median(turn[side][field] for turn in turns) for side in (0, 1)]
        for field in (0, 1)
    )
    ratios = statistics.quantiles([theirs[0] / ours[0] for theirs, ours in turns])
    return Comparison((seconds[0], seconds[1]), ratios, (faults[0], faults[1]))


def _first_step(case: models.Case, converts: bool) -> float:
    """How much longer it takes than a later one."""
    with _process(case, True, converts) as turn:
        first, _ = turn(1e-9)
        return float(first - turn(TURN_SECONDS)[0])


def pauses(case: models.Case) -> tuple[float, float]:
    """What converting adds to the first step: with an empty cache, and in a later process."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, BNORM_CACHE=folder):
        usual = _first_step(case, False)
        return _first_step(case, True) - usual, _first_step(case, True) - usual
