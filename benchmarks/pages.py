"""Printing results as the tables of a Markdown page."""

from collections.abc import Callable, Iterable, Iterator

Row = Iterable[object]
# It takes the number of rounds, and gives the headings and then the rows. Its docstring is a title.
Part = Callable[[int], Iterator[Row]]


def print_parts(parts: Iterable[Part], rounds: int) -> None:
    for part in parts:
        print(f"\n## {part.__doc__}\n")
        for number, row in enumerate(part(rounds)):
            cells = [*map(str, row)]
            print(f"| {' | '.join(cells)} |", flush=True)
            if number == 0:
                print("|" + " --- |" * len(cells))
