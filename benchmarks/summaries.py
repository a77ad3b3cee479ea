"""The tables that only the benchmarks need, beside those of `bnorm bench`."""

import functools
from collections.abc import Iterator

from bnorm.bench import figures, tables
from bnorm.bench.figures import Row
from bnorm.bench.tables import Table, number

MOST_LOSSES_SHOWN = 6


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    return f"{value:.1e}" if 0 < abs(value) < 1e-4 else number(value)


def of_figures(group: str, rows: list[Row]) -> Table:
    lines = [[row["case"], *map(_cell, row["figures"].values())] for row in rows]
    return Table([group, *rows[0]["figures"]], lines)


def sides(row: Row) -> Table:
    """What each side of a whole model's row did."""
    lines = [
        [
            name,
            tables.milliseconds(row["seconds"][name]),
            number(facts["first_seconds"]),
            str(facts["faults"]),
            number(facts["peak"] / 1e6),
        ]
        for name, facts in row["facts"].items()
    ]
    return Table(["Side", "Step (ms)", "First step (s)", "Page faults", "Peak (MB)"], lines)


def losses(rows: list[Row]) -> Table:
    """The worst cases against their fastest peer. The summary already shows a group of one."""
    lost = []
    for group in figures.grouped(rows).values():
        for row in group if group[1:] else ():
            # bnorm's plain norm shows what an option costs, and is no rival.
            rivals = [peer for peer in figures.peers([row]) if peer != "plain"]
            fastest = min(rivals, key=functools.partial(figures.gain, row), default=None)
            if fastest and figures.gain(row, fastest) < 1:
                lost.append((row, fastest))
    lost.sort(key=lambda entry: figures.gain(*entry))
    lines = [
        [f"{row['group']}: {row['case']}", peer, tables.gain_with_spread(row, peer)]
        for row, peer in lost[:MOST_LOSSES_SHOWN]
    ]
    shown = f", the worst {len(lines)} of {len(lost)}" * (len(lines) < len(lost))
    return Table([f"Cases that lose{shown}", "Against", "Gain"], lines)


def compiling(rows: list[Row]) -> Table:
    """What `torch.compile` does to a converted model, and how long it takes on each side."""
    lines = [
        [
            row["group"],
            f"{figures.ratio(row, 'bnorm tuned', 'bnorm compiled'):.2f}x",
            *(number(row["facts"][n]["first_seconds"]) for n in ("compiled", "bnorm compiled")),
        ]
        for row in rows
    ]
    return Table(["Group", "Over eager bnorm", "Compiling PyTorch (s)", "With bnorm (s)"], lines)


def _of_other_rows(rows: list[Row]) -> Iterator[Table]:
    for group, own in figures.grouped(row for row in rows if "figures" in row).items():
        yield of_figures(group, own)


def in_short(rows: list[Row]) -> list[Table]:
    """What a page shows of a section."""
    timed = [row for row in rows if "seconds" in row]
    found = [tables.summary(timed), losses(timed), *_of_other_rows(rows)]
    return [table for table in found if table.rows]


def in_full(rows: list[Row]) -> list[Table]:
    """What a run prints of a section."""
    groups = figures.grouped(row for row in rows if "seconds" in row)
    each = ((group, tables.cases(own)) for group, own in groups.items())
    return [*(Table([group, *t.header[1:]], t.rows) for group, t in each), *in_short(rows)]
