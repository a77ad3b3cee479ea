"""Writes the formats of `save`, each through its own library.

Each format has a place that other readers ignore, where the layers' settings are recorded.
"""

import json
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.arrays.convert import as_tensor
from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import statistics
from bnorm.checkpoints.conventions import CONVENTIONS, ROLES, SETTINGS, flipped_momentum
from bnorm.core import checks
from bnorm.core.dtypes import Array, compute_dtype
from bnorm.utilities.extras import library
from bnorm.utilities.files import save_safetensors

OPSET = 15
_ONNX = CONVENTIONS["onnx"]


def arrays_file(path: Path, kind: str, arrays: Mapping[str, Array], settings: Any) -> None:
    text = json.dumps(settings, separators=(",", ":"))
    if kind == "safetensors":
        save_safetensors(path, arrays, {SETTINGS: text})
    elif kind == "npz":
        if len(text) > 0xFFFF:
            raise ValueError("an npz file cannot hold that many layers' settings; use safetensors")
        with zipfile.ZipFile(path, "w") as archive:
            archive.comment = text.encode()
            for name, array in arrays.items():
                wide = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, wide)
    else:
        torch = library("torch", "a PyTorch file", "torch")
        state: Any = OrderedDict((name, as_tensor(array)) for name, array in arrays.items())
        state._metadata = {SETTINGS: {SETTINGS: text}}
        with path.open("wb") as stream:
            torch.save(state, stream)


def _parameters(layer: BatchNorm) -> list[Array]:
    mean: Any = layer.running_mean
    absent = {"weight": np.ones_like(mean), "bias": np.zeros_like(mean)}
    dtype = compute_dtype((mean if layer.weight is None else layer.weight).dtype)
    state = absent | statistics.for_export(layer).state_dict()
    return [state[role].astype(dtype) for role in ROLES]


def onnx_file(path: Path, layers: Mapping[str, BatchNorm], settings: Any, rank: int) -> None:
    """Writes one graph in which each layer stands alone, from input `NAME.X` to output `NAME.Y`."""
    onnx = library("onnx", "an ONNX file", "onnx")
    helper = onnx.helper
    nodes, inputs, outputs = [], [], []
    constants: list[Any] = []
    for name, layer in layers.items():
        (axis, *more), arrays = checks.channel_axes(layer.axis, (1,) * rank), _parameters(layer)
        if more:
            raise ValueError(f"{name!r} has several channel axes, which ONNX cannot express")
        x, y, before, after, *names = (
            f"{name}.{leaf}" if name else leaf for leaf in ("X", "Y", "in", "out", *_ONNX.names)
        )
        shape = [len(arrays[0]) if a == axis else None for a in range(rank)]
        kind = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        inputs.append(helper.make_tensor_value_info(x, kind, shape))
        outputs.append(helper.make_tensor_value_info(y, kind, shape))
        constants += map(onnx.numpy_helper.from_array, arrays, names)
        momentum = _ONNX.momentum if layer.momentum is None else layer.momentum
        attributes = {"epsilon": layer.eps, "momentum": flipped_momentum(momentum), "name": name}
        if axis == 1:
            nodes.append(helper.make_node("BatchNormalization", [x, *names], [y], **attributes))
            continue
        swap = [1 if a == axis else axis if a == 1 else a for a in range(rank)]
        nodes += [
            helper.make_node("Transpose", [x], [before], perm=swap),
            helper.make_node("BatchNormalization", [before, *names], [after], **attributes),
            helper.make_node("Transpose", [after], [y], perm=swap),
        ]
    graph = helper.make_graph(nodes, "batch norms", inputs, outputs, constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    helper.set_model_props(model, {SETTINGS: json.dumps(settings)})
    onnx.save(model, path, "protobuf")
