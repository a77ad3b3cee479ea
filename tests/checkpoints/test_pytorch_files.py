"""Files that PyTorch, Hugging Face and ONNX's exporters have written."""

import argparse
import collections
import enum
import json
import pathlib
import shutil
import types
import warnings
import zipfile

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from torch import nn

import bnorm.torch
from bnorm import checkpoints
from bnorm.checkpoints import assumptions
from checkpoints.test_checkpoints import Payload
from support import blocks
from support.loading import ROLES, assert_holds, quietly
from support.systems import link


def assert_same(found, model, prefix=""):
    norms = {prefix + n: m for n, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)}
    assert sorted(found) == sorted(norms)
    for name, norm in norms.items():
        assert_holds(found[name], *(getattr(norm, role).detach().double() for role in ROLES))


@pytest.fixture
def model():
    inner = nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3, 0.25, 0.5))
    return blocks.randomized(nn.Sequential(nn.BatchNorm2d(3), inner)).float().eval()


class Settings(dict):
    pass


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_anything_beside_the_weights(tmp_path, model, is_zip, protocol):
    beside = [
        *(pathlib.Path("/data"), np.ones((2, 3)), np.float32(1), argparse.Namespace(a=1), {1, 2}),
        *(types.SimpleNamespace(a=[1]), Settings(a=1), Colour.RED, collections.deque([1]), b"\xff"),
        *(collections.defaultdict(list), torch.float16, torch.device("cpu"), range(3), nn.ReLU),
        *(torch.eye(2).to_sparse(), {(1, 2): 3}, bytearray(2), Payload(tmp_path / "ran")),
    ]
    beside.append(beside)
    state = {"hyper_parameters": beside, "state_dict": model.state_dict()}
    torch.save(
        state, tmp_path / "a", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
    )
    assert_same(quietly(tmp_path / "a"), model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_pickled_model_records_its_eps(tmp_path, model, is_zip):
    flat = torch.rand(40)
    model[0].weight.data, model[0].running_var = flat[5:14:3], flat[30].expand(3)
    model[0].bias.note = "A parameter with attributes is saved in another way."
    model[0].running_mean.note = "So is such a tensor."
    torch.save(
        {"model": model.bfloat16() if is_zip else model},
        tmp_path / "a",
        _use_new_zipfile_serialization=is_zip,
    )
    found = checkpoints.load(tmp_path / "a")
    assert_same(found, model)
    assert (found["1.1"].eps, found["1.1"].momentum) == (0.25, 0.5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: types.SimpleNamespace(module=model),
        lambda model: torch.compile(model, backend="eager"),
        torch.fx.symbolic_trace,
    ],
    ids=["an object", "compiled", "traced"],
)
def test_a_model_inside_something_else(tmp_path, model, wrap):
    model.append(nn.InstanceNorm2d(3, track_running_stats=True))
    torch.save(wrap(model), tmp_path / "a")
    assert_same(checkpoints.load(tmp_path / "a"), model)


def holding(**children):
    return nn.ModuleDict(children)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: model,
        lambda model: holding(model=model),
        lambda model: holding(model=holding(model=model)),
        lambda model: holding(module=model, head=nn.Linear(1, 1)),
    ],
    ids=["plain", "model", "model.model", "module beside another"],
)
@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net.state_dict(),
        lambda net: {"model": net.state_dict(), "best": torch.ones(1)},
        lambda net: {"run": {"net": nn.DataParallel(net).state_dict()}},
        lambda net: {"state_dict": torch.compile(net, backend="eager").state_dict()},
        lambda net: {"model": None, "ema": net},
        lambda net: net,
    ],
    ids=["state_dict", "in a dict", "parallel", "compiled", "pickled in a dict", "pickled"],
)
def test_saved_keys_load_into_the_module_they_came_from(tmp_path, model, make, pack):
    torch.save(pack(net := make(model)), tmp_path / "a.pt")
    checkpoints.save(tmp_path / "b.pt", quietly(tmp_path / "a.pt"))
    expected = {key: value for key, value in net.state_dict().items() if "head" not in key}
    torch.testing.assert_close(dict(torch.load(tmp_path / "b.pt")), expected)


def test_a_flat_file_keeps_an_attribute_called_model(tmp_path, model):
    np.savez(tmp_path / "a.npz", **nn.DataParallel(holding(model=model)).state_dict())
    assert_same(quietly(tmp_path / "a.npz"), model, "model.")


def test_a_norm_saved_on_its_own_is_called_after_its_key(tmp_path, model):
    torch.save({"stem": model[0].state_dict()}, tmp_path / "a")
    assert [*quietly(tmp_path / "a")] == ["stem"]


def test_a_scaler_of_observations_is_no_norm(tmp_path, model):
    model.add_module("scaler", scaler := nn.Module())
    for name in ("mean", "var"):
        scaler.register_buffer(name, torch.ones(3))
    for saved in (model, model.state_dict()):
        torch.save(saved, tmp_path / "a")
        assert_same(found := quietly(tmp_path / "a"), model)
        assert "'scaler' is left out" in found.notes[0]
    assert [*quietly(tmp_path / "a", framework="tape")] == ["scaler"]


def test_bnorms_own_pickled_layers_keep_their_options(tmp_path):
    torch.save(bnorm.torch.BatchNorm1d(4, axis=-1, renorm=(2, 3)), tmp_path / "a")
    layer = checkpoints.load(tmp_path / "a")[""]
    assert (layer.axis, layer.renorm) == (-1, (2, 3))


