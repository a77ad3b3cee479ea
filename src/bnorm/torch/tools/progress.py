"""The bar that slow tools show."""

from rich.console import Console
from rich.progress import Progress


def progress_bar(is_shown: bool | None, *, auto_refresh: bool = True) -> Progress:
    """By default it is shown on a terminal and in a notebook. It vanishes when it is done."""
    console = Console(stderr=True)
    is_shown = (console.is_terminal or console.is_jupyter) if is_shown is None else is_shown
    return Progress(
        console=console, transient=True, disable=not is_shown, auto_refresh=auto_refresh
    )
