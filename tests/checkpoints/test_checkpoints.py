"""Finding norms in files, and writing them back."""

import argparse
import io
import json
import pickle
import warnings
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from torch import nn
from torch.nn.utils import prune

import bnorm
from bnorm import checkpoints
from bnorm.checkpoints import CheckpointWarning
from support import blocks
from support.loading import quietly
from support.tensors import BFLOAT16

WEIGHT, BIAS, MEAN, VAR = np.float32([[2, 3], [4, 5], [6, 7], [8, 9]])


def npz(folder, arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


@pytest.mark.parametrize(
    ("keys", "name", "framework", "settings"),
    [
        (
            "module.bn.weight module.bn.bias module.bn.running_mean module.bn.running_var",
            "bn",
            "pytorch",
            (1e-5, 0.1, True, 1),
        ),
        (
            "a/bn/gamma:0 a/bn/beta:0 a/bn/moving_mean:0 a/bn/moving_variance:0",
            "a/bn",
            "keras",
            (1e-3, 0.01, False, -1),
        ),
        (
            "params/bn/scale params/bn/bias batch_stats/bn/mean batch_stats/bn/var",
            "bn",
            "flax",
            (1e-5, 0.01, False, -1),
        ),
        ("scale B input_mean input_var", "", "onnx", (1e-5, 0.1, False, 1)),
        ("bn/scale bn/offset bn/mean bn/variance", "bn", "tfjs", (1e-3, 0.01, False, -1)),
        ("bn.weight bn.bias bn._mean bn._variance", "bn", "paddle", (1e-5, 0.1, False, 1)),
        ("bn/weight bn/bias bn/mean bn/var", "bn", "tape", (1e-5, 0.1, True, 1)),
        ("bn.gamma bn.beta bn.running_mean bn.running_var", "bn", "pytorch", (1e-5, 0.1, True, 1)),
    ],
)
def test_conventions(tmp_path, keys, name, framework, settings):
    arrays = dict(zip(keys.split(), (WEIGHT, BIAS, MEAN, VAR), strict=True))
    with pytest.warns(CheckpointWarning, match=f"no eps or axis: .* as {framework} does"):
        layers = checkpoints.load(npz(tmp_path, arrays | {"conv.weight": np.ones((2, 2))}))
    assert layers.frameworks == {name: framework}
    layer = layers[name]
    assert (layer.eps, layer.momentum, layer.unbiased, layer.axis) == settings
    assert_allclose(
        layer(np.zeros((1, 2))), [BIAS - MEAN * WEIGHT / np.sqrt(VAR + layer.eps)], 1e-5
    )


def test_a_keras_layer_trains_on_as_it_did(tmp_path):
    layer = quietly(npz(tmp_path, {"moving_mean": [0.0], "moving_variance": [1.0]}))[""]
    y = layer.train()(np.array([[0.0], [4]]))
    assert_allclose([layer.running_mean[0], layer.running_var[0]], [0.02, 0.99 + 0.01 * 4])
    assert_allclose(y[1], 2 / np.sqrt(4 + 1e-3))


def test_what_is_ambiguous_says_what_to_pass(tmp_path):
    path = npz(tmp_path, {"mean": MEAN, "var": VAR})
    with pytest.raises(ValueError, match="flax and tape, which differ in axis; pass framework="):
        checkpoints.load(path)
    layers = quietly(path, axis=2, eps=0.5)
    assert (layers[""].axis, layers.notes[0]) == (2, "no weight was found for ''")
    assert quietly(path, framework="flax")[""].axis == -1


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ".onnx"])
@pytest.mark.parametrize("framework", checkpoints.CONVENTIONS)
def test_round_trips(tmp_path, rng, framework, suffix):
    layers = {
        "module.a": bnorm.BatchNorm(3, eps=0.5, momentum=0.25, axis=-1, dtype=BFLOAT16),
        "module.b": bnorm.BatchNorm(3, affine=False, momentum=None, unbiased=False),
    }
    x = rng.standard_normal((4, 3, 2, 3), np.float32)
    for layer in layers.values():
        layer(x)
    theirs = checkpoints.save(tmp_path / f"a{suffix}", layers, framework=framework)
    weights_old = suffix == ".onnx" or framework not in ("pytorch", "tape")
    assert theirs["module.a"] == {"eps": 0.5, "axis": -1, "momentum": 0.75 if weights_old else 0.25}
    with warnings.catch_warnings(action="error"):
        loaded = checkpoints.load((tmp_path / f"a{suffix}").rename(tmp_path / "no suffix"))
    assert list(loaded) == list(layers)
    for name, layer in layers.items():
        assert repr(loaded[name]) == repr(layer)
        assert_array_equal(loaded[name](x), layer.eval()(x))
        if suffix != ".onnx":
            assert_array_equal(loaded[name].train()(x), layer.train()(x))
            assert_array_equal(loaded[name].running_var, layer.running_var)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_training_scripts_file(tmp_path, dtype):
    model = blocks.randomized(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))).to(dtype).eval()
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    legacy = {"_use_new_zipfile_serialization": dtype != torch.float16}
    torch.save(
        {"epoch": 3, "state_dict": state, "optimizer": [{"lr": 1}]}, tmp_path / "a", **legacy
    )
    ((name, layer),) = quietly(tmp_path / "a").items()
    x = torch.randn(5, 3, dtype=torch.float64)
    assert (name, layer.weight.dtype.name) == ("1", str(dtype)[6:])
    assert_allclose(layer(x), model.double()[1](x).detach(), 1e-12)

    checkpoints.save(tmp_path / "b.pt", {"1": layer})
    fresh = nn.Sequential(nn.Identity(), nn.BatchNorm1d(3)).double().eval()
    fresh.load_state_dict(torch.load(tmp_path / "b.pt"))
    assert torch.equal(fresh(x), model[1](x))


