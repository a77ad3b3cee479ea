"""How many threads a call may use, where no framework says so."""

import os

from bnorm.core import checks
from bnorm.utilities import system

MAX_THREADS = 1024


def _default_threads() -> int:
    limits = [system.usable_cpus(), MAX_THREADS]
    # Python itself reads the second only from 3.13 on.
    for variable in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT"):
        # OpenMP takes a list, with one entry for each level of nesting.
        requested = os.environ.get(variable, "").split(",")[0].strip()
        if requested.isdecimal() and int(requested):
            limits.append(int(requested))
    return min(limits)


threads = _default_threads()


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads, the caller's included. Results do not depend on it."""
    global threads
    if not 1 <= checks.integer("n", n) <= MAX_THREADS:
        raise ValueError(f"n is {n}, but the number of threads must be from 1 to {MAX_THREADS}")
    threads = int(n)


def get_num_threads() -> int:
    """The most threads that a call uses.

    At first that is the least of the CPU affinity, a container's CPU quota, `OMP_NUM_THREADS` and
    `PYTHON_CPU_COUNT`.
    """
    return threads
