"""Compiled code kept in the user's cache folder, so that a later process does not compile it again.

An entry is one file: a checksum over its key and its content, and then the content. Whatever goes
wrong with a file or the folder, the entry counts as missing and the code is compiled.
"""

import hashlib
import itertools
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

import platformdirs

from bnorm.utilities import system

VARIABLE = "BNORM_CACHE"
# A kernel takes 2 to 30 KB. Beyond this size the entries that were used longest ago are removed.
MAX_BYTES = 64 << 20
MAX_ENTRY_BYTES = 4 << 20
# Measuring the folder takes as long as a small compile, so only some writes are followed by it.
WRITES_BETWEEN_TRIMS = 64

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Only files with these names are ever removed: entries, and the drafts of killed processes.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(kernel|\w+\.draft)")
_writes = itertools.count()


def _source_digest() -> bytes | None:
    """A hash of the source that generates code, or None if the package is installed without it."""
    package = Path(__file__).parents[2]
    files = sorted(package.rglob("*.py"))
    digest = hashlib.sha256(sys.version.encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.digest() if files else None


# The source is read on import, because an upgrade may replace the files under a running process.
_SOURCE = _source_digest()


def folder() -> Path | None:
    """The cache's folder, or None if the cache is turned off."""
    setting = os.environ.get(VARIABLE, "")
    if setting.lower() in ("0", "off") or _SOURCE is None:
        return None
    return Path(os.path.expanduser(setting) or platformdirs.user_cache_dir("bnorm", False))


def _name(key: str) -> str:
    return hashlib.sha256((_SOURCE or b"") + key.encode()).hexdigest()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    name = _name(key)
    path = place / f"{name}.kernel"
    try:
        status = path.lstat()
        # The content will be run, so it has to be this user's own.
        is_ours = stat.S_ISREG(status.st_mode) and system.is_own_file(status)
        stored = path.read_bytes() if is_ours and status.st_size <= MAX_ENTRY_BYTES else b""
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def write(key: str, content: bytes) -> None:
    """Stores an entry atomically, so that other processes see all of it or none of it."""
    if (place := folder()) is None:
        return
    name = _name(key)
    with suppress(OSError):
        place.mkdir(0o700, parents=True, exist_ok=True)
        # On Windows, `tempfile` would retry for a long time in a folder that denies writing.
        draft = place / f"{name}.{os.urandom(8).hex()}.draft"
        try:
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(place / f"{name}.kernel")
        finally:
            draft.unlink(missing_ok=True)
        if next(_writes) % WRITES_BETWEEN_TRIMS == 0:
            _trim(place)


def _trim(place: Path) -> None:
    found = []
    for path in place.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            with suppress(OSError):
                status = path.lstat()
                found.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > MAX_BYTES:
            with suppress(OSError):
                path.unlink()
