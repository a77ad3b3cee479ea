"""The progress bar of a command that streams through files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn


@contextmanager
def counting_bytes(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar by some bytes. The bar shows only on a terminal."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # rich 13 prints a line even for a disabled bar.
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=console.quiet) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda done: bar.advance(task, done)
