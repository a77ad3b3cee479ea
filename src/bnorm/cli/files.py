"""Files as commands meet them: a failure is one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from bnorm.core import files


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    try:
        with files.replacing(path) as draft:
            yield draft
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
