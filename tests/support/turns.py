"""Which cases of the contract run on which engine, so that the tests stay within minutes.

The widest instruction set and the reference take every case. The narrower ones take turns, and so
do Triton's engines in the interpreter, which needs milliseconds for each block. As compiled code,
the usual tiling takes every case. Every test function reaches at least one of each. The two SSE
sets get the same IR, so they also take turns at the functions. The shaders take the tests that are
marked as inference.

Other tests ask for turns with the marker `in_turns`. With `--every-case` nothing takes turns.
"""

import os
import zlib
from collections import Counter

import numpy as np

from bnorm import backends
from support import engines, gpu

EVERY_CASE = "BNORM_TESTS_EVERY_CASE"
_SSE = [engine for engine in engines.CPU[2:] if engine.isa.startswith("sse")]
# Odd, so that the turns go through all of four dtypes and of two modes.
_TURNS = {
    **dict.fromkeys(engines.CPU[2:], (5, 0)),
    **dict.fromkeys(_SSE, (9, 1)),
    engines.TRITON[0]: (11 if gpu.INTERPRETED else 1, 0),
    engines.TRITON[1]: (13 if gpu.INTERPRETED else 7, 2),
}
# What the marker `on_triton` can ask for, and whether this run has it.
_TRITON_RUNS_ON = {
    "never": False,
    "interpreter": gpu.INTERPRETED,
    "executor": bool(gpu.EXECUTOR),
    "compiled": not gpu.INTERPRETED,
}


def amount(usual, with_every_case):
    """How much a test takes on, such as how many cases it draws. Ask once pytest is configured."""
    return with_every_case if os.getenv(EVERY_CASE) else usual


def length(long):
    """Of a long axis. Triton's interpreter gets a quarter, unless it is to run every case."""
    is_interpreted = gpu.INTERPRETED and backends.prepare is gpu.prepare
    return amount(long // 4, long) if is_interpreted else long


def _turns(item, engine):
    """The period and the turn of the cases that run, where a turn of None never comes."""
    if marker := item.get_closest_marker("in_turns"):
        return marker.args[0] if marker.args else 3, marker.kwargs.get("turn", 0)
    period, turn = _TURNS.get(engine, (1, 0))
    if engine in _SSE and engine != _SSE[zlib.crc32(item.originalname.encode()) % len(_SSE)]:
        return period, None
    return period, turn


def wanted(items, every_case):
    seen, chosen = Counter(), set()
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        engine = parameters.get("cpu") or parameters.get("backend")
        limit = engine in (None, *engines.TRITON) and item.get_closest_marker("on_triton")
        if limit and not _TRITON_RUNS_ON[limit.args[0]]:
            continue
        is_inference = item.get_closest_marker("inference") and not parameters.get("training")
        if engine == engines.GL and (not is_inference or parameters.get("dtype") is np.float64):
            continue
        period, turn = _turns(item, engine)
        key = item.path, item.originalname, engine
        if every_case or seen[key] % period == turn:
            chosen.add(item)
        seen[key] += 1
    return chosen


def share(engine, every_case, cases, turn=0):
    """The cases of a loop within a test. Triton's engines in the interpreter each take a
    quarter, and with the next `turn` the other two."""
    if every_case or engine not in engines.TRITON or not gpu.INTERPRETED:
        return [*cases]
    return [*cases][engines.TRITON.index(engine) + 2 * turn :: 4]


def first_cases(items):
    """One case of each test function, and none that needs Triton."""
    first = {}
    for item in items:
        if not item.get_closest_marker("triton"):
            first.setdefault((item.path, item.originalname), item)
    return set(first.values())
