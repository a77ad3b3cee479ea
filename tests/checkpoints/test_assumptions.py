"""What `load` does where a file does not say: it looks beside the file, or else it asks."""

import json

import h5py
import numpy as np
import pytest
import safetensors.numpy

import bnorm
from bnorm import checkpoints
from support.loading import assert_holds, quietly

SCALE, CENTER, IN_DOUBT = np.float32([[0.9, 1, 1.1, 1], [-1, -0.5, 0.5, 1], [0.3, 1, 1.5, 2]])


def weights_in(folder, *layers, var=1e-4, weight=1.0, name="model.safetensors"):
    values = {
        "weight": [1, weight],
        "bias": [0, 0],
        "running_mean": [0, 0],
        "running_var": [1, var],
    }
    arrays = {
        f"{layer}.{role}": np.float32(own) for layer in layers for role, own in values.items()
    }
    safetensors.numpy.save_file(arrays, folder / name)
    return folder / name


def epses(layers):
    return {name: layer.eps for name, layer in layers.items()}


@pytest.mark.parametrize(
    ("var", "weight", "matters"),
    [(0.049, 1, True), (0.05, 1, False), (0, -1, True), (0, 0, False), (np.nan, 1, False)],
)
def test_eps_is_asked_for_if_it_moves_a_channel_by_a_hundredth(tmp_path, var, weight, matters):
    path = weights_in(tmp_path, "bn", var=var, weight=weight)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "tf_mobilenetv3_small_075"}))
    if matters:
        with pytest.raises(ValueError, match=r"'bn', where 1e-05 .* 0\.001; pass eps="):
            checkpoints.load(path, framework="pytorch")
    else:
        assert epses(quietly(path)) == {"bn": 1e-5}
    assert epses(quietly(path, eps=1e-3)) == {"bn": 1e-3}


def test_eps_for_some_layers_leaves_the_others_theirs(tmp_path):
    path = weights_in(tmp_path, "stem", "segmentation_head.a", "segmentation_head.b")
    config = {"model_type": "mobilenet_v2", "layer_norm_eps": 1e-3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"'segmentation_head\.a' and 1 more.*a dict by layer"):
        checkpoints.load(path)
    found = quietly(path, eps={"segmentation_head.*": 1e-5, "segmentation_head.b": 0.5})
    assert epses(found) == {"stem": 1e-3, "segmentation_head.a": 1e-5, "segmentation_head.b": 0.5}
    with pytest.raises(ValueError, match="eps names 'head', which is none of the file's norms"):
        checkpoints.load(path, eps={"head": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"batch_norm_eps": 0.25, "batch_norm_momentum": 0.5}, (0.25, 0.25, 0.5)),
        ({"model_args": {"bn_eps": 0.25, "bn_momentum": 0.5}}, (0.25, 0.25, 0.5)),
        ({"norm_type": "batchnorm", "norm_eps": 0.25}, (0.25, 0.25, 0.1)),
        ({"norm_type": "layernorm", "norm_eps": 0.25, "layer_norm_eps": 0.25}, (1e-5, 1e-5, 0.1)),
        ({"vision_config": {"batch_norm_eps": 0.25}}, (0.25, 1e-5, 0.1)),
        ({"vision_config": {}, "batch_norm_eps": 0.25}, (1e-5, 0.25, 0.1)),
        ({"backbone_config": None, "batch_norm_eps": None}, (1e-5, 1e-5, 0.1)),
    ],
)
def test_the_config_beside_the_weights(tmp_path, config, expected, encoding):
    path = weights_in(tmp_path, "vision_model.bn", "head.bn", var=1)
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    vision, head = map(quietly(path).get, ("vision_model.bn", "head.bn"))
    assert (vision.eps, head.eps, head.momentum) == expected


@pytest.mark.parametrize(
    "text", ["", '{"batch_norm_eps": 0.0', '{"batch_norm_eps": "small"}', '{"bn_eps": -1}']
)
def test_a_damaged_config_is_named_where_it_counts(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    other = weights_in(tmp_path, "bn", var=1, name="other.safetensors")
    assert epses(quietly(other)) == {"bn": 1e-5}
    for path in (tmp_path, weights_in(tmp_path, "bn", var=1)):
        with pytest.raises(ValueError, match=r"comes with a config\.json"):
            checkpoints.load(path)
    checkpoints.save(path, bnorm.BatchNorm(2, eps=0.5))
    assert epses(checkpoints.load(path)) == {"": 0.5}


def with_first_arrays(folder, *layers):
    with h5py.File(folder / "m.weights.h5", "w") as file:
        for i, firsts in enumerate(layers):
            group = file.create_group(f"layers/batch_normalization_{i}/vars")
            group.attrs["name"] = f"n{i}"
            for j, array in enumerate([*np.atleast_2d(firsts), np.zeros(4), np.ones(4)]):
                group[str(j)] = array
    return folder / "m.weights.h5"


def test_one_verdict_where_all_norms_agree(tmp_path):
    for layer in quietly(with_first_arrays(tmp_path, CENTER, CENTER)).values():
        assert_holds(layer, None, CENTER, 0, 1)
    for layer in quietly(with_first_arrays(tmp_path, SCALE, SCALE)).values():
        assert_holds(layer, SCALE, None, 0, 1)


@pytest.mark.parametrize(
    "layers",
    [[*[CENTER] * 9, IN_DOUBT], [CENTER, SCALE], [IN_DOUBT], [[SCALE, CENTER], CENTER]],
    ids=["one in doubt", "both kinds", "alone", "perhaps a scale that started at 0"],
)
def test_otherwise_lacks_is_asked_for(tmp_path, layers):
    with pytest.raises(ValueError, match="lacks its scale or its center; pass lacks="):
        checkpoints.load(with_first_arrays(tmp_path, *layers))


@pytest.mark.parametrize("lacks", [{"n0": "center", "n1": "scale"}, {"*": "scale", "n0": "center"}])
def test_lacks_for_a_file_with_both_kinds(tmp_path, lacks):
    found = quietly(path := with_first_arrays(tmp_path, CENTER, SCALE), lacks=lacks)
    assert_holds(found["n0"], CENTER, None, 0, 1)
    assert_holds(found["n1"], None, SCALE, 0, 1)
    with pytest.raises(ValueError, match="lacks is 'bias', but must be 'scale' or 'center'"):
        checkpoints.load(path, lacks=lacks | {"n1": "bias"})
