"""Timing whole models, each in a process of its own.

Two models on one heap set each other's page faults. The processes take turns, so that they meet the
same noise.
"""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# It is called in the new process, and gives the step to time.
Side = Callable[[], Callable[[], object]]

TURN_SECONDS = 0.15
# The other process's threads spin for a while after its turn.
REST_SECONDS = 0.02


class Timing(NamedTuple):
    seconds: float
    """Of a step."""
    ratios: list[float]
    """The quartiles of its speed-up over the first variant, in the same turns."""
    faults: float


def _serve(pipe: Connection, side: Side) -> None:
    step = side()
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
def process(side: Side) -> Iterator[Any]:
    """Gives a function that runs steps for so many seconds, and returns their time and faults."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, side))
    child.start()
    theirs.close()

    def turn(seconds: float) -> Any:
        time.sleep(REST_SECONDS)
        ours.send(seconds)
        return ours.recv()

    try:
        yield turn
    finally:
        child.kill()
        child.join()


def compare(sides: Sequence[Side], rounds: int) -> list[Timing]:
    with ExitStack() as stack:
        running = [stack.enter_context(process(side)) for side in sides]
        for turn in running * 2:
            turn(TURN_SECONDS)
        turns = [[turn(TURN_SECONDS) for turn in running] for _ in range(rounds)]
    return [
        Timing(
            statistics.median(turn[side][0] for turn in turns),
            statistics.quantiles([turn[0][0] / turn[side][0] for turn in turns]),
            statistics.median(turn[side][1] for turn in turns),
        )
        for side in range(len(sides))
    ]
