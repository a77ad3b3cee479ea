"""From measured rows to the text of each table."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Smaller tensors measure the cost of a call rather than of memory, and stay out of the means.
LARGE_BYTES = 4_000_000

WORST_SHOWN = 12
_SIZES = [
    ("under 100 KB", 0, 1e5),
    ("to 4 MB", 1e5, LARGE_BYTES),
    ("larger", LARGE_BYTES, math.inf),
]

Row = dict[str, Any]


class Table(NamedTuple):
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


def _megabytes(row: Row) -> str:
    size = row["bytes"] / 1e6
    return f"{size:.1f}" if size >= 1 else f"{size:.2g}"


def _name(row: Row) -> str:
    return f"{'x'.join(map(str, row['shape']))} {row['layout']}"


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def regime(row: Row) -> str:
    alone = ", no activation" * (row["activation"] == "none")
    return f"{row['dtype']}{alone}, {row['allocator']} allocator"


def cases(title: str, rows: list[Row]) -> Table:
    peers = _peers(rows)
    lines = []
    for row in rows:
        low, high = np.percentile(ratios(row, "bnorm", "copy"), [25, 75])
        from_numpy = row.get("variants", {}).get("NumPy")
        lines.append(
            [
                _name(row),
                _megabytes(row),
                _duration(statistics.median(row["seconds"]["bnorm"])),
                f"{_copies(row, 'bnorm'):.2f} ±{(high - low) / 2:.2f}",
                *(f"{_copies(row, p):.1f}" if p in row["seconds"] else "-" for p in peers),
                _times(_lead(row)),
                *([_duration(statistics.median(from_numpy))] if from_numpy else []),
            ]
        )
    header = ["case", "MB", "time", "bnorm", *peers, "lead"]
    return Table(title, header + ["from NumPy"] * bool(rows[0].get("variants")), lines)


def summary(groups: dict[str, list[Row]]) -> Table:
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
    header = ["task", "layout", "time in copies", "lead", "least lead"]
    return Table("Geometric means over tensors of 4 MB and more", header, lines)


def variants(rows: list[Row]) -> Table:
    large = [row for row in rows if row["bytes"] >= LARGE_BYTES]
    lines = []
    for name in dict.fromkeys(name for row in large for name in row.get("variants", ())):
        costs = [
            statistics.median(np.divide(row["variants"][name], row["seconds"]["bnorm"]))
            for row in large
        ]
        lines.append([name, *map(_times, (_mean(costs), min(costs), max(costs)))])
    title = "Other ways through the first kind of step, in multiples of its time"
    return Table(title, ["with", "geometric mean", "least", "most"], lines)


def sweep(rows: list[Row]) -> list[Table]:
    def lead(row: Row) -> float:
        return statistics.median(ratios(row, "torch", "bnorm"))

    def cells(row: Row) -> list[str]:
        case = f"{row['task']}, {_name(row)}, {row['dtype']}, {row['activation']}"
        return [case, _megabytes(row), f"{_copies(row, 'bnorm'):.1f}", _times(lead(row))]

    lines = []
    for task, (size, low, high) in itertools.product(("step", "inference"), _SIZES):
        if leads := [lead(r) for r in rows if r["task"] == task and low <= r["bytes"] < high]:
            counts = len(leads), sum(value < 1 for value in leads)
            lines.append([task, size, *map(str, counts), _times(_mean(leads)), _times(min(leads))])
    least = [*map(cells, sorted(rows, key=lead)[:WORST_SHOWN])]
    header = ["task", "size", "cases", "lost", "lead", "least lead"]
    return [
        Table("The least leads", ["case", "MB", "time in copies", "lead"], least),
        Table("Random layers with their activations, beside torch.nn's", header, lines),
    ]


def gpu_summary(groups: dict[str, list[Row]], cache_bytes: int) -> Table:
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
    return Table("Geometric means over both layouts", header, lines)


def errors(rows: list[Row]) -> Table:
    lines = []
    dtypes = dict.fromkeys(row.get("dtype", "") for row in rows)
    for dtype, name in itertools.product(dtypes, ("bnorm", *_peers(rows))):
        if checked := [r for r in rows if name in r["errors"] and r.get("dtype", "") == dtype]:
            worst = max(checked, key=lambda row: row["errors"][name])
            where = f"{worst['task']}, {_name(worst)}"
            lines.append([f"{name} {dtype}".strip(), f"{worst['errors'][name]:.1e}", where])
    return Table(
        "Largest error, relative to the result's largest value", ["", "error", "on"], lines
    )


def models(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        low, lead, high = np.percentile(ratios(row, "torch", "bnorm"), [25, 50, 75])
        times = [_duration(statistics.median(row["seconds"][name])) for name in ("torch", "bnorm")]
        kept = [f"{size / 1e6:.1f}" for size in row.get("kept_bytes", {}).values()] or ["-", "-"]
        lines.append([row["case"], *times, f"{lead:.2f}x ±{(high - low) / 2:.2f}", *kept])
    header = ["case", "torch", "bnorm", "lead", "torch keeps, MB", "bnorm keeps, MB"]
    return Table("Whole training steps at batch 16 and 224 px, and one small layer", header, lines)


def features(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        low, cost, high = np.percentile(ratios(row, "bnorm", "without"), [25, 50, 75])
        times = [
            _duration(statistics.median(row["seconds"][name])) for name in ("without", "bnorm")
        ]
        lines.append([row["feature"], *times, f"{cost:.2f}x ±{(high - low) / 2:.2f}"])
    return Table("A step of norm + ReLU", ["case", "without", "with", "cost"], lines)


def tapes(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        seconds, lead = statistics.median(row["seconds"]["bnorm"]), _lead(row)
        each = seconds / row["ops"]
        shown = f"{each * 1e6:.2f} us" if each < 1e-5 else _duration(each)
        lines.append([row["tape"], _duration(seconds), shown, _times(lead), row.get("remark", "-")])
    return Table("Tapes", ["case", "time", "an op", "lead", "the estimate"], lines)


def shaders(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        cells = [_duration(statistics.median(row["seconds"]["bnorm"]))]
        for peer in ("unpacked", "tfjs"):
            leads = ratios(row, peer, "bnorm") if peer in row["seconds"] else [math.nan]
            low, lead, high = np.percentile(leads, [25, 50, 75])
            cells.append("-" if math.isnan(lead) else f"{lead:.2f}x ±{(high - low) / 2:.2f}")
        lines.append([row["shader"], *cells, f"{row['errors']['bnorm']:.1e}"])
    header = ["case", "packed", "lead on unpacked", "on TensorFlow.js", "largest error"]
    return Table("Norm + ReLU on data of mean 1000, on a software renderer", header, lines)
