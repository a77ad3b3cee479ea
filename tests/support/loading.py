"""What the tests of checkpoints share."""

import warnings

import numpy as np

from bnorm import checkpoints

ROLES = ("weight", "bias", "running_mean", "running_var")


def quietly(path, **options):
    with warnings.catch_warnings(action="ignore", category=checkpoints.CheckpointWarning):
        return checkpoints.load(path, **options)


def assert_holds(layer, weight, bias, mean, var):
    """None is a weight or bias that has no effect."""
    for role, expected, absent in zip(ROLES, (weight, bias, mean, var), (1, 0, 0, 0), strict=True):
        found = absent if getattr(layer, role) is None else np.asarray(getattr(layer, role), float)
        np.testing.assert_array_equal(
            found, absent if expected is None else np.asarray(expected, float)
        )
