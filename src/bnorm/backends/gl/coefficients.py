"""Computes each channel's coefficients in NumPy, since that takes float64, which shaders lack."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bnorm.core import formulas, options, passes
from bnorm.core.dtypes import FLOAT32, FLOAT64, Array


def _narrow(value: Any) -> Any:
    largest = np.finfo(FLOAT32).max
    return np.clip(value, -largest, largest).astype(FLOAT32).astype(FLOAT64)


class _Vectors:
    """As much of `passes.ChannelVectors` as given statistics need."""

    def __init__(self, operands: Mapping[str, Any], channels: int) -> None:
        self._operands, self._channels = operands, channels
        self.has, self.scalar = operands.__contains__, operands.__getitem__

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self._operands[name], FLOAT64).reshape(-1)

    def number(self, value: float) -> Array:
        return np.full(self._channels, value, FLOAT64)


def float32_parameters(operands: Mapping[str, Any], channels: int) -> tuple[Any, dict[str, Array]]:
    """The statistics, and the vectors with which float32 comes as near to them as it can."""
    vectors: Any = _Vectors(operands, channels)
    with np.errstate(all="ignore"):
        used = passes.statistics(vectors, None, passes.Rule("given", options.DEFAULT))
        affine: Any = formulas.affine(used, _narrow)
    vectors = _narrow(used.mean), affine.unit, affine.gain, affine.shift
    return used, dict(zip(("mean", "inv_std", "weight", "bias"), vectors, strict=True))
