"""Finds the channels of a trained norm whose values look faulty."""

import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.core.dtypes import FLOAT64, Array

# A weight below this leaves the channel's output at its bias.
DEAD_WEIGHT = 1e-6


def vectors(layer: BatchNorm) -> dict[str, Array]:
    """Whichever of mean, var, weight and bias the layer has, flat and in float64."""
    own = {"mean": layer.running_mean, "var": layer.running_var}
    own |= {"weight": layer.weight, "bias": layer.bias}
    return {name: np.asarray(a, FLOAT64).ravel() for name, a in own.items() if a is not None}


def flags(layer: BatchNorm) -> dict[str, list[int]]:
    """The channels that have each fault. A variance vanishes if eps outweighs it."""
    own = vectors(layer)
    var = own["var"]
    found = {
        "non-finite": ~np.isfinite([*own.values()]).all(0),
        "negative variance": var < 0,
        "vanishing variance": (var >= 0) & ((var < layer.eps) | (var == 0)),
        "dead": np.abs(own.get("weight", np.ones_like(var))) < DEAD_WEIGHT,
    }
    return {name: np.flatnonzero(channels).tolist() for name, channels in found.items()}
