"""The files of older versions of Keras, which `support/old_keras.py` wrote, and their configs."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from bnorm import checkpoints
from support import old_keras
from support.keras_layouts import KERAS_NAMES, layer_of, model_of, norm_of
from support.loading import assert_holds, quietly

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_whole(found, names=old_keras.NORMS):
    assert sorted(found) == sorted(names)
    for name in names:
        layer, config = found[name], old_keras.NORMS[name]
        assert_holds(layer, *old_keras.values(name))
        expected = config["epsilon"], config["axis"], 1 - config["momentum"]
        assert (layer.eps, layer.axis, layer.momentum) == pytest.approx(expected)


def config_of(name):
    with zipfile.ZipFile(FIXTURES / name) as archive:
        return archive.read("config.json")


def hdf5(file, arrays, **attributes):
    with h5py.File(file, "w") as opened:
        opened.attrs.update(attributes)
        for name, array in arrays.items():
            opened[name] = array
    return file


def zipped(path, config, arrays):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", config)
        archive.writestr("model.weights.h5", hdf5(io.BytesIO(), arrays).getvalue())
    return path


@pytest.mark.parametrize("name", ["keras-2.13.keras", "keras-2.14.keras", "tf_keras-2.19.keras"])
def test_an_archive_as_it_is_and_as_windows_writes_it(tmp_path, name):
    """The model also has a metric of four vectors, and a layer of its own with four."""
    assert_whole(found := checkpoints.load(FIXTURES / name))
    assert found.notes == []
    arrays = {}

    def collect(path, node):
        if isinstance(node, h5py.Dataset):
            place, _, number = path.rpartition("/vars/")
            arrays[place.replace("/", "\\") + f"/vars/{number}"] = node[...]

    with zipfile.ZipFile(FIXTURES / name) as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5"))).visititems(collect)
    assert_whole(checkpoints.load(zipped(tmp_path / name, config_of(name), arrays)))


def test_the_h5_files_of_keras_1_and_2():
    assert_whole(checkpoints.load(FIXTURES / "keras-1.2.h5"), [*old_keras.NORMS][:3])
    found = checkpoints.load(FIXTURES / "tf_keras-2.19.h5")
    # This format stores a shared layer once for each model that has it.
    assert_holds(found.pop("shared"), *old_keras.values("inner/shared"))
    assert_whole(found)


@pytest.mark.parametrize("ending", ["", ":0", "_1:0"])
def test_the_weights_of_keras_1(tmp_path, ending):
    leaves = "gamma", "beta", "running_mean", "running_std"
    arrays = {f"bn1/bn1_{leaf}{ending}": np.full(3, i) for i, leaf in enumerate(leaves, 1)}
    arrays |= {f"scale/scale_{leaf}{ending}": np.ones(3) for leaf in leaves[:2]}
    found = quietly(path := hdf5(tmp_path / "m.h5", arrays, layer_names=["bn1", "scale"]))
    assert found.frameworks == {"bn1": "keras"}
    assert_holds(found["bn1"], 1, 2, 3, 4)
    assert "taking running_std for the variance" in found.notes[0]

    layers = [layer_of("BatchNormalization", "bn1", mode=2), layer_of("Scale", "scale")]
    for version, refusal in [
        ({"keras_version": "1.0.7"}, "'bn1' is left out: by its config it is no batch norm"),
        ({"keras_version": "1.0.6"}, "running_std is no variance"),
        ({}, "running_std is no variance"),
    ]:
        described = {"class_name": "Sequential", "config": layers} | version
        (tmp_path / "m.json").write_text(json.dumps(described))
        with pytest.raises(ValueError, match=refusal):
            checkpoints.load(path)


def test_without_a_config_the_class_of_a_layer_decides():
    lacks = {"*/batch_normalization_1": "scale", "*/time_distributed/*": "center"}
    found = quietly(FIXTURES / "keras-2.14.weights.h5", lacks=lacks)
    assert sorted(layer.running_var[0] for layer in found.values()) == [4, 14, 24, 34, 44]
    assert found.notes[0] == (
        "'layers/vectors' is left out: nothing shows it to be a norm; "
        "pass framework= with keras if it is one"
    )


def test_inside_a_layer_of_ones_own_a_name_decides(tmp_path):
    counts = {"bn1": 4, "norm": 4, "more/batch_normalization": 4, "mix": 4, "response_norm": 3}
    arrays = {
        f"layers/block/{place}/vars/{i}": np.ones(2)
        for place, count in counts.items()
        for i in range(count)
    }
    arrays |= {f"layers/own/vars/{i}": np.ones(2) for i in range(4)}
    config = model_of("m", [layer_of("Block", "block"), layer_of("Own", "own")])
    path, places = zipped(tmp_path / "m.keras", json.dumps(config), arrays), [*counts]
    assert sorted(quietly(path)) == sorted(f"layers/block/{place}" for place in places[:3])
    found = quietly(path, framework="keras", lacks="scale")
    assert sorted(found) == sorted(f"layers/block/{place}" for place in places)


def test_a_metric_that_a_model_keeps_as_an_attribute(tmp_path):
    counts = [np.arange(5.0)[::-1], np.arange(5.0)] * 2
    arrays = {f"auc/vars/{i}": own for i, own in enumerate(counts)}
    path = zipped(tmp_path / "m.keras", json.dumps(layer_of("Own", "m")), arrays)
    for framework in (None, "keras"):
        with pytest.raises(ValueError, match="holds no batch norm; 'auc' is left out"):
            checkpoints.load(path, framework=framework)


def test_the_config_decides_among_named_arrays(tmp_path):
    inner = model_of("inner", [norm_of("bn", epsilon=0.5), norm_of("conv/bn", epsilon=0.75)])
    layers = [norm_of("bn"), inner, layer_of("Average", "average"), layer_of("Block", "block")]
    paths = "bn/bn", "inner/bn_1", "inner/conv/bn", "average/average", "block/block/bn"
    arrays = {f"{path}/{leaf}:0": np.ones(2) for path in paths for leaf in KERAS_NAMES}
    config = json.dumps(model_of("m", layers))
    found = quietly(hdf5(tmp_path / "m.h5", arrays, model_config=config))
    expected = {"bn": 0.25, "inner/bn": 0.5, "inner/conv/bn": 0.75, "block/bn": 1e-3}
    assert {name: layer.eps for name, layer in found.items()} == expected


@pytest.mark.parametrize(
    "name", ["best.json", "best_architecture.json", "model.json", "config.json"]
)
def test_the_description_beside_the_weights(tmp_path, name):
    path = shutil.copy(FIXTURES / "keras-2.14.weights.h5", tmp_path / "best.weights.h5")
    text = config_of("keras-2.14.keras").decode()
    for content in (text, json.dumps(text), json.dumps({"modelTopology": json.loads(text)})):
        (tmp_path / name).write_text(content, "utf-8-sig")
        assert_whole(checkpoints.load(path))
        assert_whole(checkpoints.load(tmp_path))
    (tmp_path / name).write_text(text.replace("0.75", '"slow"'))
    with pytest.raises(ValueError, match=f"comes with a {name} in whose layer 'last' momentum is"):
        checkpoints.load(path)
    (tmp_path / name).write_text(text[:-9])
    with pytest.raises(ValueError, match=f"comes with a {name} that is damaged"):
        checkpoints.load(path)


@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a", "b", "c"]])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_another_models_description_is_passed_over(tmp_path, names, is_numbered):
    paths = [f"{name}/{name}/{leaf}:0" for name in "ab" for leaf in KERAS_NAMES]
    if is_numbered:
        paths = [f"layers/batch_normalization{n}/vars/{i}" for n in ("", "_1") for i in range(4)]
    path = hdf5(tmp_path / "m.h5", dict.fromkeys(paths, np.ones(2)))
    (tmp_path / "model.json").write_text(json.dumps(model_of("m", [*map(norm_of, names)])))
    found, fits = quietly(path), len(names) == 2
    assert [layer.eps for layer in found.values()] == [0.25 if fits else 1e-3] * 2
    assert ("model.json is passed over: it describes another model" in found.notes) != fits


def test_layers_that_are_numbered_otherwise_are_not_mixed_up(tmp_path):
    paths = [f"{name}/{name}/{leaf}:0" for name in ("bn_1", "bn_2") for leaf in KERAS_NAMES]
    path = hdf5(tmp_path / "m.h5", dict.fromkeys(paths, np.ones(2)))
    (tmp_path / "m.json").write_text(json.dumps(model_of("m", [norm_of("bn"), norm_of("bn_1")])))
    assert quietly(path).notes[0] == "m.json is passed over: it describes another model"


@pytest.mark.parametrize(
    ("numbers", "namesake", "expected"),
    [
        (["", "_1"], 0.75, [0.75, 0.125]),
        (["_1", "_2"], 0.75, [0.75, 0.125]),
        (["_1", "_2"], 0.25, [0.25, 0.125]),
        (["", "_1"], 0.25, [1e-3, 1e-3]),
    ],
    ids=["no gap", "a gap", "a gap and equal configs", "nothing tells which is shared"],
)
def test_a_shared_layer_beside_another_models_namesake(tmp_path, numbers, namesake, expected):
    shared = norm_of("shared", epsilon=0.5)
    second = [shared, norm_of("bn", epsilon=namesake), norm_of("last", epsilon=0.125)]
    config = model_of("m", [model_of("a", [norm_of("bn"), shared]), model_of("b", second)])
    places = [f"sequential/layers/batch_normalization{n}" for n in ("", "_1")]
    places += [f"sequential_1/layers/batch_normalization{n}" for n in numbers]
    arrays = {f"layers/{place}/vars/{i}": np.ones(2) for place in places for i in range(4)}
    found = quietly(zipped(tmp_path / "m.keras", json.dumps(config), arrays))
    assert [layer.eps for layer in found.values()] == [0.25, 0.5, *expected]


def test_a_damaged_config_in_an_archive_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"m\.keras comes with a config\.json that is damaged"):
        checkpoints.load(zipped(tmp_path / "m.keras", "{", {}))
