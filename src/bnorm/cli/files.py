"""Output files that are either complete or untouched."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write what becomes `path` if the block succeeds. A bad path fails on entry."""
    try:
        folder = tempfile.TemporaryDirectory(prefix=".bnorm-", dir=path.parent)
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None
    with folder:
        draft = Path(folder.name, path.name)
        yield draft
        os.replace(draft, path)
