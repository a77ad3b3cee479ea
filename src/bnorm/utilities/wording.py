"""Phrases that several messages share."""

from collections.abc import Iterable


def escaped(text: object) -> str:
    """The text with escapes for whatever a terminal would act on, line breaks included."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def some_of(names: Iterable[str], shown: int, total: int | None = None) -> str:
    """Lists the first names, as in "a, b and 3 more". `total` also counts names not passed."""
    listed = [*names]
    more = (len(listed) if total is None else total) - shown
    return ", ".join(listed[:shown]) + f" and {more:,} more" * (more > 0)
