"""The statistics of a data set, as `bnorm stats` writes them, and how they standardize."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.arrays.saved import Saved
from bnorm.checkpoints.conventions import BATCHES_TRACKED, RUNNING_COUNT
from bnorm.checkpoints.naming import FoundNorm
from bnorm.core.dtypes import FLOAT32, FLOAT64, Array

# The key under which `save` records whether a layer is a `Standardizer` without eps.
STANDARDIZES = "standardizes"
_RECORDED_BY_OLD_STATS = {"online": True, "momentum": None, "eps": 1e-5}


def are_constant(layer: BatchNorm) -> Array:
    """Whether each channel is constant by scikit-learn's rule: it has no more variance than the
    rounding of a sum could cause."""
    mean, var = (np.asarray(v, FLOAT64) for v in (layer.running_mean, layer.running_var))
    error = np.finfo(FLOAT64).eps * (0 if layer.running_count is None else layer.running_count)
    with np.errstate(all="ignore"):
        return np.asarray((var >= 0) & (np.sqrt(var) <= error * np.abs(mean)))


def _plain(layer: BatchNorm, **changes: Any) -> BatchNorm:
    """A `BatchNorm` that shares the layer's arrays and settings, but for the `changes`."""
    twin = BatchNorm.__new__(BatchNorm)
    vars(twin).update(vars(layer), **changes)
    return twin


def standardizing(layer: BatchNorm) -> BatchNorm:
    """The layer with a variance of 1 in each constant channel, which is then only centred."""
    var = np.where(are_constant(layer), 1, np.asarray(layer.running_var))
    return _plain(layer, running_var=var)


class Standardizer(BatchNorm):
    """A layer without eps that only centres a constant channel, as scikit-learn's `StandardScaler`
    does. Its `running_var` stays the true variance, so that training can add more data."""

    def __call__(self, x: Any, **operands: Any) -> Array:
        if self.training:
            return self.forward(x, **operands)[0]
        return standardizing(self)(x, **operands)

    def forward(self, x: Any, **operands: Any) -> tuple[Array, Saved]:
        if not self.training:
            return standardizing(self).forward(x, **operands)
        # The variances are about to change, so the least eps keeps a constant channel finite.
        twin = _plain(self, eps=self.eps or float(np.finfo(FLOAT32).tiny))
        result = twin.forward(x, **operands)
        self.num_batches_tracked = twin.num_batches_tracked
        return result


def for_export(layer: BatchNorm) -> BatchNorm:
    """A layer whose arrays give this one's output by the usual formula."""
    return standardizing(layer) if isinstance(layer, Standardizer) else layer


def are_of_a_data_set(found: FoundNorm, recorded: Mapping[str, Any]) -> bool:
    """Whether the norm standardizes. Before 0.3.0 a file did not say, so it does if `stats` could
    have written it: unlike a layer that a program has trained, it has counted no batches."""
    if STANDARDIZES in recorded:
        return bool(recorded[STANDARDIZES])
    arrays = found.arrays
    return bool(
        not found.name
        and recorded.items() >= _RECORDED_BY_OLD_STATS.items()
        and np.any(arrays.get(RUNNING_COUNT, 1))
        and not np.any(arrays.get(BATCHES_TRACKED, 0))
        # An ONNX file has no counts, and always has a weight and a bias.
        and np.all(arrays.get("weight", 1) == 1)
        and not np.any(arrays.get("bias", 0))
    )
