"""Turns whatever a caller passes into NumPy arrays, sharing memory wherever there is any."""

import sys
from typing import Any

import numpy as np

from bnorm.arrays import dlpack
from bnorm.core import checks
from bnorm.core.dtypes import BOOL, Array, native_float


def as_array(name: str, value: Any, *, written: bool = False) -> Array:
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} {checks.ON_MASKED_ARRAYS}")
        return np.asarray(value)
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{name} is traced by JAX, and has no values yet; "
            "under jit, grad or vmap, call bnorm.jax.batch_norm"
        )
    if hasattr(value, "__dlpack__"):
        return dlpack.view(name, value, written)
    try:
        return np.asarray(value, copy=False if written else None)
    except (TypeError, ValueError) as error:
        kind = type(value).__name__
        if written:
            raise TypeError(f"{name} is a {kind}, but must be an array: it is written to") from None
        raise ValueError(f"{name} is a {kind} that does not form an array: {error}") from None


def as_mask(value: Any) -> Array:
    mask = as_array("mask", value)
    if mask.dtype == BOOL:
        return mask
    native_float("mask", mask.dtype)
    ones = np.asarray(mask == 1)
    if (wrong := ~ones & (mask != 0)).any():
        raise ValueError(f"mask holds {mask[wrong][0]}, but must be boolean or hold only 0 and 1")
    return ones


def as_tensor(array: Array) -> Any:
    """A PyTorch tensor that shares the array's memory."""
    import torch

    if min(array.strides, default=0) < 0:
        raise ValueError("PyTorch cannot view an array with a negative stride")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
