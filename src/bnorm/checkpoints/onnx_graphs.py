"""BatchNormalization nodes in ONNX files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import formats
from bnorm.checkpoints.conventions import CONVENTIONS, ROLES, turned
from bnorm.checkpoints.naming import Found
from bnorm.core import checks
from bnorm.core.dtypes import Array, compute_dtype

OPSET = 15
_ONNX = CONVENTIONS["onnx"]


def _graphs(graph: Any) -> Iterator[Any]:
    pending = [graph]
    for each in pending:
        yield each
        attributes = (attribute for node in each.node for attribute in node.attribute)
        pending += [a.g for a in attributes if a.HasField("g")]


def _decimal(value: float) -> float:
    """What was written before it was rounded to a float32 attribute."""
    return float(str(np.float32(value)))


def _name(node: Any, taken: Mapping[str, Any]) -> str:
    """Exporters keep a layer's name in those of its arrays."""
    layer, _, leaf = node.input[3].rpartition(".")
    own = [layer] if leaf in ("running_mean", _ONNX.names[2]) and (layer or not node.name) else []
    return str(
        next(n for n in (*own, node.name or node.output[0], node.output[0]) if n not in taken)
    )


def read(path: Path, notes: list[str]) -> tuple[list[Found], str | None]:
    """The norms and the recorded settings."""
    onnx = formats.library("onnx", "an ONNX file", "onnx")
    found: dict[str, Found] = {}
    with formats.damage_as_errors(path, "ONNX"):
        model = onnx.load(path, "protobuf", load_external_data=False)
        if not model.HasField("graph") or not model.opset_import:
            raise ValueError("it has no graph or no operator set")
        graphs = list(_graphs(model.graph))
        nodes = [node for graph in graphs for node in graph.node if node.domain in ("", "ai.onnx")]
        constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = node.attribute[0].t
            elif node.op_type in ("Identity", "Cast") and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
        for node in (node for node in nodes if node.op_type == "BatchNormalization"):
            name = _name(node, found)
            if not all(source in constants for source in node.input[1:]):
                notes.append(f"{name!r} is left out: the graph computes or is given its parameters")
                continue
            arrays = (
                onnx.numpy_helper.to_array(constants[n], str(path.parent)) for n in node.input[1:]
            )
            given = {attribute.name: _decimal(attribute.f) for attribute in node.attribute}
            settings = {"eps": given.get("epsilon", _ONNX.eps), "axis": _ONNX.axis}
            settings["momentum"] = turned(given.get("momentum", turned(_ONNX.momentum)))
            found[name] = Found(name, ["onnx"], dict(zip(ROLES, arrays, strict=True)), settings)
    recorded = {entry.key: entry.value for entry in model.metadata_props}
    return list(found.values()), recorded.get(formats.SETTINGS)


def _parameters(layer: BatchNorm) -> list[Array]:
    mean: Any = layer.running_mean
    absent = {"weight": np.ones_like(mean), "bias": np.zeros_like(mean)}
    dtype = compute_dtype((mean if layer.weight is None else layer.weight).dtype)
    state = absent | layer.state_dict()
    return [state[role].astype(dtype) for role in ROLES]


def write(path: Path, layers: Mapping[str, BatchNorm], settings: Any, rank: int) -> None:
    """Each layer is a graph of its own, from the input `NAME.X` to the output `NAME.Y`."""
    onnx = formats.library("onnx", "an ONNX file", "onnx")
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
        attributes = {"epsilon": layer.eps, "momentum": turned(momentum), "name": name}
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
    helper.set_model_props(model, {formats.SETTINGS: json.dumps(settings)})
    onnx.save(model, path, "protobuf")
