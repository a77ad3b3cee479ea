"""Tables for a terminal or a pipe."""

from collections.abc import Collection, Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

# The width for output into a pipe, where a row must never be wrapped.
UNLIMITED_WIDTH = 10_000


def show(
    headings: Iterable[str], rows: Iterable[Iterable[Any]], on_the_right: Collection[str]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in headings:
        table.add_column(name, justify="right" if name in on_the_right else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else UNLIMITED_WIDTH
    console.print(table)
