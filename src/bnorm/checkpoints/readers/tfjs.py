"""TensorFlow.js's `model.json`, whose weights follow each other through its shards."""

import base64
import bisect
import io
import itertools
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.checkpoints.conventions import ROLES
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import FoundNorm, LazyArrays
from bnorm.checkpoints.readers import keras_named
from bnorm.checkpoints.readers.keras_config import Description
from bnorm.checkpoints.readers.source import Contents, OpenFiles, named_file
from bnorm.core.dtypes import Array

_DTYPES = ("float32", "int32", "bool", "complex64", "float16", "uint8", "uint16")
# The default eps of TensorFlow's FusedBatchNorm, which a graph may leave out.
_FUSED_EPS = 1e-4


class _Shards:
    """The files of one group of weights, read as if they were one file."""

    def __init__(self, source: OpenFiles, model: Path, names: Sequence[str]) -> None:
        self._source, self._paths = source, [named_file(model, name) for name in names]
        self._starts = [0, *itertools.accumulate(path.stat().st_size for path in self._paths)]
        self.size = self._starts[-1]
        source.allow(self.size)

    def read(self, start: int, size: int) -> bytes:
        parts, stop = [], min(start + size, self.size)
        first_shard = bisect.bisect(self._starts, start) - 1
        for shard in range(first_shard, bisect.bisect_left(self._starts, stop)):
            first = max(start, self._starts[shard])
            with self._paths[shard].open("rb") as file:
                file.seek(first - self._starts[shard])
                parts.append(file.read(stop - first))
        return b"".join(parts)

    def array(self, weight: dict[str, Any], start: int, dtype: Any) -> Array:
        name, shape, quantization = weight["name"], weight["shape"], weight.get("quantization", {})
        content = self.read(start, self._source.claim(name, shape, dtype.itemsize))
        array = self._source.array(name, io.BytesIO(content), 0, shape, dtype)
        if "scale" in quantization:
            array = array * float(quantization["scale"]) + float(quantization["min"])
        return array.astype(np.float32)


def _readers(source: OpenFiles, path: Path, manifest: Any) -> LazyArrays:
    readers = {}
    for group in manifest:
        shards, position = _Shards(source, path, group["paths"]), 0
        for weight in group["weights"]:
            stored, count = weight.get("quantization", weight)["dtype"], math.prod(weight["shape"])
            if stored == "string":  # Each string follows its length in four bytes.
                for _ in range(min(count, shards.size // 4)):
                    position += 4 + int.from_bytes(shards.read(position, 4), "little")
                continue
            if stored not in _DTYPES or count < 0:
                raise Refusal(f"is damaged: {weight['name'][:100]} has no known type and size")
            dtype = np.dtype(stored).newbyteorder("<")
            readers[weight["name"]] = partial(shards.array, weight, position, dtype)
            position += count * dtype.itemsize
        if position > shards.size:
            raise Refusal(f"is truncated: its shards hold {shards.size:,} of {position:,} bytes")
    return readers


def _of_a_graph(source: OpenFiles, nodes: Any, readers: LazyArrays) -> Contents:
    norms, aliases = [], {n["name"]: n["input"][0] for n in nodes if n["op"] == "Identity"}
    for node in (node for node in nodes if node["op"].startswith("FusedBatchNorm")):
        inputs, attributes = [aliases.get(n, n) for n in node["input"][1:5]], node.get("attr", {})
        if not all(name in readers for name in inputs):
            source.notes.append(f"{node['name']!r} is left out: the graph computes its parameters")
            continue
        layout = base64.b64decode(attributes.get("data_format", {}).get("s", ""))
        settings = {"eps": attributes.get("epsilon", {}).get("f", _FUSED_EPS)}
        settings["axis"] = 1 if layout.startswith(b"NC") else -1
        arrays = {role: readers[name]() for role, name in zip(ROLES, inputs, strict=True)}
        norms.append(FoundNorm(node["name"], ["tfjs"], arrays, settings))
    return Contents(norms=norms, why_empty="the converter folds the norms of a graph model")


def read(source: OpenFiles, path: Path, model: Any) -> Contents:
    readers, topology = _readers(source, path, model["weightsManifest"]), model.get("modelTopology")
    if topology and "node" in topology:
        return _of_a_graph(source, topology["node"], readers)
    return keras_named.read(source, readers, Description(topology), is_by_keras=False)
