"""Reads `.npy` files a piece at a time, and writes their headers."""

import math
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from bnorm.core import checks
from bnorm.core.dtypes import Array, DType, Shape, native_float
from bnorm.core.layout import pieces
from bnorm.utilities import npy

# A piece and its result stay in the last-level cache from the read to the write.
PIECE_BYTES = 4 << 20
# For the first bytes of files that are no `.npy`: what such a file is, and what to do instead.
_OTHER_KINDS = [
    (rb"\Z", "is empty", ""),
    (rb"PK", "is an archive", "unzip it, since an .npz is an archive of .npy files"),
    (rb"PAR1|ARROW1", "is a table", "read it with pandas, and write to_numpy() with np.save"),
    (rb"\x89PNG|\xff\xd8\xff", "is a picture", "decode it, and write its pixels with np.save"),
    (rb"\x89HDF", "is in HDF5", "read its array with h5py, and write that with np.save"),
    (rb"\xef\xbb\xbf|\xff\xfe|[\t-~]+\Z", "is text", "convert it with np.genfromtxt and np.save"),
    (rb"", "is another kind", "np.save writes one"),
]


class Piece(NamedTuple):
    values: Array
    """The piece, with its axes in the order of the file's shape, also under `fortran_order`."""
    place: tuple[slice, ...]
    """Where the piece lies in the whole array."""


class NpyHeader(NamedTuple):
    path: Path
    shape: Shape
    fortran_order: bool
    dtype: DType
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[Piece]:
        """Yields the array in pieces, in the file's order. Each is overwritten by the next."""
        if not self.bytes:
            return
        turn = slice(None, None, -1 if self.fortran_order else 1)
        shape, buffer = self.shape[turn], np.empty(min(PIECE_BYTES, self.bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for place in pieces(shape, PIECE_BYTES // self.dtype.itemsize):
                sizes = [part.stop - part.start for part in place]
                raw = buffer[: math.prod(sizes) * self.dtype.itemsize]
                if file.readinto(raw.data) < len(raw):
                    raise ValueError(f"{self.path} has become shorter while it was being read")
                values = raw.view(self.dtype).reshape(sizes)
                yield Piece(values.T if self.fortran_order else values, place[turn])


def _fields(file: BinaryIO, path: Path) -> tuple[Shape, bool, DType]:
    start = file.read(len(npy.MAGIC))
    if start != npy.MAGIC:
        _, kind, way_out = next(row for row in _OTHER_KINDS if re.match(row[0], start, re.DOTALL))
        raise ValueError(f"{path} {kind}, but must be a .npy file{way_out and '; '}{way_out}")
    try:
        file.seek(0)
        return npy.read_header(file)
    except Exception as error:  # NumPy hands on whatever Python's parser raises.
        cause = str(error).partition("\n")[0][:100]
        raise ValueError(f"{path} has a damaged header ({cause})") from None


def read_header(path: Path) -> NpyHeader:
    if stat.S_ISFIFO((status := os.stat(path)).st_mode):
        raise ValueError(f"{path} is a pipe, but must be a file")
    with path.open("rb") as file:
        shape, fortran_order, dtype = _fields(file, path)
        header = NpyHeader(path, shape, fortran_order, dtype, file.tell())
        if npy.is_followed_by_another(file, shape, dtype):
            raise ValueError(
                f"{path} holds several arrays in a row, but must hold one; call np.load on the "
                "open file once for each, and save each to a file of its own"
            )
    native_float(str(path), dtype)
    if not 1 <= len(shape) <= checks.MAX_RANK or min(shape) < 0 or max(shape) >= 2**63:
        raise ValueError(f"{path} has shape {shape}, but needs 1 to {checks.MAX_RANK} real sizes")
    if header.bytes > (present := status.st_size - header.offset):
        raise ValueError(
            f"{path} is truncated: {dtype.name} {shape} takes {header.bytes} bytes, "
            f"and it holds {present}"
        )
    return header


def write_header(file: BinaryIO, like: NpyHeader, dtype: DType) -> None:
    fields = {"fortran_order": like.fortran_order, "shape": like.shape}
    descr = np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(file, {"descr": descr, **fields})
