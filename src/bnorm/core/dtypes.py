"""The element types, and the type that each is computed in."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
# How plans spell bfloat16. Its real dtype comes from ml_dtypes, which can take most of a second to
# import, and so is left until an array needs it.
BFLOAT16: DType = np.dtype([("bfloat16", np.uint16)])


def array_bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def named(dtype: Any) -> DType:
    """Works as `np.dtype` does, but also knows "bfloat16" before ml_dtypes has been imported."""
    if dtype is None:
        raise TypeError("dtype is None, but must be one such as 'float32'")
    return array_bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


def in_plan(dtype: DType) -> DType:
    """The dtype as a plan spells it, which differs only for bfloat16."""
    return BFLOAT16 if dtype.type.__name__ == "bfloat16" else dtype


def is_float(dtype: DType) -> bool:
    """Whether this is one of the four supported float types, in either byte order."""
    return dtype.type.__name__ in ("float16", "bfloat16", "float32", "float64")


def compute_dtype(dtype: DType) -> DType:
    """The type of per-element arithmetic. Per-channel arithmetic is always float64."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def native_float(name: str, dtype: DType) -> DType:
    """The dtype that the argument `name` is read as."""
    if dtype.kind in "biu":
        return np.result_type(dtype, np.float32)
    if is_float(dtype):
        return np.dtype(dtype.type)
    raise TypeError(
        f"{name} has dtype {dtype}, but must be float16, bfloat16, float32, float64 or an integer"
    )
