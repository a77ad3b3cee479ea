"""Runs several programs on fixed arrays, as one foreign call that allocates nothing."""

import struct
import threading
from typing import Any

import numpy as np

from bnorm.backends import thread_limit
from bnorm.backends.cpu import runtime
from bnorm.backends.cpu.program import CpuProgram
from bnorm.backends.cpu.runtime import pool
from bnorm.core.dtypes import Array


def _word(operand: Any) -> int:
    """The 64-bit word that stands for an operand, the same as `runtime.entry` makes of it."""
    if isinstance(operand, bytes):
        operand = np.frombuffer(operand, np.uint8)
    if isinstance(operand, float):
        return int(struct.unpack("q", struct.pack("d", operand))[0])
    return int(operand.ctypes.data if isinstance(operand, np.ndarray) else operand or 0)


class Jobs:
    """Jobs that run in turn, each given as its table (see `runtime.job`) and its operands.

    Every run asks the pool for its workers anew, because a fork loses them.
    """

    def __init__(self, jobs: list[tuple[bytes, list[Any]]], scratch: Array, threads: int) -> None:
        words = [len(jobs)]
        for table, operands in jobs:
            words += [2 + len(operands), _word(table), _word(scratch), *map(_word, operands)]
        self._alive = jobs, scratch, np.array(words, np.int64)
        self._address, self._threads = _word(self._alive[-1]), threads
        self._replay = runtime.builtins().replay

    def run(self) -> None:
        self._replay(pool.executor(self._threads) if self._threads > 1 else 0, self._address)


class Sequence:
    """Programs with their operands, which are scheduled again if the number of threads changes."""

    def __init__(self, calls: list[tuple[CpuProgram, list[Any]]]) -> None:
        self._calls = calls
        self._link()
        # The jobs share one scratch, whose counters a second thread would upset. A signal handler
        # never runs in the middle of a job, so the lock lets it re-enter.
        self._lock = threading.RLock()

    def _link(self) -> None:
        allowed = thread_limit.threads
        schedules = [program.schedule(allowed) for program, _ in self._calls]
        scratch = np.empty(max((s.scratch_bytes for s in schedules), default=0), np.uint8)
        jobs = [
            (s.table, operands) for s, (_, operands) in zip(schedules, self._calls, strict=True)
        ]
        threads = max((s.header.threads for s in schedules), default=1)
        self._run, self._allowed = Jobs(jobs, scratch, threads).run, allowed

    def run(self) -> None:
        with self._lock:
            if self._allowed != thread_limit.threads:
                self._link()
            self._run()
