"""Phrases that several messages share."""

from collections.abc import Iterable


def some_of(names: Iterable[str], shown: int, total: int | None = None) -> str:
    """Lists the first names, as in "a, b and 3 more". `total` also counts names not passed."""
    listed = [*names]
    more = (len(listed) if total is None else total) - shown
    return ", ".join(listed[:shown]) + f" and {more:,} more" * (more > 0)
