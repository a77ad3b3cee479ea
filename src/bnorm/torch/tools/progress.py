"""The progress bar that slow tools show."""

from rich.console import Console
from rich.progress import Progress


def progress_bar(is_shown: bool | None, *, auto_refresh: bool = True) -> Progress:
    """Return a bar that vanishes when done. By default only terminals and notebooks show it."""
    console = Console(stderr=True)
    is_shown = (console.is_terminal or console.is_jupyter) if is_shown is None else is_shown
    console.quiet = not is_shown  # rich 13 prints a line even for a disabled bar.
    return Progress(
        console=console, transient=True, disable=not is_shown, auto_refresh=auto_refresh
    )