def test_views_in_an_archive_that_was_zipped_again(tmp_path, model):
    flat = torch.rand(1 << 19)
    model[0].running_mean, model[0].running_var = flat[-3:], flat[5:14:3]
    torch.save(model.state_dict(), tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as archive:
        archive.extractall(tmp_path / "members")
    for path in (tmp_path / "a", shutil.make_archive(tmp_path / "b", "zip", tmp_path / "members")):
        assert_same(quietly(path, eps=1e-5), model)


@pytest.fixture
def hub_folder(tmp_path):
    config = transformers.MobileNetV1Config(depth_multiplier=0.05, layer_norm_eps=0.125)
    model = blocks.randomized(transformers.MobileNetV1Model(config))
    model.save_pretrained(tmp_path / "model", max_shard_size="4KB")
    return model, tmp_path / "model"


def test_shards_and_the_config_beside_them(hub_folder):
    model, folder = hub_folder
    places = json.loads((index := folder / "model.safetensors.index.json").read_text())[
        "weight_map"
    ]
    assert any(places[n] != places[n.replace("running_var", "weight")] for n in places)
    for path in (folder, index):
        assert_same(found := quietly(path), model)
        assert {layer.eps for layer in found.values()} == {0.125}

    index.unlink()
    for shard in {*places.values()}:
        torch.save(
            {n: t for n, t in model.state_dict().items() if places[n] == shard}, folder / shard
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(quietly(folder), model)


def test_a_shard_outside_the_folder(hub_folder, tmp_path):
    model, folder = hub_folder
    index = folder / "model.safetensors.index.json"
    text, shard = index.read_text(), min(folder.glob("*.safetensors"))
    moved = shard.rename(tmp_path / shard.name)
    with pytest.raises(ValueError, match="which is not in its folder"):
        checkpoints.load(folder)
    link(shard, moved)
    for name in (shard.name, f"../{shard.name}", str(moved), f"C:{shard.name}"):
        index.write_text(text.replace(shard.name, name))
        with pytest.raises(ValueError, match="leads outside its folder"):
            checkpoints.load(folder)
    # As in Hugging Face's cache, where every file is a link into one other folder.
    index.write_text(text)
    link(index, index.rename(tmp_path / "blob"))
    assert_same(quietly(folder), model)


@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 7},
        {"opset_version": 16, "export_modules_as_functions": {nn.BatchNorm2d}},
        {"opset_version": 16, "export_modules_as_functions": {nn.BatchNorm2d, nn.Sequential}},
    ],
    ids=["opset 7", "functions", "nested functions"],
)
def test_exported_to_onnx(tmp_path, model, options):
    model[0].eps, model[0].momentum = 0.25, 0.5
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (torch.ones(2, 3, 4, 4),), tmp_path / "a.onnx", dynamo=False, **options
        )
    assert_same(found := checkpoints.load(tmp_path / "a.onnx"), model)
    assert (found["1.1"].eps, found["1.1"].momentum) == (0.25, 0.5)


def norm_node(output, **attributes):
    return helper.make_node("BatchNormalization", ["x", *"vvvv"], [output], **attributes)


def graph_of(nodes, value=None, shape=(2,)):
    constants = [] if value is None else [numpy_helper.from_array(np.full(shape, value, "f4"), "v")]
    return helper.make_graph(nodes, "", [], [], constants)


def test_onnx_names_have_scopes_and_functions_have_attributes(tmp_path):
    inner = norm_node("y")
    inner.attribute.append(
        onnx.AttributeProto(name="epsilon", ref_attr_name="e", type=onnx.AttributeProto.FLOAT)
    )
    default = [helper.make_attribute("e", 0.25)]
    function = helper.make_function(
        "own", "Norm", ["x", "v"], ["y"], [inner], [], attribute_protos=default
    )
    branches = {
        "then_branch": graph_of([norm_node("a")], 2),
        "else_branch": graph_of([norm_node("b")]),
    }
    nodes = [
        helper.make_node("If", ["c"], ["z"], **branches),
        helper.make_node("Norm", ["x", "v"], ["c"], domain="own", e=0.5),
        helper.make_node("Norm", ["x", "v"], ["d"], domain="own"),
    ]
    onnx.save(helper.make_model(graph_of(nodes, 3), functions=[function]), tmp_path / "a.onnx")
    found = {
        name: (layer.weight[0], layer.eps)
        for name, layer in checkpoints.load(tmp_path / "a.onnx").items()
    }
    assert found == {"a": (2, 1e-5), "b": (3, 1e-5), "c/y": (3, 0.5), "d/y": (3, 0.25)}


def test_onnx_statistics_for_each_position_in_another_file(tmp_path):
    graph = graph_of([norm_node("y", spatial=0, is_test=1)], 2, (2, 3))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 6)])
    (path := tmp_path / "model" / "a.onnx").parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="data")
    layer = checkpoints.load(path)["y"]
    assert (layer.axis, layer.running_var.tolist()) == ((1, 2), [[2] * 3] * 2)
    path.with_name("data").rename(tmp_path / "d")
    path.write_bytes(path.read_bytes().replace(b"data", b"../d"))
    with pytest.raises(ValueError, match="leads outside its folder"):
        checkpoints.load(path)


def test_a_pretrained_folder_in_the_hubs_cache():
    files = ["config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download("microsoft/resnet-50", allow_patterns=files)
    with pytest.raises(ValueError, match=r"and 13 more, where .* up to 10 times .*pass eps="):
        checkpoints.load(folder)
    model = transformers.ResNetForImageClassification.from_pretrained(folder)
    assert_same(found := quietly(folder, eps=1e-5), model)
    # Its blocks' last scales started at 0, and look like centers.
    scales = [layer.weight for layer in found.values()]
    assert assumptions.what_all_lack(scales, others_have_scales=False) is None