def test_pruned_weights_scalars_and_an_overflowed_counter(tmp_path):
    norm = nn.BatchNorm1d(2)
    norm.weight.data[:], norm.num_batches_tracked = torch.tensor([1, 5]), torch.tensor(10**5)
    prune.l1_unstructured(norm, "weight", 1)
    state = {key: value.half() for key, value in norm.state_dict().items()}
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.3)}
    torch.save({"model": state, "other.running_mean": torch.ones(2), **extras}, tmp_path / "a")
    layers = quietly(tmp_path / "a")
    assert layers[""].weight.tolist() == [0, 5]
    assert "'other' is left out" in layers.notes[0]


@pytest.mark.parametrize("tree", ["params", "optimizer/target"])
def test_flax_trees_under_different_parents(tmp_path, tree):
    arrays = {f"state/batch_stats/bn/{leaf}/value": VAR for leaf in ("mean", "var")}
    arrays |= {f"{tree}/bn/scale": WEIGHT, f"{tree}/other_bn/scale": BIAS}
    (layer,) = quietly(npz(tmp_path, arrays)).values()
    assert_array_equal(layer.weight, WEIGHT)


@pytest.mark.parametrize(
    ("statistics", "parameters", "other"),
    [
        ("batch_stats_g", "params_g", "params_d"),
        ("state", "params", "opt_state/mu"),
        ("model_state/batch_stats", "params", "ema_params"),
        ("batch_stats", None, "params/block"),
    ],
)
def test_flax_trees_with_other_names(tmp_path, statistics, parameters, other):
    arrays = {
        f"{tree}/bn/{leaf}": VAR
        for tree in (statistics, "opt_state/nu")
        for leaf in ("mean", "var")
    }
    arrays |= {f"{other}/bn/scale": BIAS} | (
        {f"{parameters}/bn/scale": WEIGHT} if parameters else {}
    )
    (layer,) = quietly(npz(tmp_path, arrays), framework="flax").values()
    assert_array_equal(layer.weight, WEIGHT if parameters else None)


def test_a_stack_of_layers_and_several_axes(tmp_path):
    stack = np.stack([MEAN, VAR])
    path = npz(tmp_path, {f"batch_stats/bn/{leaf}": stack for leaf in ("mean", "var")})
    with pytest.raises(ValueError, match="with one axis if it is a stack"):
        checkpoints.load(path)
    assert_array_equal(quietly(path, axis=-1)["bn/1"].running_mean, VAR)
    path = npz(tmp_path, {f"moving_{leaf}": stack[None, :, None] for leaf in ("mean", "variance")})
    assert_array_equal(quietly(path, axis=(1, 3))[""].running_mean, stack)


