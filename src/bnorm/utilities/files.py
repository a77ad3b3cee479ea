"""Reads the start of a file, and writes outputs so that each is either complete or untouched."""

import errno
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bnorm.core.dtypes import Array
from bnorm.utilities import system

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


@contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
    # On Windows, `tempfile` would retry for ever in a folder that denies writing.
    folder = Path(os.path.realpath(path)).parent / f".bnorm-{os.urandom(8).hex()}"
    try:
        folder.mkdir(system.DRAFT_FOLDER_MODE)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_writable(path: Path) -> None:
    """Raises if `path` cannot be written, so that long work can fail before it starts."""
    with _folder_beside(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path of a draft, which replaces `path` if the block succeeds.

    A folder that cannot be written fails on entry.
    """
    with _folder_beside(path) as folder:
        draft, usual = (Path(folder, name + path.suffix[:16]) for name in ("draft", "usual"))
        try:
            usual.touch()
            yield draft
            if path.is_file():
                # A power cut must not take the old file before the new one is on the disk.
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise OSError(error.errno, error.strerror, str(path)) from None
        # Some libraries write their files for the owner alone.
        shutil.copymode(path if path.is_file() else usual, draft)
        os.replace(draft, os.path.realpath(path))


def save_safetensors(path: Path, arrays: Mapping[str, Array], metadata: Any = None) -> None:
    """Writes the file. A failure raises the system's own error, which the library only quotes."""
    try:
        dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        safetensors.numpy.save_file(dense, path, metadata)
    except safetensors.SafetensorError as error:
        quoted = re.search(r"(?:os error|Os { code:) (\d+)", str(error))
        raise (system.error(int(quoted[1])) if quoted else OSError(errno.EIO, str(error))) from None
