"""Tables of measured rows, as Markdown whose columns also line up in a terminal."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnorm.bench import figures
from bnorm.bench.figures import Row


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        first, *others = (
            max(3, *map(len, column)) for column in zip(self.header, *self.rows, strict=True)
        )
        rule = ["-" * first, *(":".rjust(width, "-") for width in others)]
        lines = (
            [name.ljust(first), *map(str.rjust, cells, others)]
            for name, *cells in (self.header, rule, *self.rows)
        )
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float) -> str:
    """The value to three significant digits, without an exponent."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def milliseconds(seconds: Sequence[float]) -> str:
    return number(statistics.median(seconds) * 1e3)


def gain_with_spread(row: Row, peer: str) -> str:
    if peer not in row["seconds"]:
        return "-"
    return f"{figures.gain(row, peer):.2f}x ±{figures.spread(row, peer):.2f}"


def mean(gains: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(gains):.2f}x" if gains else "-"


def mean_and_range(gains: Sequence[float]) -> str:
    return f"{mean(gains)} ({min(gains):.2f} to {max(gains):.2f})" if gains[1:] else mean(gains)


def cases(rows: list[Row]) -> Table:
    """A line for each row: bnorm's time, and its gain over each peer."""
    peers, has_copy = figures.peers(rows), "copy" in rows[0]["seconds"]
    lines = [
        [
            row["case"],
            milliseconds(row["seconds"][figures.ours(row, peers[0]) if peers else "bnorm"]),
            *([f"{figures.ratio(row, 'bnorm', 'copy'):.2f}"] if has_copy else []),
            *(gain_with_spread(row, peer) for peer in peers),
        ]
        for row in rows
    ]
    gains = (f"Over {peer}" for peer in peers)
    return Table(["Case", "bnorm (ms)", *["In copies"] * has_copy, *gains], lines)


def summary(rows: list[Row]) -> Table:
    """A line for each group: the geometric mean and the range of the gains over each peer."""
    peers = figures.peers(rows)
    lines = [
        [name, str(len(group)), *(mean_and_range(figures.gains(group, peer)) for peer in peers)]
        for name, group in figures.grouped(rows).items()
    ]
    return Table(["Group", "Cases", *(f"Over {peer}" for peer in peers)], lines)
