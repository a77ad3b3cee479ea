"""The page that `bnorm bench` prints, and the description of the machine on it."""

import importlib.metadata
import platform
from collections.abc import Iterable
from typing import Any

import bnorm
from bnorm.backends.cpu import settings
from bnorm.bench import figures, tables
from bnorm.bench.figures import Row
from bnorm.bench.tables import Table
from bnorm.utilities import system

# Smaller tensors measure the cost of a call rather than of memory, and stay out of the means.
LARGE_BYTES = 4_000_000


def processor() -> str:
    return f"{system.processor()} ({settings.target().name}), {bnorm.get_num_threads()} threads"


def software(packages: Iterable[str]) -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in packages)
    return ", ".join([f"Python {platform.python_version()}", *versions])


def _errors(rows: list[Row]) -> Table:
    lines = []
    for name in ("bnorm", *figures.peers(rows)):
        checked = [row for row in rows if name in row["errors"]]
        worst = max(checked, key=lambda row: row["errors"][name])
        lines.append([name, f"{worst['errors'][name]:.1e}", f"{worst['group']}, {worst['case']}"])
    return Table(["Contender", "Error", "On"], lines)


def _host_times(groups: dict[str, list[Row]]) -> Table:
    lines = [
        [name, tables.milliseconds([s for row in rows for s in row["host_seconds"]["bnorm"]])]
        for name, rows in groups.items()
    ]
    return Table(["Group", "bnorm (ms)"], lines)


def page(results: dict[str, Any]) -> str:
    rows = results["rows"]
    groups = figures.grouped(rows)
    parts = {name: tables.cases(group) for name, group in groups.items()}
    parts["Largest error, relative to the result's largest value"] = _errors(rows)
    if "host_seconds" in rows[0]:
        parts["The host's time to issue a call"] = _host_times(groups)
    if large := [row for row in rows if row["bytes"] >= LARGE_BYTES]:
        parts["Geometric means and ranges over tensors of 4 MB and more"] = tables.summary(large)
    failures = {f"{peer} failed: {why}" for row in rows for peer, why in row["failures"].items()}
    notes = [
        f"{results['hardware']}; {results['software']}.",
        f"Medians of {results['rounds']} rounds, ± half the interquartile range.",
        *results.get("wrong", ()),
        *sorted(failures),
    ]
    if left_out := results.get("cases_left_out"):
        notes.append(f"Time ran out before the last {left_out} cases.")
    headed = (f"## {title}\n\n{table}" for title, table in parts.items())
    return "\n\n".join([*headed, "\n".join(notes)])
