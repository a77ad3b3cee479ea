"""Output files that are either complete or untouched."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write what becomes `path` if the block succeeds. A bad folder fails on entry."""
    target = Path(os.path.realpath(path))
    try:
        folder = tempfile.TemporaryDirectory(prefix=".bnorm-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with folder:
        draft, usual = (Path(folder.name, name + target.suffix) for name in ("draft", "usual"))
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        # Some libraries write their files for the owner alone.
        usual.touch()
        shutil.copymode(target if target.is_file() else usual, draft)
        os.replace(draft, target)
