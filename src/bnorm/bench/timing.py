"""Timing in turns, so that every contender meets the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

# A turn lasts about this long, in bursts long enough to hide the clock's own cost.
TURN_SECONDS = 0.02
BURST_SECONDS = 2e-4
# A call this long spends next to nothing on waking threads and filling caches.
COLD_IS_WARM_SECONDS = 0.5
# Long enough for any thread pool to stop spinning.
LONGEST_REST_SECONDS = 1.0
HEAP_IN_TENSORS = 32
MOST_HEAP_BYTES = 6 << 30


def touch_heap(tensor_bytes: int) -> None:
    """A heap that is never trimmed still faults while it grows, as it does for many calls."""
    np.ones(min(HEAP_IN_TENSORS * tensor_bytes + (64 << 20), MOST_HEAP_BYTES), np.uint8)


def _rest() -> None:
    """Wait until the last contender's threads have left the cores."""
    nap, deadline = 0.005, time.perf_counter() + LONGEST_REST_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def _burst(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _turn(call: Callable[[], object]) -> float:
    _rest()
    # The first calls wake the threads and fill the caches.
    warm_until = time.perf_counter() + TURN_SECONDS / 2
    while (once := _burst(call, 1)) and time.perf_counter() < warm_until:
        pass
    if once > COLD_IS_WARM_SECONDS:
        return once
    calls = int(BURST_SECONDS / max(once, 1e-7)) + 1
    times: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < deadline:
        times.append(_burst(call, calls))
    return statistics.median(times)


def in_turns(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The seconds a call takes, for each contender in each round."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_turn(call))
    return times
