"""The integer dtypes of generated code, and the LLVM types that NumPy dtypes stand for."""

from typing import Any

import numpy as np
from llvmlite import ir

from bnorm.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

BYTE: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
INT: DType = np.dtype(np.int64)
WORD = INT.itemsize

POINTER = ir.PointerType()
_FLOATS = {FLOAT16: ir.HalfType(), FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    element = _FLOATS.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def suffix(dtype: DType, lanes: int) -> str:
    """How the name of an overloaded intrinsic spells the type."""
    element = f"{'f' if dtype.kind == 'f' else 'i'}{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


def same_size_integer(dtype: DType) -> DType:
    return {2: INT16, 4: INT32, 8: INT}[dtype.itemsize]
