"""The element types, and the type that each is computed in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)


def compute_dtype(dtype: DType) -> DType:
    """The type of per-element arithmetic. Per-channel arithmetic is always float64."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def native_float(name: str, dtype: DType) -> DType:
    """The one of `FLOATS` that the argument `name` is read as."""
    if dtype.kind in "biu":
        return np.result_type(dtype, np.float32)
    for native in FLOATS:
        if dtype.type is native.type:
            return native
    raise TypeError(
        f"{name} has dtype {dtype}, but must be float16, bfloat16, float32, float64 or an integer"
    )
