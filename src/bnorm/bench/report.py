"""The results as tables, for a terminal or a Markdown page."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from bnorm.bench.contenders import TASKS

# Smaller tensors measure the cost of a call rather than of memory, and stay out of the means.
LARGE_BYTES = 4_000_000

Row = dict[str, Any]
_TITLES = {
    "step": "Training step",
    "inference": "Inference",
    "forward": "Training forward",
    "add step": "Training step with an add",
}


class _Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def ratios(row: Row, name: str, unit: str) -> list[float]:
    return [a / b for a, b in zip(row["seconds"][name], row["seconds"][unit], strict=True)]


def _copies(row: Row, name: str) -> float:
    return statistics.median(ratios(row, name, "copy"))


def _peers(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row["seconds"])
    return [name for name in names if name not in ("copy", "bnorm")]


def _lead(row: Row, among: Sequence[str] = ()) -> float | None:
    """The fastest peer's time over bnorm's."""
    peers = [peer for peer in _peers([row]) if peer in among or not among]
    return min((statistics.median(ratios(row, p, "bnorm")) for p in peers), default=None)


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.geometric_mean(present) if present else None


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e3:.2f} ms"


def _name(row: Row) -> str:
    return f"{'x'.join(map(str, row['shape']))} {row['layout']}"


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _cases(title: str, rows: list[Row]) -> _Table:
    peers = _peers(rows)
    lines = []
    for row in rows:
        low, high = np.percentile(ratios(row, "bnorm", "copy"), [25, 75])
        lines.append(
            [
                _name(row),
                f"{row['bytes'] / 1e6:.1f}",
                _duration(statistics.median(row["seconds"]["bnorm"])),
                f"{_copies(row, 'bnorm'):.2f} ±{(high - low) / 2:.2f}",
                *(f"{_copies(row, p):.1f}" if p in row["seconds"] else "-" for p in peers),
                _times(_lead(row)),
            ]
        )
    return _Table(title, ["case", "MB", "time", "bnorm", *peers, "lead"], lines)


def _summary(groups: dict[str, list[Row]]) -> _Table:
    lines = []
    for (title, rows), layout in itertools.product(groups.items(), ("planar", "interleaved")):
        large = [r for r in rows if r["bytes"] >= LARGE_BYTES and r["layout"] == layout]
        leads = [lead for lead in map(_lead, large) if lead is not None]
        if large:
            copies = statistics.geometric_mean(_copies(row, "bnorm") for row in large)
            lines.append(
                [
                    title,
                    layout,
                    f"{copies:.2f}",
                    _times(_mean(leads)),
                    _times(min(leads, default=None)),
                ]
            )
    header = ["task", "layout", "copies", "lead", "least lead"]
    return _Table("Geometric means over tensors of 4 MB and more", header, lines)


def _gpu_summary(groups: dict[str, list[Row]], cache_bytes: int) -> _Table:
    lines = []
    for title, rows in groups.items():
        copies = _mean(_copies(row, "bnorm") for row in rows if row["bytes"] > cache_bytes)
        compiled = [row for row in rows if "compile" in row["seconds"]]
        host = statistics.median(s for row in rows for s in row["host_seconds"]["bnorm"])
        lines.append(
            [
                title,
                "-" if copies is None else f"{copies:.2f}",
                _times(_mean(_lead(row, ("eager", "native")) for row in rows)),
                _times(_mean(_lead(row, ("compile",)) for row in compiled)),
                f"{len(compiled)} of {len(rows)}",
                _duration(host),
            ]
        )
    header = ["task", "copies beyond L2", "lead on eager", "on compile", "compiled", "host time"]
    return _Table("Geometric means over both layouts", header, lines)


def _errors(rows: list[Row]) -> _Table:
    lines = []
    for name in ("bnorm", *_peers(rows)):
        if checked := [row for row in rows if name in row["errors"]]:
            worst = max(checked, key=lambda row: row["errors"][name])
            lines.append([name, f"{worst['errors'][name]:.1e}", f"{worst['task']}, {_name(worst)}"])
    return _Table(
        "Largest error, relative to the result's largest value", ["", "error", "on"], lines
    )


def _models(rows: list[Row]) -> _Table:
    lines = []
    for row in rows:
        low, lead, high = np.percentile(ratios(row, "torch", "bnorm"), [25, 50, 75])
        times = [_duration(statistics.median(row["seconds"][name])) for name in ("torch", "bnorm")]
        kept = [f"{size / 1e6:.1f}" for size in row.get("kept_bytes", {}).values()] or ["-", "-"]
        lines.append([row["case"], *times, f"{lead:.2f}x ±{(high - low) / 2:.2f}", *kept])
    header = ["case", "torch", "bnorm", "lead", "torch keeps, MB", "bnorm keeps, MB"]
    return _Table("Whole training steps at batch 16 and 224 px, and one small layer", header, lines)


def _features(rows: list[Row]) -> _Table:
    lines = []
    for row in rows:
        low, cost, high = np.percentile(ratios(row, "bnorm", "without"), [25, 50, 75])
        times = [
            _duration(statistics.median(row["seconds"][name])) for name in ("without", "bnorm")
        ]
        lines.append([row["feature"], *times, f"{cost:.2f}x ±{(high - low) / 2:.2f}"])
    return _Table("A step of norm + ReLU", ["case", "without", "with", "cost"], lines)


def _tapes(rows: list[Row]) -> _Table:
    lines = []
    for row in rows:
        seconds, lead = statistics.median(row["seconds"]["bnorm"]), _lead(row)
        each = seconds / row["ops"]
        shown = f"{each * 1e6:.2f} us" if each < 1e-5 else _duration(each)
        lines.append([row["tape"], _duration(seconds), shown, _times(lead), row.get("remark", "-")])
    return _Table("Tapes", ["case", "time", "an op", "lead", "the estimate"], lines)


def _shaders(rows: list[Row]) -> _Table:
    lines = []
    for row in rows:
        cells = [_duration(statistics.median(row["seconds"]["bnorm"]))]
        for peer in ("unpacked", "tfjs"):
            leads = ratios(row, peer, "bnorm") if peer in row["seconds"] else [math.nan]
            low, lead, high = np.percentile(leads, [25, 50, 75])
            cells.append("-" if math.isnan(lead) else f"{lead:.2f}x ±{(high - low) / 2:.2f}")
        lines.append([row["shader"], *cells, f"{row['errors']['bnorm']:.1e}"])
    header = ["case", "packed", "lead on unpacked", "on TensorFlow.js", "largest error"]
    return _Table("Norm + ReLU on data of mean 1000, on a software renderer", header, lines)


def _tables(results: dict[str, Any]) -> list[_Table]:
    if "shader" in results["rows"][0]:
        return [_shaders(results["rows"])]
    if "tape" in results["rows"][0]:
        return [_tapes(results["rows"])]
    if results["rows"][0].keys() & {"case", "feature"}:
        features, models = (
            [row for row in results["rows"] if k in row] for k in ("feature", "case")
        )
        return [table for table in (_features(features), _models(models)) if table.rows]
    groups: dict[str, list[Row]] = {}
    on_gpu = "gpu" in results
    for task, row in itertools.product((*TASKS, "add step"), results["rows"]):
        if row["task"] == task:
            kind = row["source"] if on_gpu else f"{row['allocator']} allocator"
            groups.setdefault(f"{_TITLES[task]}, {kind}", []).append(row)
    cases = (_cases(f"{title}, in copies", rows) for title, rows in groups.items())
    summary = _gpu_summary(groups, results["cache_bytes"]) if on_gpu else _summary(groups)
    return [t for t in (*cases, _errors(results["rows"]), summary) if t.rows]


def _notes(results: dict[str, Any]) -> list[str]:
    if "shader" in (first := results["rows"][0]):
        peer = f", TensorFlow.js {first['tfjs']}" if "tfjs" in first else ""
        rounds = f"Medians of {results['rounds']} rounds, ± half the interquartile range."
        return [f"Headless Chromium on {first['renderer']}{peer}.", rounds]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    failures = {
        f"{p} failed: {why}"
        for row in results["rows"]
        for p, why in row.get("failures", {}).items()
    }
    software = f"Python {results['python']}, {versions}."
    method = (
        f"Medians of {results['rounds']} rounds, ± half the interquartile range. "
        "The lead is the fastest peer's time over bnorm's."
    )
    if "gpu" in results:
        device = results["gpu"] or "A rehearsal in Triton's interpreter, whose times mean nothing"
        left_out = [
            f"Time ran out before the last {n} cases." for n in [results["cases_left_out"]] if n
        ]
        return [f"{device}; {software}", *results["wrong"], method, *left_out, *sorted(failures)]
    return [
        f"{results['dtype']} on {results['processor']} ({results['instructions']}), "
        f"{results['threads']} threads; {software}",
        method,
        "Import and first training result, in a fresh process: "
        f"{statistics.median(results['cold_start_seconds']):.2f} s.",
        *sorted(failures),
    ]


def show(results: dict[str, Any], console: Console) -> None:
    for title, header, rows in _tables(results):
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
        for position, heading in enumerate(header):
            table.add_column(heading, justify="right" if position else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.width = console.width if console.is_terminal else 120
        console.print(table)
    console.print("\n".join(_notes(results)))


def as_markdown(results: dict[str, Any]) -> str:
    *details, last = _tables(results)
    parts = ["# Benchmark results", "\n".join(_notes(results))]
    for title, header, rows in (last, *details):
        rule = ["---", *["--:"] * (len(header) - 1)]
        parts += [f"## {title}", "\n".join(f"| {' | '.join(r)} |" for r in (header, rule, *rows))]
    return "\n\n".join(parts) + "\n"
