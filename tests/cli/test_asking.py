"""The commands ask for what matters and is not recorded, and only about the layer that they use."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bnorm
from bnorm import checkpoints
from cli.test_commands import run

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def axis_of_the_shader():
    shape = json.loads(Path("web/shader.json").read_text())["textures"]["mean"]["lined_up"]
    return {1: 1, len(shape) - 1: -1}[int(np.argmax(shape))]


def test_the_readmes_commands_on_channels_last_images(rng):
    images = rng.integers(0, [2, 160, 255], (2, 4, 16, 16, 3), np.uint8)
    Path("train").mkdir()
    for name, array in {"train/a": images[0], "train/b": images[1], "x": images[0]}.items():
        np.save(name, array)
    shutil.copy(ROOT / "tests/fixtures/keras-2.14.keras", "model.keras")
    block = re.search(r"## On files\s+```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    for line in block.splitlines():
        words = shlex.split(line.replace("train/*.npy", "train/a.npy train/b.npy"), comments=True)
        assert run(*words[1:]).exit_code == 0, line
    pixels = images.reshape(-1, 3)
    assert_allclose(np.load("y.npy"), (images[0] - pixels.mean(0)) / pixels.std(0), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 8, 8, 3), -1),
        ((2, 4, 5, 5), 1),
        ((2, 9, 2), -1),
        ((2, 3, 8, 3), None),
        ((2, 1, 8, 4), None),
        ((2, 5, 8, 8), None),
    ],
)
def test_without_a_layer_the_channels_are_the_few(shape, axis):
    np.save("x.npy", np.ones(shape))
    stats = run("stats", "x.npy")
    shader = run("shader", "--shape", ",".join(map(str, shape)), "-o", "web")
    if axis is None:
        assert all(done.exit_code == 1 and "pass --axis" in done.output for done in (stats, shader))
    else:
        assert f"{shape[axis]} channels, on axis {axis}\n" in stats.output
        assert axis_of_the_shader() == axis


def test_an_axis_has_to_fit_every_file():
    for name, shape in {"small": (2, 3, 4, 4), "large": (2, 3, 9, 9), "last": (2, 9, 9, 3)}.items():
        np.save(name, np.ones(shape))
    assert "3 channels, on axis 1" in run("stats", "small.npy", "large.npy").output
    assert "pass --axis" in run("stats", "large.npy", "last.npy").output


@pytest.mark.parametrize(
    "names", ["running_mean running_var", "moving_mean moving_variance", "mean var"]
)
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 5, 3), 1), ((2, 3, 3, 5), -1), ((2, 5, 5), None), ((2, 3, 3), None)]
)
def test_an_unrecorded_axis_is_the_one_with_the_layers_channels(names, shape, axis):
    np.savez("p.npz", **dict(zip(names.split(), (np.arange(5.0), np.ones(5)), strict=True)))
    np.save("x.npy", np.zeros(shape))
    common = "--params", "p.npz", "--eps", "0"
    apply = run("apply", "x.npy", *common, "-o", "y.npy")
    shader = run("shader", "--shape", ",".join(map(str, shape)), *common, "-o", "web")
    if axis is None:
        assert all(done.exit_code == 1 and "pass --axis" in done.output for done in (apply, shader))
    else:
        assert (np.moveaxis(np.load("y.npy"), axis, -1) == -np.arange(5)).all()
        assert axis_of_the_shader() == axis


def test_a_recorded_axis_stands():
    layer = bnorm.BatchNorm(2, eps=0)
    layer.running_mean[:] = 0, 1
    checkpoints.save("p.npz", layer)
    np.save("x.npy", np.zeros((1, 2, 2)))
    assert run("apply", "x.npy", "--params", "p.npz", "-o", "y.npy").output == ""
    assert np.load("y.npy").tolist() == [[[0, 0], [-1, -1]]]


@pytest.mark.parametrize("command", ["apply x.npy -o y.npy", "shader --shape 1,1 -o web"])
def test_eps_is_asked_only_for_the_layer_in_use(command):
    variances = {"small": [1e-4], "large": [1.0]}
    arrays = {f"{n}.running_{k}": v for n, v in variances.items() for k in ("mean", "var")}
    np.savez("p.npz", **arrays)
    np.save("x.npy", np.ones((1, 1)))
    words = *command.split(), "--params", "p.npz"
    assert "pass --layer" in run(*words).output
    assert re.search(r"1e-05 .* 0\.001; pass --eps with", run(*words, "--layer", "small").output)
    assert run(*words, "--layer", "small", "--eps", "1e-3").exit_code == 0
    assert run(*words, "--layer", "large").exit_code == 0
    assert "2 norms of 2 channels" in run("inspect", "p.npz").output


def test_lacks_is_asked_only_for_the_layer_in_use():
    path = ROOT / "tests/fixtures/keras-2.14.weights.h5"
    without_center = "layers/time_distributed/layer"
    np.save("x.npy", np.full((1, 4), 43.0))
    words = "apply", "x.npy", "--params", path, "-o", "y.npy", "--layer"
    assert run(*words, "layers/batch_normalization").exit_code == 0
    assert "pass --lacks with scale or center" in run(*words, without_center).output
    for lacks, expected in (("center", 0), ("scale", 41)):
        assert run(*words, without_center, "--lacks", lacks).exit_code == 0
        assert_allclose(np.load("y.npy"), expected)

    def vectors(*options):
        norms = json.loads(run("inspect", path, "--json", *options).output)["norms"]
        return [[*norm["ranges"]][2:] for norm in norms[-2:]]

    assert vectors() == [[], []]
    both = "--lacks", "scale", "--lacks", f"{without_center}=center"
    assert vectors(*both) == [["weight", "bias"], ["weight"]]
    assert run("inspect", path, "--lacks", "bias").exit_code == 2
