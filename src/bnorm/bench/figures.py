"""Ratios and means of measured rows.

A row's "seconds" has each contender's time in each round. bnorm's contenders have names that start
with "bnorm". Where there are several, the row's "ours" names the one that meets each peer.
"""

import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

Row = dict[str, Any]


def ratios(row: Row, name: str, unit: str) -> list[float]:
    return [a / b for a, b in zip(row["seconds"][name], row["seconds"][unit], strict=True)]


def ratio(row: Row, name: str, unit: str) -> float:
    return statistics.median(ratios(row, name, unit))


def peers(rows: Iterable[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row["seconds"])
    return [name for name in names if name != "copy" and not name.startswith("bnorm")]


def ours(row: Row, peer: str) -> str:
    return str(row.get("ours", {}).get(peer, "bnorm"))


def gain(row: Row, peer: str) -> float:
    """The peer's time over bnorm's."""
    return ratio(row, peer, ours(row, peer))


def spread(row: Row, peer: str) -> float:
    """Half the interquartile range of the gain."""
    low, high = np.percentile(ratios(row, peer, ours(row, peer)), [25, 75])
    return float(high - low) / 2


def gains(rows: Iterable[Row], peer: str) -> list[float]:
    """Of the rows in which the peer took part."""
    return [gain(row, peer) for row in rows if peer in row["seconds"]]


def lead(row: Row) -> float:
    """The gain over the fastest peer."""
    return min(gain(row, peer) for peer in peers([row]))


def grouped(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row)
    return groups
