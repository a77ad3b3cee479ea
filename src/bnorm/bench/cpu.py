"""The benchmark on the CPU: each layer is checked and then timed, in a process for each heap."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bnorm.bench import cases, check, contenders, heaps, processes, report, timing
from bnorm.bench.copy import copier
from bnorm.bench.figures import Row
from bnorm.utilities import system

ROUNDS = 7
QUICK_ROUNDS = 3


def measure(case: cases.Case, data: cases.Data, task: str, peers: list[str], rounds: int) -> Row:
    oracle = check.Check(data, task, case.activation)
    entries = {"bnorm": contenders.ours(case, data, task)}
    errors = {"bnorm": oracle.error(entries["bnorm"])}
    if errors["bnorm"] > check.LIMITS[data.x.dtype.name]:
        raise SystemExit(f"bnorm's {task} on {case.name} is wrong by {errors['bnorm']:.1e}")
    failures: dict[str, str] = {}
    for peer in peers:
        with check.noting_failure(peer, failures):
            if entry := contenders.PEERS[peer][0](case, data, task):
                errors[peer], entries[peer] = oracle.error(entry), entry
    calls = {"copy": copier(data.x), **{name: entry.call for name, entry in entries.items()}}
    seconds = timing.in_turns(calls, rounds)
    return {"bytes": data.x.nbytes, "seconds": seconds, "errors": errors, "failures": failures}


class CpuBenchmark:
    def __init__(
        self,
        quick: bool,
        only: str,
        peers: Sequence[str],
        allocators: Sequence[str],
        dtype: str,
        activation: str,
    ) -> None:
        self._hardware = report.processor()
        found = cases.chosen(cases.cases(quick), only)
        self._cases = [case._replace(activation=activation) for case in found]
        usual = filter(contenders.is_installed, contenders.PEERS)
        wanted = peers or [peer for peer in usual if not (quick and peer == "compile")]
        self._peers = [peer for peer in contenders.PEERS if peer in wanted]
        for peer in self._peers:
            if not contenders.is_installed(peer):
                raise ValueError(f"{peer} is not installed; the `bench` extra has every peer")
        possible = [*heaps.ENVIRONMENTS] if system.has_glibc() else ["default"]
        if not set(allocators) <= set(possible):
            raise ValueError("the reused allocator needs glibc")
        self._heaps = [heap for heap in possible if heap in (allocators or possible)]
        self._dtype, self._rounds = dtype, QUICK_ROUNDS if quick else ROUNDS
        self.length = len(self._cases) * len(self._heaps)

    def _rows_of_each_case(self, heap: str) -> Iterator[list[Row]]:
        for case in self._cases:
            data = cases.data(case, self._dtype)
            if heap == "reused":
                heaps.touch(data.x.nbytes)
            yield [
                {"group": f"{task}, {self._dtype}, {case.layout}, {heap} heap", "case": case.name}
                | measure(case, data, task, self._peers, self._rounds)
                for task in contenders.TASKS
            ]

    def run(self, finished: Callable[[str], None]) -> dict[str, Any]:
        """Calls `finished` with the name of each case on each heap."""
        rows = []
        for heap in self._heaps:
            job = functools.partial(self._rows_of_each_case, heap)
            with processes.started(job, heaps.ENVIRONMENTS[heap]) as measured:
                for own in measured:
                    rows += own
                    finished(f"{own[0]['case']}, {heap} heap")
        packages = {name for peer in self._peers for name in contenders.PEERS[peer][1]}
        return {
            "hardware": self._hardware,
            "software": report.software(["bnorm", "numpy", "llvmlite", *sorted(packages)]),
            "rounds": self._rounds,
            "rows": rows,
        }
