"""Ctrl-C at random moments of a compile: `python -m support.interrupts 3000`."""

import gc
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import bnorm
from bnorm.backends.cpu import kernels
from support import shrinking


def run(count):
    """How many calls were interrupted. After each, the same call has to come out right."""
    x, choices = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def call():
        return bnorm.normalize(x, np.zeros(8), np.ones(8), activation="relu")

    def forget():
        shrinking.forget_plans()
        kernels._compiled.recent.clear()
        kernels._compiled._alive.clear()
        for entry in Path(os.environ["BNORM_CACHE"]).glob("*.kernel"):
            entry.unlink()

    expected, interrupted = call(), 0
    forget()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    for _ in range(count):
        forget()
        try:
            signal.setitimer(signal.ITIMER_REAL, choices.uniform(1e-4, seconds))
            call()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        assert gc.isenabled()
        assert np.array_equal(call(), expected)
    return interrupted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BNORM_CACHE"]:
        print(f"{run(int(sys.argv[1]))} interrupted")
