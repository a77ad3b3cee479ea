"""Times whole models in turns, each in a process of its own.

Two models on one heap would set each other's page faults.
"""

import functools
import math
import re
import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from bnorm.bench import processes, timing
from bnorm.bench.figures import Row

# It gives a loss, by which two sides can be seen to do the same work.
Step = Callable[[], SupportsFloat]

TURN_SECONDS = 0.1
# A reused heap goes on growing by some tens of MB as it fragments, and would fault there.
SPARE_HEAP_BYTES = 128 << 20
# The default heap maps a block of this size apart, and is the same once that is freed.
BLOCK_BYTES = 40 << 20
# Rounding differences grow through fifty layers, but stay far below this in float32.
LOSS_TOLERANCE = 0.01


class Side(NamedTuple):
    builds: Sequence[Callable[[], Step]]
    """They are called in the new process, which times one after the other."""
    environment: Mapping[str, str] = {}


def peak_bytes() -> int:
    """The most that this process has had resident. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def first_call(step: Step) -> tuple[float, float]:
    """The seconds of one step, and its loss."""
    losses = []
    return timing.burst(lambda: losses.append(float(step()))), losses[0]


def check_losses(theirs: float, ours: float, tolerance: float = LOSS_TOLERANCE) -> None:
    if not math.isclose(theirs, ours, rel_tol=tolerance):
        raise SystemExit(f"the first losses differ: {theirs} from the peer, and {ours} from bnorm")


class _Counted:
    def __init__(self, step: Step) -> None:
        self._step, self.steps = step, 0

    def __call__(self) -> None:
        self.steps += 1
        self._step()


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _touch_spare_heap(peak: int) -> None:
    blocks = []
    while peak_bytes() < peak + SPARE_HEAP_BYTES:
        blocks.append(b"." * BLOCK_BYTES)


def _serve(builds: Sequence[Callable[[], Step]], rounds: int) -> Iterator[Any]:
    """Yields when a model is built, when it is warm, after each turn, and then its facts."""
    for build in builds:
        step = build()
        yield None
        first_seconds, loss = first_call(step)
        step()  # The optimizer has made its buffers, so this one needs more memory than the first.
        _touch_spare_heap(peak := peak_bytes())
        step()
        timing.rest()
        yield None
        counted, before = _Counted(step), _faults()
        for _ in range(rounds):
            yield timing.turn(counted, TURN_SECONDS)
        faults = round((_faults() - before) / counted.steps)
        yield {"first_seconds": first_seconds, "loss": loss, "faults": faults, "peak": peak}


def in_turns(sides: Mapping[str, Side], rounds: int) -> list[Row]:
    """A row for each model, with each side's times, first step, page faults and memory."""
    with ExitStack() as stack:
        advance = {}
        for name, (builds, environment) in sides.items():
            job = functools.partial(_serve, builds, rounds)
            advance[name] = stack.enter_context(processes.started(job, environment)).__next__
        rows = []
        for _ in builds:
            for build in advance.values():
                build()
            for warm_up in advance.values():
                warm_up()
            seconds = timing.in_rounds(advance, rounds)
            facts = {name: finish() for name, finish in advance.items()}
            rows.append({"seconds": seconds, "facts": facts})
        return rows


def beside_the_framework(build: Callable[[bool], Step], rounds: int) -> Row:
    """`build` takes whether to use bnorm. Both sides have the default heap."""
    names = {"framework": False, "bnorm": True}
    sides = {name: Side([functools.partial(build, is_ours)]) for name, is_ours in names.items()}
    (row,) = in_turns(sides, rounds)
    check_losses(*(row["facts"][name]["loss"] for name in names))
    return row
