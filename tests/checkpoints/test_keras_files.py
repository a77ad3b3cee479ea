"""Files that Keras and TensorFlow.js have written."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from bnorm import checkpoints
from support import gl
from support.keras_checks import HAS_RENORM, randomize
from support.loading import assert_holds, quietly


def norm(name, **arguments):
    return layers.BatchNormalization(name=name, **arguments)


@keras.saving.register_keras_serializable("tests")
class GeometricBlock(layers.Layer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.inner, self.other = norm("hidden"), layers.LayerNormalization()

    def build(self, shape):
        self.inner.build(shape)
        self.other.build(shape)

    def call(self, x):
        return self.other(self.inner(x))


@pytest.fixture(scope="module")
def model():
    """With its norms by their names in a file."""
    norms = {
        "first": norm("first", epsilon=1e-5, momentum=0.9),
        "inner/first": norm("first", axis=1, epsilon=0.1),
        "inner/bare": norm("bare", center=False, scale=False),
        "renormed": norm("renormed", **{"renorm": True} if HAS_RENORM else {}),
        "spread/wrapped": norm("wrapped", epsilon=0.5),
        **{f"n{i}": norm(f"n{i}") for i in range(11)},
    }
    first, *inside, renormed, wrapped = [*norms.values()][:5]
    inputs = keras.Input((3, 4))
    x = keras.Sequential([layers.Dense(4), *inside, layers.LayerNormalization()], name="inner")(
        first(inputs)
    )
    x = layers.TimeDistributed(wrapped, name="spread")(renormed(first(x) + x))
    for layer in [*norms.values()][5:]:
        x = layer(x)
    built = randomize(keras.Model(inputs, layers.Normalization()(x)), np.random.default_rng(0))
    built.compile("adam", "mse", metrics=[keras.metrics.AUC()])
    built.optimizer.build(built.trainable_variables)
    return built, norms


def assert_same(found, norms, has_config):
    assert sorted(found) == sorted(norms)
    for name, theirs in norms.items():
        ours = found[name]
        assert_holds(ours, theirs.gamma, theirs.beta, theirs.moving_mean, theirs.moving_variance)
        expected = theirs.epsilon, theirs.axis, 1 - theirs.momentum
        assert (ours.eps, ours.axis, ours.momentum) == pytest.approx(
            expected if has_config else (1e-3, -1, 0.01)
        )
        assert (found.frameworks[name], ours.unbiased) == ("keras", False)


def zipped_again(model, path):
    model.save(folder := path / "folder", zipped=False)
    return shutil.make_archive(path / "again", "zip", path, folder.name)


SAVES = {
    "keras": lambda model, path: model.save(path / "m.keras") or path / "m.keras",
    "folder": lambda model, path: model.save(path / "m", zipped=False) or path / "m",
    "zipped again": zipped_again,
    "h5": lambda model, path: model.save(path / "m.h5") or path / "m.h5",
    "weights": lambda model, path: (
        model.save_weights(path / "m.weights.h5") or path / "m.weights.h5"
    ),
    "shards": lambda model, path: (
        model.save_weights(path / "m.weights.json", max_shard_size=2e-7) or path / "m.weights.json"
    ),
}


@pytest.mark.parametrize("way", SAVES)
def test_every_way_to_save(tmp_path, model, way):
    found, has_config = quietly(SAVES[way](model[0], tmp_path)), way not in ("weights", "shards")
    assert_same(found, model[1], has_config)
    if has_config:
        assert [*found] == [*model[1]]
        assert all("Normalization, and no batch norm" in note for note in found.notes)


@pytest.mark.parametrize("lacks", ["scale", "center"])
def test_a_norm_with_three_arrays(tmp_path, lacks):
    layer = norm("n", **{lacks: False})
    model = keras.Sequential([keras.Input((4,)), layer])
    for way in ("keras", "h5", "weights"):
        for values in (
            [2, 3, 4, 5],
            {"center": [1, 0.9, 1.2, 1], "scale": [0.1, -0.2, 0, 1]}[lacks],
        ):
            layer.weights[0].assign(values)
            path = SAVES[way](model, tmp_path)
            if way == "weights" and values[0] == 2:
                with pytest.raises(ValueError, match=r"lacks its scale or its center.*pass lacks="):
                    checkpoints.load(path)
            found = quietly(path, lacks=lacks if way == "weights" and values[0] == 2 else None)
            assert_holds(found["n"], layer.gamma, layer.beta, *layer.weights[1:])
    assert f"taking it to be the {lacks}, by the values" in found.notes[0]


def test_a_norm_inside_a_layer_of_ones_own(tmp_path, rng):
    block = GeometricBlock(name="block")
    model = randomize(keras.Sequential([keras.Input((4,)), block]), rng)
    for way in ("keras", "weights"):
        with pytest.raises(ValueError, match=r"'block/hidden' is left out.*pass framework="):
            checkpoints.load(path := SAVES[way](model, tmp_path))
        found = quietly(path, framework="keras")
        assert_same(found, {"block/hidden": block.inner}, False)
        assert "records no eps" in found.notes[0]


def test_early_keras_3_stored_no_names(tmp_path, model):
    with h5py.File(path := SAVES["weights"](model[0], tmp_path), "r+") as file:
        file.visititems(lambda _, node: node.attrs.clear())
    found = quietly(path)
    assert len(found) == len(model[1])
    assert_holds(
        found["layers/sequential/layers/batch_normalization"], *model[1]["inner/first"].weights
    )


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_no_array_comes_from_another_file(tmp_path, kind):
    (tmp_path / "model").mkdir()
    with (
        h5py.File(tmp_path / "other.h5", "w") as other,
        h5py.File(tmp_path / "model/m.h5", "w") as file,
    ):
        other["array"] = file["bn/moving_mean"] = np.ones(2, "f4")
        if kind == "link":
            file["bn/moving_variance"] = h5py.ExternalLink("../other.h5", "array")
        else:
            file.create_dataset("bn/moving_variance", (2,), "f4", external=[("../other.h5", 0, 8)])
    with pytest.raises(ValueError, match=r"lacks its mean or its variance|in another file"):
        checkpoints.load(tmp_path / "model/m.h5")


def test_the_missing_extra_is_named(tmp_path, model, monkeypatch):
    path = SAVES["keras"](model[0], tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="needs h5py, which bnorm's `hdf5` extra has"):
        checkpoints.load(path)


def test_tensorflow_js(tmp_path):
    environment = os.environ | {"NODE_PATH": str(gl.need_npm_packages())}
    done = subprocess.run(
        ["node", Path(__file__).parents[1] / "web/save_model.cjs"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    for path in (tmp_path, tmp_path / "model.json"):
        found = checkpoints.load(path)
        assert ([*found], found["a"].momentum) == (["a", "inner/b"], 0.5)
        for layer, expected in zip(
            found.values(), json.loads(done.stdout.splitlines()[-1]), strict=True
        ):
            np.testing.assert_allclose(layer(np.ones_like(expected)), expected, 1e-5)
    (tmp_path / "shard20.bin").write_bytes(b"")
    with pytest.raises(ValueError, match="is truncated: its shards hold"):
        checkpoints.load(tmp_path)


def test_a_quantized_graph_model_of_tensorflow_js(tmp_path):
    stored = [
        ({"dtype": "string", "shape": [1]}, b"\3\0\0\0abc"),
        ({"quantization": {"dtype": "uint8", "min": -1, "scale": 0.5}}, bytes([0, 6])),
        ({"quantization": {"dtype": "uint16", "min": 0, "scale": 2}}, bytes([1, 0, 0, 1])),
        ({"quantization": {"dtype": "float16"}}, np.float16([0.5, 3]).tobytes()),
        ({}, np.float32([4, 9]).tobytes()),
    ]
    weights = [
        {"name": str(i), "shape": [2], "dtype": "float32"} | w for i, (w, _) in enumerate(stored)
    ]
    attributes = {"epsilon": {"f": 0.5}, "data_format": {"s": base64.b64encode(b"NCHW").decode()}}
    node = {"name": "bn", "op": "FusedBatchNormV3", "input": ["x", *"1234"], "attr": attributes}
    model = {
        "modelTopology": {"node": [node]},
        "weightsManifest": [{"paths": ["w"], "weights": weights}],
    }
    (tmp_path / "w").write_bytes(b"".join(content for _, content in stored))
    (tmp_path / "model.json").write_text(json.dumps(model), "utf-8-sig")
    layer = checkpoints.load(tmp_path)["bn"]
    assert_holds(layer, [-1, 2], [2, 512], [0.5, 3], [4, 9])
    assert (layer.eps, layer.axis) == (0.5, 1)
