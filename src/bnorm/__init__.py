"""Batch normalization at the speed of memory: fused, exact and reproducible."""

import importlib
from types import ModuleType

from bnorm import activations, ops
from bnorm.arrays.backward import Gradients, backward
from bnorm.arrays.convolution import (
    DepthwiseGradients,
    DepthwiseSaved,
    PointwiseGradients,
    PointwiseSaved,
    depthwise,
    depthwise_backward,
    pointwise,
    pointwise_backward,
)
from bnorm.arrays.explain import explain
from bnorm.arrays.forward import forward, normalize
from bnorm.arrays.layer import BatchNorm
from bnorm.arrays.moments import Moments, moments
from bnorm.arrays.saved import Saved
from bnorm.backends.thread_limit import get_num_threads, set_num_threads

__all__ = [
    "BatchNorm",
    "DepthwiseGradients",
    "DepthwiseSaved",
    "Gradients",
    "Moments",
    "PointwiseGradients",
    "PointwiseSaved",
    "Saved",
    "activations",
    "backward",
    "depthwise",
    "depthwise_backward",
    "explain",
    "forward",
    "get_num_threads",
    "moments",
    "normalize",
    "ops",
    "pointwise",
    "pointwise_backward",
    "set_num_threads",
]


def __getattr__(name: str) -> ModuleType:
    """The other public modules are imported on first use."""
    if name not in ("checkpoints", "flax", "glsl", "graph", "jax", "keras", "torch"):
        raise AttributeError(f"module 'bnorm' has no attribute {name!r}")
    return importlib.import_module(f"bnorm.{name}")
