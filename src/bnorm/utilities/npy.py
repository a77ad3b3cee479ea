"""Reads the header of a `.npy` file through NumPy's own parser."""

import io
import math
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as formats

from bnorm.core.dtypes import DType, Shape, array_bfloat16
from bnorm.utilities.files import first_bytes

MAGIC = formats.MAGIC_PREFIX
# NumPy's own limit, which it only applies once it has read the header.
MAX_HEADER_BYTES = 10_000


def is_array(path: Path) -> bool:
    return path.is_file() and first_bytes(path, len(MAGIC)) == MAGIC


def read_header(file: IO[bytes]) -> tuple[Shape, bool, DType]:
    """Returns the array's shape, whether it is in Fortran order, and its dtype."""
    major, _ = formats.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"format version {major}")
    start = file.tell()
    if (length := int.from_bytes(file.read(2 if major == 1 else 4), "little")) > MAX_HEADER_BYTES:
        raise ValueError(
            f"a header of {length:,} bytes is beyond the limit of {MAX_HEADER_BYTES:,}"
        )
    file.seek(start)
    # Version 3 differs from 2 only in the names of fields, which numbers do not have.
    parse = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = parse(file)
    # NumPy can only write bfloat16 as "V2", two bytes of no type.
    return shape, fortran_order, array_bfloat16() if dtype == np.dtype("V2") else dtype


def is_followed_by_another(file: IO[bytes], shape: Shape, dtype: DType) -> bool:
    """Whether `np.save` wrote another array after the one whose header has just been read."""
    end = file.tell() + math.prod(shape) * dtype.itemsize
    if not 0 <= end < file.seek(0, io.SEEK_END):
        return False
    file.seek(end)
    return file.read(len(MAGIC)) == MAGIC
