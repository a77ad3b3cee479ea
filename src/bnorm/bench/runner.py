"""One run of the benchmark: a fresh process for each allocator regime, and for the cold start."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from bnorm.backends.cpu import settings
from bnorm.bench import cases, contenders, features, models, sweep, tables, tapes
from bnorm.utilities import system

# A fresh large array costs more in page faults than in arithmetic. "reused" has glibc keep what is
# freed, which removes them for every contender.
ALLOCATORS: dict[str, dict[str, str]] = {
    "reused": {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
        "MALLOC_ARENA_MAX": "1",
    },
    "default": {},
}
ROUNDS = 7
QUICK_ROUNDS = 3

_COLD_START = """
import time
start = time.perf_counter()
import bnorm, numpy
x = numpy.arange(512, dtype="float32").reshape(8, 64)
bnorm.forward(x, training=True, activation="relu")
print(time.perf_counter() - start)
"""


class BenchmarkError(Exception):
    pass


def _lines(arguments: list[str], environment: dict[str, str]) -> Iterator[str]:
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        assert process.stdout is not None
        try:
            yield from process.stdout
        except BaseException:
            process.kill()
            raise
        if process.wait():
            errors.seek(0)
            last = errors.read().strip().rpartition("\n")[2]
            raise BenchmarkError(f"the benchmark stopped with status {process.returncode}: {last}")


def _allocators() -> list[str]:
    return list(ALLOCATORS) if system.has_glibc() else ["default"]


def chosen(names: list[str], only: str, quick: bool) -> list[str]:
    if not (found := [name for name in names if only in name]):
        raise ValueError(
            f"no case{' of --quick' * quick} has {only!r} in its name; "
            f"these {len(names)} start with {names[0]!r}"
        )
    return found


class Regime(NamedTuple):
    """What one process measures its cases under."""

    allocator: str = "default"
    dtype: str = "float32"
    activation: str = "relu"
    tasks: Sequence[str] = contenders.TASKS


class CpuBenchmark(NamedTuple):
    kind: Literal["layers", "sweep", "models", "tapes"]
    cases: list[str]
    peers: list[str]
    regimes: list[Regime]
    rounds: int

    @staticmethod
    def of(
        quick: bool,
        only: str,
        peers: Sequence[str],
        allocators: Sequence[str],
        dtype: str,
        everything: bool,
    ) -> "CpuBenchmark":
        settings.target()
        names = chosen([case.name for case in cases.cases(quick)], only, quick)
        usual = [
            p
            for p in contenders.PEERS
            if contenders.is_installed(p) and not (quick and p == "compile")
        ]
        wanted = [peer for peer in contenders.PEERS if peer in (peers or usual)]
        for peer in wanted:
            if not contenders.is_installed(peer):
                raise ValueError(f"{peer} is not installed; the `bench` extra has every peer")
        possible = _allocators()
        if not set(allocators) <= set(possible):
            raise ValueError("the reused allocator regime needs glibc")
        regimes = [Regime(name, dtype) for name in possible if name in (allocators or possible)]
        if everything:
            steps = regimes[0]._replace(tasks=["step"])
            regimes += [
                steps._replace(dtype=name) for name in ("bfloat16", "float16") if name != dtype
            ]
            regimes += [steps._replace(activation="none")]
        return CpuBenchmark("layers", names, wanted, regimes, QUICK_ROUNDS if quick else ROUNDS)

    @staticmethod
    def of_sweep(quick: bool, only: str) -> "CpuBenchmark":
        if not contenders.is_installed("torch"):
            raise ValueError("--sweep needs torch, which the `torch` extra has")
        names = chosen(sweep.CASES[:10] if quick else sweep.CASES, only, quick)
        return CpuBenchmark("sweep", names, ["torch"], [Regime(_allocators()[0])], QUICK_ROUNDS)

    @staticmethod
    def of_models(quick: bool, only: str) -> "CpuBenchmark":
        """With the default allocator, as people train."""
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ValueError("--models needs torch and transformers, which the `bench` extra has")
        names = chosen(models.CASES[:2] if quick else models.CASES + features.CASES, only, quick)
        return CpuBenchmark(
            "models", names, ["torch"], [Regime()], QUICK_ROUNDS if quick else ROUNDS
        )

    @staticmethod
    def of_tapes(quick: bool, only: str) -> "CpuBenchmark":
        names = chosen(tapes.CASES[:4] if quick else tapes.CASES, only, quick)
        peers = ["torch"] * contenders.is_installed("torch")
        return CpuBenchmark("tapes", names, peers, [Regime()], QUICK_ROUNDS if quick else ROUNDS)

    @property
    def length(self) -> int:
        return len(self.cases) * len(self.regimes)

    def measure(self, finished: Callable[[str], None]) -> dict[str, Any]:
        """Calls `finished` with the name of each case in each regime."""
        rows = []
        for regime in self.regimes:
            orders = json.dumps(self._asdict() | regime._asdict())
            lines = _lines(["-m", "bnorm.bench.worker", orders], ALLOCATORS[regime.allocator])
            for line, case in zip(lines, self.cases, strict=True):
                rows += [row | {"allocator": regime.allocator} for row in json.loads(line)]
                finished(f"{case}, {tables.regime(regime._asdict())}" if self.regimes[1:] else case)
        packages = {"bnorm", "numpy", "llvmlite"}.union(
            *(contenders.PEERS[p][1] for p in self.peers)
        )
        return {
            "kind": self.kind,
            "processor": system.processor(),
            "instructions": settings.target().name,
            "threads": settings.threads,
            "python": platform.python_version(),
            "versions": {name: importlib.metadata.version(name) for name in sorted(packages)},
            "dtype": ", ".join(dict.fromkeys(row.get("dtype", "float32") for row in rows)),
            "rounds": self.rounds,
            "cold_start_seconds": [
                float(line) for _ in range(self.rounds) for line in _lines(["-c", _COLD_START], {})
            ],
            "rows": rows,
        }
