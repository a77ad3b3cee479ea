"""The time and memory that it takes to open a checkpoint of 2 GB in each format.

A figure is the median of three fresh processes, which read from the page cache. Memory is the rise
of the peak resident size.
"""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sections import Trial
from benchmarks.sides import first_call, peak_bytes
from bnorm.bench import processes
from bnorm.bench.figures import Row

# Just under the 2 GiB of one protobuf message.
LAYERS, WIDTH = 120, 2048


def _model() -> object:
    from torch import nn

    pairs = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(LAYERS))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def _arrays() -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in _model().state_dict().items()}


def _torch(path: Path) -> None:
    import torch

    torch.save(_model().state_dict(), path)


def _safetensors(path: Path) -> None:
    import safetensors.numpy

    safetensors.numpy.save_file(_arrays(), path)


def _keras(path: Path) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    dense = {"units": WIDTH, "kernel_initializer": "ones"}
    pairs = (
        (keras.layers.Dense(**dense), keras.layers.BatchNormalization()) for _ in range(LAYERS)
    )
    keras.Sequential([keras.Input((WIDTH,)), *(layer for pair in pairs for layer in pair)]).save(
        path
    )


def _msgpack(path: Path) -> None:
    from flax import serialization

    path.write_bytes(serialization.to_bytes(_arrays()))


def _orbax(path: Path) -> None:
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, _arrays())


def _onnx(path: Path) -> None:
    import onnx

    from bnorm.checkpoints.conventions import ROLES

    inputs = (["x", *(f"{2 * i + 1}.{role}" for role in ROLES)] for i in range(LAYERS))
    nodes = [onnx.helper.make_node("BatchNormalization", own, [own[1] + ".y"]) for own in inputs]
    constants = [onnx.numpy_helper.from_array(a, name) for name, a in _arrays().items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "", [], [], constants)), path)


def _tfjs(path: Path) -> None:
    arrays = {name: a for name, a in _arrays().items() if a.ndim}
    with path.with_name("weights.bin").open("wb") as file:
        file.writelines(array.data for array in arrays.values())
    weights = [{"name": n, "shape": a.shape, "dtype": "float32"} for n, a in arrays.items()]
    path.write_text(
        json.dumps({"weightsManifest": [{"paths": ["weights.bin"], "weights": weights}]})
    )


WRITERS: dict[str, Callable[[Path], None]] = {
    "m.pt": _torch,
    "m.safetensors": _safetensors,
    "m.keras": _keras,
    "m.msgpack": _msgpack,
    "orbax": _orbax,
    "m.onnx": _onnx,
    "model.json": _tfjs,
}


def _opened(path: Path) -> tuple[float, int]:
    from bnorm import checkpoints

    before = peak_bytes()
    with warnings.catch_warnings(action="ignore"):
        seconds, norms = first_call(lambda: len(checkpoints.load(path)))
    if norms != LAYERS:
        raise SystemExit(f"{path.name} has {LAYERS} norms, but {norms:.0f} were found")
    return seconds, peak_bytes() - before


def _in_a_fresh_process(function: Callable[[Path], Any], path: Path) -> Any:
    with processes.started(functools.partial(map, function, [path]), {}) as results:
        return next(results)


def _measure(name: str, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        _in_a_fresh_process(WRITERS[name], Path(folder, name))
        runs = sorted(_in_a_fresh_process(_opened, Path(folder, name)) for _ in range(rounds))
    seconds, peak = runs[rounds // 2]
    return {"figures": {"Time (s)": seconds, "Memory (MB)": peak / 1e6}}


def trials() -> Iterator[Trial]:
    for name in WRITERS:
        yield Trial("Opening 120 norms in 2 GB", f"`{name}`", functools.partial(_measure, name))
