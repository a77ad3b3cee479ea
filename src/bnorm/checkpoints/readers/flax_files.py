"""Flax's two formats: one msgpack file, and a folder of Orbax's."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import LazyArray
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order, named_file
from bnorm.core import dtypes
from bnorm.core.dtypes import Array
from bnorm.utilities.extras import library

# These first bytes come from msgpack's specification. A fixed extension's byte maps to its size.
# That of any other extension, or of binary data, maps to how many bytes state the size.
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_EXTENSIONS, _BINARY = {0xC7: 1, 0xC8: 2, 0xC9: 4}, {0xC4: 1, 0xC5: 2, 0xC6: 4}
# Flax's extension for an array, which is a list of its shape, its dtype and its bytes.
_ARRAY = b"\x01"

ORBAX_MARKS = ("_METADATA", "manifest.ocdbt")
_ZARR_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
# Older versions of Orbax put small arrays into one msgpack file of this name.
AGGREGATE = "checkpoint"


class _Msgpack:
    """Walks a msgpack file. The library would hold an array in memory to skip it, so this class
    seeks past arrays itself."""

    def __init__(self, source: OpenFiles, file: IO[bytes]) -> None:
        self._library = library("msgpack", "a Flax file", "msgpack")
        self._source, self._file, self._count = source, file, 0
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)

    def _take(self, what: str = "unpack") -> Any:
        """Calls the unpacker's method `what`, and moves the file past what that has read."""
        start, most = self._file.tell(), limits.MAX_HEADER_BYTES
        unpacker = self._library.Unpacker(
            self._file, read_size=64, max_buffer_size=most, max_array_len=limits.MAX_NAMES
        )
        try:
            value = getattr(unpacker, what)()
        except self._library.BufferFull:
            raise Refusal(f"has more than the limit of {most:,} bytes in one text") from None
        self._file.seek(start + unpacker.tell())
        return value

    def _first_byte(self) -> int:
        if not (first := self._file.read(1)):
            raise Refusal("is truncated")
        self._file.seek(-1, io.SEEK_CUR)
        return first[0]

    def _length(self, first: int) -> int:
        self._file.seek(1, io.SEEK_CUR)
        stated = self._file.read((_EXTENSIONS | _BINARY).get(first, 0))
        return _FIXED_EXTENSIONS.get(first) or int.from_bytes(stated)

    def _key(self) -> str:
        if self._first_byte() in _MAPS | _LISTS:
            raise Refusal("is damaged: a key is neither text nor a number")
        return str(self._take())[: limits.MAX_NAME_LENGTH]

    def arrays(self, path: tuple[str, ...] = ()) -> Iterator[tuple[str, LazyArray]]:
        self._count += 1
        limits.check("names", self._count, limits.MAX_NAMES)
        limits.check("levels of nesting", len(path), limits.MAX_DEPTH)
        if (first := self._first_byte()) in _MAPS | _LISTS:
            count = self._take("read_map_header" if first in _MAPS else "read_array_header")
            limits.check("names", count, limits.MAX_NAMES)
            for position in range(count):
                yield from self.arrays((*path, self._key() if first in _MAPS else str(position)))
        elif first in _FIXED_EXTENSIONS | _EXTENSIONS | _BINARY:
            length = self._length(first)
            kind = None if first in _BINARY else self._file.read(1)
            if (end := self._file.seek(length, io.SEEK_CUR)) > self._size:
                raise Refusal(f"is truncated: it ends within {'/'.join(path)[:100]}")
            if kind == _ARRAY:
                yield "/".join(path), partial(self._array, "/".join(path), end - length)
        else:
            self._take()

    def _array(self, name: str, start: int) -> Array:
        self._file.seek(start)
        self._take("read_array_header")
        rank = self._take("read_array_header")
        limits.check("axes in an array", rank, limits.MAX_DEPTH)
        shape, dtype = [int(self._key()) for _ in range(rank)], dtypes.named(self._key())
        length = self._length(self._first_byte())
        array = self._source.array(name, self._file, self._file.tell(), shape, dtype)
        if array.nbytes != length:
            raise Refusal(f"is damaged: {name[:100]} has {length} bytes for the shape {shape}")
        return array


def msgpack(source: OpenFiles, path: Path) -> Contents:
    return Contents(dict(_Msgpack(source, source.open(path)).arrays()), framework="flax")


def orbax(source: OpenFiles, folder: Path) -> Contents:
    """Reads an Orbax folder. Each array is a Zarr array, in a folder of its own or in one database
    of TensorStore's."""
    tensorstore = library("tensorstore", "an Orbax folder", "orbax")
    for count, file in enumerate(folder.rglob("*")):
        limits.check("files", count, limits.MAX_NAMES)
        if not file.is_dir() or file.is_symlink():
            named = named_file(folder / ORBAX_MARKS[0], str(file.relative_to(folder)))
            source.allow(named.stat().st_size)
    spec: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
    if (folder / "manifest.ocdbt").exists():
        spec = {"driver": "ocdbt", "base": spec}
    # Without a cache, the database would decode its whole index again for each array.
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": limits.SPARE_BYTES}})
    store = tensorstore.KvStore.open(spec, context=context).result()

    def read(name: str, driver: str) -> Array:
        place = store / f"{name}/"
        stored = tensorstore.open({"driver": driver}, kvstore=place, read=True).result()
        itemsize = stored.dtype.numpy_dtype.itemsize
        for shape in (stored.shape, stored.chunk_layout.write_chunk.shape or ()):
            source.claim(name, shape, itemsize)
        array: Array = stored.read().result()
        return array

    readers: dict[str, LazyArray] = {}
    if (folder / AGGREGATE).is_file():
        readers |= msgpack(source, folder / AGGREGATE).readers
    for key in in_natural_order(key.decode() for key in store.list().result()):
        name, _, leaf = key.rpartition("/")
        if leaf in _ZARR_DRIVERS:
            readers[name.replace(".", "/")] = partial(read, name, _ZARR_DRIVERS[leaf])
    return Contents(readers, framework="flax")
