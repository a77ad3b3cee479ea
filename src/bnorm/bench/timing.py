"""Timing in turns, so that every contender meets the same noise."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Call = Callable[[], object]
T = TypeVar("T")

# A turn lasts about this long, in bursts long enough to hide the clock's own cost.
TURN_SECONDS = 0.02
BURST_SECONDS = 2e-4
# A call this long spends next to nothing on waking threads and filling caches.
COLD_IS_WARM_SECONDS = 0.1
# Long enough for any thread pool to stop spinning.
LONGEST_REST_SECONDS = 1.0


def burst(call: Call, calls: int = 1) -> float:
    """The mean seconds of so many calls in a row."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def queued(call: Call, calls: int, wait: Call) -> tuple[float, float]:
    """The seconds that a call takes on a device, and those that the host needs to issue it.

    `wait` returns once the device has done all that it was given.
    """
    wait()
    host = burst(call, calls)
    return host + burst(wait) / calls, host


def rest() -> None:
    """Waits until this process's threads have left the cores."""
    nap, deadline = 0.005, time.perf_counter() + LONGEST_REST_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def turn(call: Call, seconds: float = TURN_SECONDS) -> float:
    """The median seconds of a warm call. The cores are idle again when it returns."""
    warm_until = time.perf_counter() + TURN_SECONDS / 2
    while (once := burst(call)) and time.perf_counter() < warm_until:
        pass
    calls = int(BURST_SECONDS / max(once, 1e-7)) + 1
    times = [once] if once > COLD_IS_WARM_SECONDS else []
    while sum(times) * calls < seconds:
        times.append(burst(call, calls))
    rest()
    return statistics.median(times)


def in_rounds(turns: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """What each turn gives in each round. Every other round runs backward, to cancel a drift."""
    results: dict[str, list[T]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed([*turns]) if number % 2 else turns:
            results[name].append(turns[name]())
    return results


def in_turns(calls: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
    """The seconds that a call takes, for each contender in each round."""
    # A first call may compile, and a turn would take one so long for a warm call.
    for call in calls.values():
        call()
    rest()
    return in_rounds({name: functools.partial(turn, call) for name, call in calls.items()}, rounds)
