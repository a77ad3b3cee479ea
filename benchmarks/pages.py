"""Printing results as the tables of a Markdown page."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

Row = Iterable[object]
# It takes the number of rounds, and gives the headings and then the rows. Its docstring is a title.
Part = Callable[[int], Iterator[Row]]


def figure(value: float) -> str:
    """The value to three significant digits, without an exponent."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def print_parts(parts: Iterable[Part], rounds: int) -> None:
    for part in parts:
        print(f"\n## {part.__doc__}\n")
        for number, row in enumerate(part(rounds)):
            cells = [*map(str, row)]
            print(f"| {' | '.join(cells)} |", flush=True)
            if number == 0:
                print("|" + " --- |" * len(cells))
