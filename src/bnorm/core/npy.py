"""The header of a `.npy` file, through NumPy's own parser."""

import warnings
from typing import IO

import numpy as np

from bnorm.core.dtypes import DType, Shape, array_bfloat16


def read_header(file: IO[bytes]) -> tuple[Shape, bool, DType]:
    """The shape, whether it is in Fortran order, and the dtype."""
    major, _ = np.lib.format.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"format version {major}")
    # Version 3 differs from 2 only in the names of fields, which numbers do not have.
    parse = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = parse(file)
    # This is all that NumPy can write for bfloat16.
    return shape, fortran_order, array_bfloat16() if dtype == np.dtype("V2") else dtype