def test_a_header_whose_length_spells_another_mark(tmp_path):
    entry = {"dtype": "F32", "shape": [1]}
    header = {
        n: entry | {"data_offsets": [i, i + 4]}
        for i, n in ((0, "running_mean"), (4, "running_var"))
    }
    text = json.dumps(header).encode().ljust(int.from_bytes(b"PK", "little"))
    (tmp_path / "a").write_bytes(b"PK" + bytes(6) + text + bytes(8))
    assert len(quietly(tmp_path / "a", eps=1e-5)) == 1


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickled_code_runs(tmp_path):
    torch.save({"bn.running_mean": Payload(tmp_path / "ran")}, tmp_path / "a")
    (tmp_path / "b").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    objects = npz(tmp_path, {"running_mean": [Payload(tmp_path / "ran")], "running_var": VAR})
    for path in (tmp_path / "a", tmp_path / "b", objects):
        with pytest.raises(ValueError, match=r"pickle|cannot be read"):
            checkpoints.load(path)
    assert not (tmp_path / "ran").exists()


def test_bad_files(tmp_path):
    for suffix in (".safetensors", ".npz", ".pt", ".onnx"):
        checkpoints.save(path := tmp_path / f"a{suffix}", bnorm.BatchNorm(64))
        whole = path.read_bytes()
        for size in (0, 5, 20, len(whole) // 2, len(whole) - 300):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match=f"a{suffix}"):
                checkpoints.load(path)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        for name in ("running_mean.npy", "running_var.npy"):
            archive.writestr(name, header.getvalue())
    safetensors.numpy.save_file({"weight": WEIGHT}, tmp_path / "c")
    short = npz(tmp_path, {"running_mean": MEAN, "running_var": VAR[:1]})
    for path, message in [
        ("b", "claims the shape"),
        ("c", "holds no batch norm"),
        (short, "has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            quietly(tmp_path / path)


def test_onnxs_own_cases(tmp_path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases("BatchNormalization")
    assert len(cases) >= 4
    for case in cases:
        (x, *parameters), expected = case.data_sets[0]
        graph = case.model.graph
        graph.initializer.extend(map(numpy_helper.from_array, parameters, graph.node[0].input[1:]))
        onnx.save(case.model, tmp_path / "a.onnx")
        (layer,) = checkpoints.load(tmp_path / "a.onnx").values()
        y = layer.train(len(expected) > 1)(x)
        for actual, wanted in zip(
            (y, layer.running_mean, layer.running_var), expected, strict=False
        ):
            assert_allclose(actual, wanted, 1e-5, 1e-6)


def test_constants_identities_and_computed_parameters(tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHT)),
        helper.make_node("Identity", ["v"], ["bn.running_mean"]),
        helper.make_node("BatchNormalization", ["x", "w", "w", "bn.running_mean", "v"], ["y"]),
        helper.make_node("BatchNormalization", ["y", "w", "w", "x", "v"], ["z"], name="open"),
    ]
    graph = helper.make_graph(nodes, "", [], [], [numpy_helper.from_array(VAR, "v")])
    onnx.save(
        helper.make_model(graph), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0
    )
    with pytest.warns(CheckpointWarning, match="'open' is left out"):
        layers = checkpoints.load(tmp_path / "a.onnx")
    assert list(layers) == ["bn"]
    assert_array_equal([layers["bn"].bias, layers["bn"].running_mean], [WEIGHT, VAR])


@pytest.mark.parametrize(("axis", "rank"), [(1, 2), (-1, 4), (0, 3)])
def test_onnx_runtime_agrees(tmp_path, rng, axis, rank):
    layer, x = bnorm.BatchNorm(3, axis=axis, eps=0.1, bias=False), rng.normal(size=(3,) * rank)
    layer(x := x.astype(np.float32))
    checkpoints.save(tmp_path / "a.onnx", {"bn": layer}, rank=rank)
    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    (y,) = (
        pytest.importorskip("onnxruntime")
        .InferenceSession(tmp_path / "a.onnx")
        .run(None, {"bn.X": x})
    )
    assert_allclose(y, layer.eval()(x), atol=1e-6)


def test_what_a_file_cannot_hold(tmp_path):
    with pytest.warns(CheckpointWarning, match="relu is left out"):
        checkpoints.save(tmp_path / "a.npz", bnorm.BatchNorm(2, activation="relu"))
    for name, layer, message in [
        ("a.txt", bnorm.BatchNorm(2), "must end in"),
        ("b.npz", bnorm.BatchNorm(2, track_running_stats=False), "tracks no statistics"),
        ("a.onnx", bnorm.BatchNorm((2, 2), axis=(1, 2)), "several channel axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoints.save(tmp_path / name, layer)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
