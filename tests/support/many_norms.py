"""Writes a model of many blocks in each format. Every block has a norm with the same name."""

import io
import json
import zipfile

import h5py
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import torch
from flax import serialization
from onnx import helper, numpy_helper

from support.keras_layouts import KERAS_NAMES, model_of, norm_of
from support.loading import ROLES

ONES = np.ones(4, np.float32)


def _arrays(count):
    return {f"block{i}.bn.{role}": ONES for i in range(count) for role in ROLES}


def _modules(count):
    norms = (torch.nn.ModuleDict({"bn": torch.nn.BatchNorm1d(4)}) for _ in range(count))
    return torch.nn.Sequential(*norms)


def _config(count):
    return model_of("m", [model_of(f"block{i}", [norm_of("bn")]) for i in range(count)])


def _flax(count):
    leaves = {"params": ("scale", "bias"), "batch_stats": ("mean", "var")}
    return {
        tree: {f"block{i}": {"bn": dict.fromkeys(own, ONES)} for i in range(count)}
        for tree, own in leaves.items()
    }


def _npz(path, count):
    with path.open("wb") as file:
        np.savez(file, **_arrays(count))


def _shards(path, count):
    path.mkdir()
    for name, array in _arrays(count).items():
        safetensors.numpy.save_file({name: array}, path / name)
    index = {"weight_map": {name: name for name in _arrays(count)}}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    (path / "config.json").write_text(json.dumps({"batch_norm_eps": 0.5}))


def _h5(path, count):
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps(_config(count))
        for i in range(count):
            for leaf in KERAS_NAMES:
                file[f"model_weights/block{i}/bn/{leaf}:0"] = ONES


def _numbered(path, count, arrays=4, place="layers/sequential_{}/layers/batch_normalization"):
    with h5py.File(path, "w") as file:
        for i in range(count):
            own = place.format(i).replace("_0/", "/")
            for j in range(arrays):
                file[f"{own}/vars/{j}"] = ONES
            file[f"{own}/vars"].attrs["name"] = "bn"
            file.require_group(f"{own.rsplit('/', 2)[0]}/vars").attrs["name"] = f"block{i}"


def _keras(path, count, **layout):
    _numbered(weights := io.BytesIO(), count, **layout)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", json.dumps(_config(count)))
        archive.writestr("model.weights.h5", weights.getvalue())


def _tfjs(path, count):
    path.mkdir()
    names = [f"block{i}/bn/{leaf}" for i in range(count) for leaf in KERAS_NAMES]
    for shard in range(count):
        np.tile(ONES, 4).tofile(path / f"{shard}.bin")
    weights = [{"name": name, "shape": [4], "dtype": "float32"} for name in names]
    manifest = [{"paths": [f"{shard}.bin" for shard in range(count)], "weights": weights}]
    model = {"modelTopology": _config(count), "weightsManifest": manifest}
    (path / "model.json").write_text(json.dumps(model))


def _onnx(path, count):
    inputs = (["x", *(f"block{i}.bn.{role}" for role in ROLES)] for i in range(count))
    nodes = [helper.make_node("BatchNormalization", own, [f"{own[1]}.y"]) for own in inputs]
    constants = [numpy_helper.from_array(array, name) for name, array in _arrays(count).items()]
    model = helper.make_model(helper.make_graph(nodes, "", [], [], constants))
    path.write_bytes(model.SerializeToString())


def _orbax(path, count):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, _flax(count))


WRITERS = {
    "safetensors": lambda path, count: safetensors.numpy.save_file(_arrays(count), path),
    "npz": _npz,
    "shards": _shards,
    "state_dict": lambda path, count: torch.save(_modules(count).state_dict(), path),
    "old pickled model": lambda path, count: torch.save(
        _modules(count), path, _use_new_zipfile_serialization=False
    ),
    "h5": _h5,
    "keras": _keras,
    "keras by names": lambda path, count: _keras(path, count, place="own_{}/layers/bn"),
    "weights.h5": lambda path, count: _numbered(path, count, arrays=3),
    "tfjs": _tfjs,
    "onnx": _onnx,
    "msgpack": lambda path, count: path.write_bytes(serialization.to_bytes(_flax(count))),
    "orbax": _orbax,
}
