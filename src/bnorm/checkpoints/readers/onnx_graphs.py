"""BatchNormalization nodes in ONNX files: in the graph, its subgraphs and its local functions."""

import io
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import CONVENTIONS, ROLES, SETTINGS, flipped_momentum
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import FoundNorm, LazyArray
from bnorm.checkpoints.readers import protobuf
from bnorm.checkpoints.readers.protobuf import Span
from bnorm.checkpoints.readers.source import Contents, OpenFiles, named_file
from bnorm.core.dtypes import Array
from bnorm.utilities.extras import library

_ONNX = CONVENTIONS["onnx"]
# The numbers of three fields in onnx.proto: a model's graph, its initializers, and their names.
_GRAPH, _INITIALIZER, _NAME = 7, 5, 8


class _Constant(NamedTuple):
    name: str
    """The constant's name in the outermost graph that has it."""
    read: LazyArray


# The values that a graph's nodes can name. One that is no constant is None or absent.
Scope = MutableMapping[str, _Constant | None]


def _decimal(value: float) -> float:
    """The decimal number that was written before it was rounded to a float32 attribute."""
    return float(str(np.float32(value)))


class _Model:
    def __init__(self, source: OpenFiles, path: Path) -> None:
        self._onnx = library("onnx", "an ONNX file", "onnx")
        self._source, self._path, self._file = source, path, source.open(path)
        self.proto, self.scope = self._onnx.ModelProto(), dict[str, _Constant | None]()
        self.norms: dict[str, FoundNorm] = {}
        self._visited = 0
        for field in protobuf.fields(self._file, Span(0, self._file.seek(0, io.SEEK_END))):
            if field.number == _GRAPH:
                self._read_graph(field.content)
            else:
                self.proto.MergeFromString(field.whole.read(self._file))
        self._functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}

    def _read_graph(self, graph: Span) -> None:
        """Parses the graph. Of its initializers, which are nearly all of a file, only the names are
        read."""
        self.proto.graph.SetInParent()
        for field in protobuf.fields(self._file, graph):
            if field.number != _INITIALIZER:
                self.proto.graph.MergeFromString(field.whole.read(self._file))
                continue
            for own in protobuf.fields(self._file, field.content):
                if own.number == _NAME:
                    name = own.content.read(self._file).decode()
                    self.scope[name] = _Constant(name, partial(self._initializer, field.content))

    def _initializer(self, span: Span) -> Array:
        limits.check("bytes in a vector", span.stop - span.start, limits.MAX_VECTOR_BYTES)
        return self._array(self._onnx.TensorProto.FromString(span.read(self._file)))

    def _array(self, tensor: Any) -> Array:
        dtype = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        if tensor.data_location != tensor.EXTERNAL:
            self._source.claim(tensor.name, tensor.dims, dtype.itemsize)
            array: Array = self._onnx.numpy_helper.to_array(tensor)
            return array
        place = {entry.key: entry.value for entry in tensor.external_data}
        path = named_file(self._path, place["location"])
        self._source.allow(min(path.stat().st_size, limits.MAX_VECTOR_BYTES))
        with path.open("rb") as file:
            start = int(place.get("offset", 0))
            return self._source.array(tensor.name, file, start, [*tensor.dims], dtype)

    def _constant(self, name: str, attributes: Mapping[str, Any]) -> _Constant | None:
        if "value" in attributes:
            return _Constant(name, partial(self._array, attributes["value"].t))
        if "value_floats" in attributes:
            return _Constant(name, partial(np.array, attributes["value_floats"].floats, np.float32))
        return None

    def _name(self, node: Any, mean: str, caller: str) -> str:
        """A name for the norm that no other has yet. Exporters keep a layer's name in those of its
        arrays, so the name of the mean is tried before that of the node."""
        layer, _, leaf = mean.rpartition(".")
        is_named = leaf in ("running_mean", _ONNX.names[2]) and (layer or not node.name)
        own = [caller + name for name in (node.name or node.output[0], node.output[0])]
        choices = *[layer] * bool(is_named), *own, f"{own[0]} ({len(self.norms) + 1})"
        return next(name for name in choices if name not in self.norms)

    def _add_norm(
        self, node: Any, scope: Scope, attributes: Mapping[str, Any], caller: str
    ) -> None:
        constants = [constant for name in node.input[1:] if (constant := scope.get(name))]
        mean = scope.get(node.input[3])
        name = self._name(node, mean.name if mean else node.input[3], caller)
        if len(constants) < len(ROLES):
            note = f"{name!r} is left out: the graph computes or is given its parameters"
            self._source.notes.append(note)
            return
        arrays = {role: constant.read() for role, constant in zip(ROLES, constants, strict=True)}
        given = {key: _decimal(attribute.f) for key, attribute in attributes.items()}
        # Before opset 9, `spatial=0` gave every position its own statistics.
        rank = arrays["running_mean"].ndim if "spatial" in attributes else 1
        settings = {
            "eps": given.get("epsilon", _ONNX.eps),
            "axis": _ONNX.axis if rank == 1 else tuple(range(1, rank + 1)),
            "momentum": flipped_momentum(given.get("momentum", flipped_momentum(_ONNX.momentum))),
        }
        self.norms[name] = FoundNorm(name, ["onnx"], arrays, settings)

    def walk(
        self, nodes: Any, scope: Scope, given: Mapping[str, Any], caller: str = "", depth: int = 0
    ) -> None:
        """Collects the norms among these nodes, their subgraphs and the functions that they call.
        `given` has the attributes of the enclosing function, and `caller` prefixes names."""
        limits.check("levels of nesting", depth, limits.MAX_DEPTH)
        for node in nodes:
            self._visited += 1
            limits.check("nodes", self._visited, limits.MAX_NAMES)
            stated = {
                a.name: given.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
            }
            attributes = {name: value for name, value in stated.items() if value is not None}
            for graph in (a.g for a in attributes.values() if a.HasField("g")):
                own: dict[str, _Constant | None] = {value.name: None for value in graph.input}
                for tensor in graph.initializer:
                    own[tensor.name] = _Constant(tensor.name, partial(self._array, tensor))
                self.walk(graph.node, ChainMap(own, scope), given, caller, depth + 1)
            operator = node.op_type if node.domain in ("", "ai.onnx") else None
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                inner: Scope = dict(zip(function.input, map(scope.get, node.input), strict=False))
                attributes = {a.name: a for a in function.attribute_proto} | attributes
                name = f"{caller}{node.name or node.output[0]}/"
                self.walk(function.node, inner, attributes, name, depth + 1)
                scope.update(zip(node.output, map(inner.get, function.output), strict=False))
            elif operator == "Constant":
                scope[node.output[0]] = self._constant(node.output[0], attributes)
            elif operator in ("Identity", "Cast", "CastLike"):
                constant = scope.get(node.input[0])
                # An exporter keeps one of two equal arrays, and restores the other's name with such
                # a node.
                if constant and not depth and "." in node.output[0].rpartition("/")[2]:
                    constant = constant._replace(name=node.output[0])
                scope[node.output[0]] = constant
            elif operator == "BatchNormalization":
                self._add_norm(node, scope, attributes, caller)


def read(source: OpenFiles, path: Path) -> Contents:
    model = _Model(source, path)
    lacks_operators = model.proto.ir_version > 2 and not model.proto.opset_import
    if lacks_operators or not model.proto.HasField("graph"):
        raise Refusal("cannot be read as an ONNX file: it has no graph or no operator set")
    model.walk(model.proto.graph.node, model.scope, {})
    recorded = {entry.key: entry.value for entry in model.proto.metadata_props}
    return Contents(
        norms=[*model.norms.values()],
        recorded=recorded.get(SETTINGS),
        why_empty="an exporter may have folded them",
    )
