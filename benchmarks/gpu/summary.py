"""One page on the files that the parts of the GPU check have left in a folder."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from bnorm.bench.figures import Row, gain, grouped, ours, peers
from bnorm.bench.tables import Table

# Eager PyTorch's time over bnorm's: as a mean over the fused steps, and for the slowest model.
TARGET_ON_THE_STEP = 1.5
TARGET_ON_EVERY_MODEL = 1.0


class Status(NamedTuple):
    outcome: str
    seconds: float
    machine: str
    rehearsed: bool


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def _test_counts(path: Path) -> str:
    if not path.exists():
        return "-"
    counts = next(ElementTree.parse(path).iter("testsuite")).attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    return f"{int(counts['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"


def _models(rows: list[Row]) -> Table:
    def line(row: Row, peer: str) -> list[str]:
        def both(values: dict[str, float], unit: float) -> list[str]:
            return [
                f"{values[n] / unit:.1f}" if n in values else "-" for n in (peer, ours(row, peer))
            ]

        return [
            f"{row['group']}: {row['case']}, {peer}",
            f"{gain(row, peer):.2f}x",
            *both({name: statistics.median(s) for name, s in row["seconds"].items()}, 1e-3),
            *both(row["peak_bytes"], 1e6),
            *both(row["first_seconds"], 1),
        ]

    units = ("step in ms", "peak in MB", "first step in s")
    header = ["case", "lead", *(f"{unit}, {name}" for unit in units for name in ("torch", "bnorm"))]
    return Table(header, [line(row, peer) for row in rows for peer in peers([row])])


def _verdict(what: str, lead: float, target: float, status: Status, left_out: int = 0) -> list[str]:
    if status.rehearsed:
        verdict = "means nothing"
    elif status.outcome != "passed" or left_out:
        verdict = "incomplete"
    else:
        verdict = "met" if lead >= target else "missed"
    return [what, f"{lead:.2f}x", f"{target:.2f}x", verdict]


def _step_verdicts(layers: dict[str, Any], status: Status) -> Iterator[list[str]]:
    """One for each dtype, as cuDNN does not take them all."""
    steps = [row for row in layers["rows"] if row["task"] == "step" and "eager" in row["seconds"]]
    for group, rows in grouped(steps).items():
        mean = statistics.geometric_mean(gain(row, "eager") for row in rows)
        on_cudnn = sum(row["eager_takes_cudnn"] for row in rows)
        what = f"Norm + ReLU, {group}, mean of {len(rows)} cases, {on_cudnn} of them on cuDNN"
        yield _verdict(what, mean, TARGET_ON_THE_STEP, status, layers["cases_left_out"])


def statuses_in(results: Path, parts: Sequence[str]) -> dict[str, Status]:
    found = {part: _read(results / f"{part}.status.json") for part in parts}
    return {part: Status(**fields) for part, fields in found.items() if fields}


def as_markdown(results: Path, parts: Sequence[str]) -> str:
    statuses = statuses_in(results, parts)
    lines = [
        [part, s.outcome, f"{s.seconds:.0f}", _test_counts(results / f"{part}.xml"), s.machine]
        if (s := statuses.get(part))
        else [part, "has not run", "-", "-", "-"]
        for part in parts
    ]
    layers, models = (
        _read(results / f"{part}.json") if part in statuses else None
        for part in ("layers", "models")
    )
    verdicts = [*_step_verdicts(layers, statuses["layers"])] if layers else []
    if models:
        least = min(gain(row, "eager") for row in models["rows"])
        what = f"Whole models, the least of {len(models['rows'])}"
        verdicts.append(_verdict(what, least, TARGET_ON_EVERY_MODEL, statuses["models"]))
    tables = {
        "Parts": Table(["part", "outcome", "seconds", "tests", "ran on"], lines),
        "Eager PyTorch's time over bnorm's": Table(["step", "lead", "target", "verdict"], verdicts),
        "Whole steps": _models(models["rows"] if models else []),
    }
    headed = (f"## {title}\n\n{table}" for title, table in tables.items() if table.rows)
    return "\n\n".join(["# GPU check", *headed]) + "\n"
