"""`stats` and `apply` on a table of features."""

import json
from importlib.metadata import version

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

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


def test_standardizing_as_scikit_learn_does(table):
    said = run("stats", "x.npy", "--skip-nan", "-o", "s").output
    assert "eps=1e-05 is not small beside the variance of channel 1, " in said
    said, y = applied("--standardize")
    assert said == ""
    np.testing.assert_allclose(y, StandardScaler().fit_transform(table), 1e-9, 1e-9)
    assert "cannot go with --eps" in applied("--standardize", "--eps", "1")[0]


def test_what_eps_does_is_said_and_the_results_stay(table):
    said = run("stats", "x.npy", "-o", "s").output
    assert "NaN or infinity in channel 4, and so in the statistics; --skip-nan" in said
    said, y = applied()
    assert (
        f"channel 1, and leaves a standard deviation as low as {y[:, 1].std():.3g}; --stan" in said
    )
    np.testing.assert_allclose(y, (table - table.mean(0)) / np.sqrt(table.var(0) + 1e-5), atol=1e-6)
    said, y = applied("--eps", "0")
    assert "no variance in channel 2, so the output there is NaN" in said
    assert np.isnan(y[:, 2]).all()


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
