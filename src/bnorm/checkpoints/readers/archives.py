"""Zip archives, whose members can be read in part."""

import io
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.source import OpenFiles

# A member up to this size is read whole, which also tests its checksum.
_SMALL_BYTES = 1 << 20
# The end of a member's own header has the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Window(io.RawIOBase):
    """A range of a file, as a file of its own. It stands in for `zipfile`'s members, which before
    Python 3.12 seek by reading all that comes before."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        content = self._file.read(max(min(len(buffer), self._size - self._position), 0))
        memoryview(buffer)[: len(content)] = content
        self._position += len(content)
        return len(content)


class _WithLimitedReads(io.BufferedReader):
    """A file that refuses a large read, and so bounds an archive's directory. `zipfile` reads the
    whole directory at once, and then makes an object of every entry."""

    def read(self, size: int | None = -1) -> bytes:
        limits.check("bytes in its directory", size or 0, limits.MAX_HEADER_BYTES // 2)
        return super().read(size)


def names_in(path: Path) -> list[str]:
    """The names of an archive's members. It also checks the directory's size and compression."""
    with _WithLimitedReads(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Refusal("is compressed with another method than deflate; zip it again")
        return archive.namelist()


class Archive:
    """An open zip archive. `names_in` must have accepted it first."""

    def __init__(self, source: OpenFiles, path: Path) -> None:
        self._source, self._file = source, source.open(path)
        self.zip = source.enter_context(zipfile.ZipFile(self._file))

    def seekable(self, name: str) -> IO[bytes]:
        """A member as a file that seeks quickly: a window into the archive, or an unpacked copy."""
        member = self.zip.getinfo(name)
        # PyTorch can be told to write no checksums.
        is_checked = member.file_size <= _SMALL_BYTES and member.CRC != 0
        if member.compress_type == zipfile.ZIP_STORED and not is_checked:
            self._file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
            window = _Window(self._file, self._file.tell() + sum(lengths), member.compress_size)
            return io.BufferedReader(window)
        self._source.unpack(member.file_size)
        copy = self._source.enter_context(tempfile.SpooledTemporaryFile(_SMALL_BYTES))  # noqa: SIM115
        with self.zip.open(member) as packed:
            shutil.copyfileobj(packed, copy)
        copy.seek(0)
        return copy
