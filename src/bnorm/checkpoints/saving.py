"""`save`, which writes layers under a framework's names."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import writers
from bnorm.checkpoints.conventions import (
    BATCHES_TRACKED,
    CONVENTIONS,
    FLAX_TREES,
    RECORDED,
    ROLES,
    RUNNING_COUNT,
    convention,
    flipped_momentum,
)
from bnorm.checkpoints.loading import CheckpointWarning
from bnorm.checkpoints.statistics import STANDARDIZES, Standardizer
from bnorm.core import checks
from bnorm.core.dtypes import Array
from bnorm.utilities.files import replacing

KINDS = {".safetensors": "safetensors", ".npz": "npz", ".onnx": "onnx"}
KINDS |= dict.fromkeys((".pt", ".pth", ".bin"), "torch")


def _arrays(name: str, layer: BatchNorm, framework: str) -> dict[str, Array]:
    own, state = CONVENTIONS[framework], layer.state_dict()
    trees = FLAX_TREES if framework == "flax" else ("",) * len(ROLES)
    paths = {r: (tree, name, leaf) for r, tree, leaf in zip(ROLES, trees, own.names, strict=True)}
    paths[RUNNING_COUNT] = trees[-1], name, "count" if framework == "tape" else RUNNING_COUNT
    if framework == "pytorch" or layer.momentum is None:
        paths[BATCHES_TRACKED] = trees[-1], name, BATCHES_TRACKED
    return {own.separator.join(filter(None, paths[r])): a for r, a in state.items() if r in paths}


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's, which JSON can hold."""
    return value.item() if hasattr(value, "item") else value


def _checked(layers: Any) -> dict[str, BatchNorm]:
    named = {"": layers} if isinstance(layers, BatchNorm) else layers
    if not isinstance(named, Mapping) or not named:
        raise TypeError(f"layers is {layers!r}, but must be a BatchNorm, or map names to some")
    for name, layer in named.items():
        if not isinstance(name, str) or not isinstance(layer, BatchNorm):
            raise TypeError(f"layers maps {name!r} to {layer!r}, but must map names to BatchNorms")
        if layer.running_mean is None:
            raise ValueError(
                f"{name!r} tracks no statistics, so no file would show it to be a norm"
            )
        if layer.activation is not None:
            note = f"a checkpoint holds no activation, so {layer.activation!r} is left out"
            warnings.warn(note, CheckpointWarning, stacklevel=3)
    return dict(named)


def save(
    path: str | os.PathLike[str],
    layers: Mapping[str, BatchNorm] | BatchNorm,
    *,
    framework: str = "pytorch",
    format: str | None = None,
    rank: int = 4,
) -> dict[str, dict[str, Any]]:
    """Write layers under a framework's names: the whole file, or nothing.

    The suffix picks the format: `.safetensors`, `.npz`, `.pt`, `.pth`, `.bin` or `.onnx`. The file
    also records each layer's settings for `load`, where other readers do not look.

    Args:
        format: `"safetensors"`, `"npz"`, `"torch"` or `"onnx"`, whatever the suffix.
        rank: The number of axes of each input of an ONNX file, which always has ONNX's names.

    Returns:
        For each layer the `eps`, `axis` and `momentum` to build it with in that framework.
    """
    path, own = Path(path), convention(framework)
    if format is not None and format not in KINDS.values():
        raise ValueError(f"format is {format!r}, but must be one of {sorted({*KINDS.values()})}")
    if (kind := format or KINDS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path} must end in one of {', '.join(KINDS)}")
    named = _checked(layers)
    framework, own = ("onnx", CONVENTIONS["onnx"]) if kind == "onnx" else (framework, own)
    settings = {
        name: {option: _plain(getattr(layer, option)) for option in RECORDED}
        | {"framework": framework, STANDARDIZES: isinstance(layer, Standardizer) and not layer.eps}
        for name, layer in named.items()
    }
    with replacing(path) as draft:
        if kind == "onnx":
            checks.number("rank", checks.integer("rank", rank), 2, checks.MAX_RANK)
            writers.onnx_file(draft, named, {"layers": settings}, rank)
        else:
            parts = (_arrays(name, layer, framework) for name, layer in named.items())
            arrays = {key: array for part in parts for key, array in part.items()}
            writers.arrays_file(draft, kind, arrays, {"layers": settings})
    for_framework = {}
    for name, layer in named.items():
        momentum = layer.momentum
        if momentum is not None and own.weights_old:
            momentum = flipped_momentum(momentum)
        for_framework[name] = {"eps": layer.eps, "axis": layer.axis, "momentum": momentum}
    return for_framework
