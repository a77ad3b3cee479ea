"""What the benchmark's commands share: their arguments, and how they stop."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from bnorm.bench.processes import BenchmarkError


def rounds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


@contextmanager
def stopping_on_failure() -> Iterator[None]:
    """Shows a failed process's own traceback and then its error, without this process's frames."""
    try:
        yield
    except BenchmarkError as error:
        raise SystemExit("\n".join([*getattr(error, "__notes__", ()), str(error)])) from None
