"""The progress bar that slow tools and commands show."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress, ProgressColumn, TransferSpeedColumn


def progress_bar(
    is_shown: bool | None, *more_columns: ProgressColumn, auto_refresh: bool = True
) -> Progress:
    """Returns a bar that vanishes when done. By default only terminals and notebooks show it."""
    console = Console(stderr=True)
    is_shown = (console.is_terminal or console.is_jupyter) if is_shown is None else is_shown
    console.quiet = not is_shown  # rich 13 prints a line even for a disabled bar.
    columns = *Progress.get_default_columns(), *more_columns
    return Progress(
        *columns, console=console, transient=True, disable=not is_shown, auto_refresh=auto_refresh
    )


@contextmanager
def counting_bytes(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar by some bytes."""
    with progress_bar(None, DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda done: bar.advance(task, done)
