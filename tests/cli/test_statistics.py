"""`stats` and `apply` on a table of features."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import bnorm
from bnorm import checkpoints
from cli.test_commands import run

SEPARATE_STREAMS = pytest.mark.skipif(
    version("click").startswith("8.1."), reason="its CliRunner mixes stdout and stderr"
)


@pytest.fixture
def table(tmp_path, monkeypatch, rng):
    """Its columns are usual, tiny, constant, constant but for rounding, and with missing values."""
    monkeypatch.chdir(tmp_path)
    x = rng.normal([1e6, 0, 7, 0.3, 5], [1, 1e-4, 0, 0, 2], (500, 5))
    x[::2, 3], x[::5, 4] = 0.1 + 0.2, np.nan
    np.save("x.npy", x)
    return x


def applied(*options):
    done = run("apply", "x.npy", "--params", "s", "-o", "y.npy", *options)
    return done.output, np.load("y.npy") if done.exit_code == 0 else None


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_standardizing_as_scikit_learn_does(table, suffix):
    assert "note" not in run("stats", "x.npy", "--skip-nan", "-o", f"s{suffix}").output
    os.rename(f"s{suffix}", "s")
    scaler = StandardScaler().fit(table)
    for options in ([], ["--standardize"]):
        said, y = applied(*options)
        assert said == ""
        np.testing.assert_allclose(y, scaler.transform(table), 1e-9, 1e-9)
    layer = checkpoints.load("s")[""]
    for y in (layer(table + 1), layer.forward(table + 1)[0]):
        np.testing.assert_allclose(y, scaler.transform(table + 1), 1e-9, 1e-9)
    assert (layer.eps, layer.running_var[2]) == (0, 0)
    assert "cannot go with --eps" in applied("--standardize", "--eps", "1")[0]


def test_a_shader_and_an_onnx_graph_standardize(table):
    expected = StandardScaler().fit_transform(table)
    run("stats", "x.npy", "--skip-nan", "-o", "s.onnx")
    (y,) = pytest.importorskip("onnxruntime").InferenceSession("s.onnx").run(None, {"X": table})
    np.testing.assert_allclose(y, expected, 1e-6, 1e-6)

    run("stats", "x.npy", "--skip-nan", "-o", "s")
    assert "note" not in run("shader", "--shape", "500,5", "--params", "s", "-o", "web").output
    described = json.loads(Path("web/shader.json").read_text())
    mean, var, bias = (np.float32(described["values"][n]) for n in ("mean", "var", "bias"))
    y = (table - mean) / np.sqrt(var + described["uniforms"]["eps"]) + bias
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["1.safetensors", "1.onnx", "2.npz", "2.pt"])
def test_the_statistics_of_earlier_releases_standardize(name):
    """They are those of [[1, 0.001, 7], [3, -0.001, 7]], and record an eps of 1e-5."""
    path, x = Path(__file__).parents[1] / f"fixtures/statistics-{name}", np.array([[3, 0.001, 9]])
    np.testing.assert_allclose(checkpoints.load(path)[""](x), [[1, 1, 2]])
    np.testing.assert_allclose(checkpoints.load(path, eps=3)[""](x)[0, 0], 0.5)


@pytest.mark.parametrize("path", ["a.npz", "a.onnx"])
def test_a_trained_layer_of_cumulative_statistics_keeps_its_eps(table, path):
    layer = bnorm.BatchNorm(4, affine=False, online=True, momentum=None)
    layer(table[:, :4])
    checkpoints.save(path, layer)
    np.testing.assert_array_equal(
        checkpoints.load(path)[""](table[:, :4]), layer.eval()(table[:, :4])
    )


def test_statistics_that_are_saved_with_an_eps_keep_it(table):
    run("stats", "x.npy", "-o", "s")
    (changed := checkpoints.load("s"))[""].eps = 1e-5
    for layers in (checkpoints.load("s", eps=1e-5), changed):
        checkpoints.save("a.npz", layers)
        assert checkpoints.load("a.npz")[""].eps == 1e-5


def test_training_adds_data_to_the_statistics(table):
    np.save("x.npy", table[:100, :3])
    run("stats", "x.npy", "-o", "s")
    layer = checkpoints.load("s")[""]
    assert np.isfinite(layer.train()(table[100:, :3])).all()
    checkpoints.save("more.npz", layer)
    y = checkpoints.load("more.npz")[""](table[:, :3])
    np.testing.assert_allclose(y.std(0), [1, 1, 0], 1e-2)


def test_standardizing_with_a_checkpoints_layer(table):
    np.save("x.npy", [[3, 3.0]])
    with open("s", "wb") as file:
        np.savez(file, running_mean=[1, 1.0], running_var=[1e-4, 0])
    assert "pass --eps" in applied()[0]
    np.testing.assert_allclose(applied("--standardize")[1], [[200, 2]])


def test_an_eps_that_is_given_is_used(table):
    said = run("stats", "x.npy", "-o", "s").output
    assert "NaN or infinity in channel 4, and so in the statistics; --skip-nan" in said
    said, y = applied("--eps", "1e-5")
    assert (
        f"channel 1, and leaves a standard deviation as low as {y[:, 1].std():.3g}; --stan" in said
    )
    np.testing.assert_allclose(y, (table - table.mean(0)) / np.sqrt(table.var(0) + 1e-5), atol=1e-6)
    said, y = applied("--eps", "0")
    assert "no variance in channel 2, so the output there is NaN" in said
    assert np.isnan(y[:, 2]).all()


def test_stats_prints_without_an_output(table):
    printed = run("stats", "x.npy").output
    assert os.listdir() == ["x.npy"]
    assert printed.startswith("500 values in each of 5 channels")
    assert printed == run("stats", "x.npy", "-o", "s").output


@pytest.mark.parametrize(
    ("command", "refused", "taken"),
    [
        ("stats x.npy", "a.json a.CSV a.npy a.h5 a.yaml a.npz.gz", "a.v2 a.train a.NPZ"),
        ("apply x.npy --params s", "a.json a.npz a.png a.pt a.txt", "a.npy a.out"),
        ("shader --shape 2,5", "a.js a.frag a.html", "web.v2"),
    ],
)
def test_a_suffix_of_another_format_is_refused(table, command, refused, taken):
    run("stats", "x.npy", "-o", "s")
    for name in refused.split():
        done = run(*command.split(), "-o", name)
        assert (done.exit_code, f"{name} ends in" in done.output) == (1, True)
    assert sorted(os.listdir()) == ["s", "x.npy"]
    assert {run(*command.split(), "-o", name).exit_code for name in taken.split()} == {0}


@SEPARATE_STREAMS
def test_stats_and_inspect_show_the_same(table):
    table[:, 2] = np.nan
    np.save("x.npy", table)
    done = run("stats", "x.npy", "--skip-nan", "--axis", "-1", "-o", "s")
    first, _, _, *rows = done.stdout.splitlines()
    assert first == "0 to 500 values in each of 5 channels, on axis -1"
    assert "there is no value in channel 2" in done.stderr
    assert run("inspect", "s").stdout.startswith(done.stdout)
    exact = np.ma.masked_invalid(table)
    columns = exact.count(0), exact.mean(0).filled(0), exact.std(0).filled(0)
    shown = np.array([row.split() for row in rows], float).T[1:]
    (listed,) = (
        norm["statistics"] for norm in json.loads(run("inspect", "s", "--json").stdout)["norms"]
    )
    for found in (shown, [listed[name] for name in ("count", "mean", "std")]):
        np.testing.assert_allclose(found, columns, 1e-5, 1e-12)
    assert abs(shown[1, 0] - columns[1][0]) < 1e-4


@SEPARATE_STREAMS
def test_many_channels_are_cut_short(table):
    assert (lines := run("stats", "x.npy", "--axis", "0", "-o", "s").stdout.splitlines())[
        -2
    ].split()[0] == "499"
    assert len(lines) < 70


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda: np.save("z.npy", np.ones(3)), "one column needs the shape (n, 1)"),
        (lambda: np.savetxt("z.npy", np.ones(3)), "np.genfromtxt"),
    ],
)
def test_advice_that_can_be_followed(table, write, advice):
    write()
    assert advice in run("stats", "z.npy", "-o", "s").output
