"""Tables for a terminal or a pipe."""

from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table

# The width for output into a pipe, where a row must never be wrapped.
UNLIMITED_WIDTH = 10_000


def new(*headings: str, on_the_right: Collection[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in on_the_right else "left", overflow="fold"
        )
    return table


def show(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else UNLIMITED_WIDTH
    console.print(table)
