"""Runs a section's trials, in a process of their own on the reused heap."""

import functools
import importlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.results import Results
from benchmarks.sections import SECTIONS, Trial
from bnorm.bench import heaps, processes, report
from bnorm.bench.figures import Row

QUICK_ROUNDS = 2


class Choice(NamedTuple):
    only: str = ""
    with_extras: bool = False
    quick: bool = False

    def among(self, trials: Iterable[Trial]) -> list[Trial]:
        chosen: dict[object, Trial] = {}
        for trial in trials:
            if self.only in f"{trial.group}, {trial.case}" and self.with_extras >= trial.is_extra:
                chosen.setdefault(trial.group if self.quick else trial, trial)
        return [*chosen.values()]


def _rows(section: str, choice: Choice, rounds: int) -> Iterator[Row]:
    module = importlib.import_module(f"benchmarks.sections.{section}")
    for trial in choice.among(module.trials()):
        yield {"group": trial.group, "case": trial.case} | trial.measure(rounds)


def run(section: str, choice: Choice, rounds: int | None = None) -> Results:
    packages, usual_rounds, _ = SECTIONS[section]
    rounds = rounds or (min(QUICK_ROUNDS, usual_rounds) if choice.quick else usual_rounds)
    software, rows, start = report.software(packages), [], time.monotonic()
    job = functools.partial(_rows, section, choice, rounds)
    with processes.started(job, heaps.ENVIRONMENTS["reused"]) as measured:
        for row in measured:
            rows.append(row)
            seconds = time.monotonic() - start
            print(f"{section} {seconds:4.0f} s  {row['group']}, {row['case']}", flush=True)
    return Results(report.processor(), software, rounds, choice.quick, rows)
