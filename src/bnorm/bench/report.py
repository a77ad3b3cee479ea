"""Which tables a run gets, and showing them in a terminal or on a Markdown page."""

import itertools
import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from bnorm.bench import tables
from bnorm.bench.contenders import TASKS

_TITLES = {
    "step": "Training step",
    "inference": "Inference",
    "forward": "Training forward",
    "add step": "Training step with an add",
}


def _layer_tables(results: dict[str, Any]) -> list[tables.Table]:
    groups: dict[str, list[tables.Row]] = {}
    on_gpu = results["kind"] == "gpu"
    for task, row in itertools.product((*TASKS, "add step"), results["rows"]):
        if row["task"] == task:
            subtitle = row["source"] if on_gpu else tables.regime(row)
            groups.setdefault(f"{_TITLES[task]}, {subtitle}", []).append(row)
    cases = (tables.cases(f"{title}, in copies", rows) for title, rows in groups.items())
    summary = (
        tables.gpu_summary(groups, results["cache_bytes"]) if on_gpu else tables.summary(groups)
    )
    variants = tables.variants(next(iter(groups.values())))
    return [t for t in (variants, *cases, tables.errors(results["rows"]), summary) if t.rows]


def _tables(results: dict[str, Any]) -> list[tables.Table]:
    rows = results["rows"]
    match results["kind"]:
        case "shaders":
            return [tables.shaders(rows)]
        case "sweep":
            return tables.sweep(rows)
        case "tapes":
            return [tables.tapes(rows)]
        case "models":
            features, models = ([row for row in rows if k in row] for k in ("feature", "case"))
            return [t for t in (tables.features(features), tables.models(models)) if t.rows]
        case "layers" | "gpu":
            return _layer_tables(results)
    raise ValueError(f"there are no tables for {results['kind']}")


def _notes(results: dict[str, Any]) -> list[str]:
    if results["kind"] == "shaders":
        first = results["rows"][0]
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
    if results["kind"] == "gpu":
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


def markdown_table(table: tables.Table) -> str:
    """The table under a heading of its title."""
    rule = ["---", *["--:"] * (len(table.header) - 1)]
    lines = (f"| {' | '.join(row)} |" for row in (table.header, rule, *table.rows))
    return "\n".join([f"## {table.title}", "", *lines])


def as_markdown(results: dict[str, Any]) -> str:
    *details, last = _tables(results)
    parts = ["# Benchmark results", "\n".join(_notes(results))]
    return "\n\n".join([*parts, *map(markdown_table, (last, *details))]) + "\n"
