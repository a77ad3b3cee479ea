import json
import math
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from bnorm import activations
from bnorm.bench import cases, check, contenders, copy, models, runner, sweep, tables
from bnorm.cli import main

CASE = cases.Case("tiny", (4, 16, 8, 8), "interleaved")


def test_the_command(tmp_path):
    files = ["--json", tmp_path / "a.json", "--markdown", tmp_path / "a.md"]
    command = [
        sys.executable,
        "-m",
        "bnorm",
        "bench",
        "--quick",
        "--only",
        "tiny",
        "--peer",
        "torch",
    ]
    done = subprocess.run([*command, *files], capture_output=True, text=True, check=True)
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert {(row["allocator"], row["task"]) for row in rows} == {
        (allocator, task) for allocator in ("reused", "default") for task in contenders.TASKS
    }
    assert all(row["seconds"].keys() == {"copy", "bnorm", "torch"} for row in rows)
    assert "2/2 tiny 8x64" in done.stderr
    assert "8x64 interleaved" in done.stdout
    assert "| 8x64 interleaved |" in (tmp_path / "a.md").read_text()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_rehearsal_of_the_gpu_benchmark(tmp_path):
    options = ["--gpu", "--rehearse", "--quick", "--only", "float32 4x3x8x8 interleaved"]
    done = CliRunner().invoke(main, ["bench", *options, "--json", str(tmp_path / "a.json")])
    assert "whose times mean nothing" in done.output
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [row["task"] for row in rows] == ["step", "add step", "inference"]
    assert all(row["seconds"].keys() == {"copy", "bnorm", "eager", "native"} for row in rows)
    assert all(0 < error < 1e-5 for row in rows for error in row["errors"].values())


def test_models(monkeypatch):
    monkeypatch.setattr(models, "BATCH", 2)
    monkeypatch.setattr(models, "PIXELS", 64)
    rows = models.measure("mobilenetv2 interleaved", 1) + models.measure(models.LAYER, 1)
    lines = tables.models(rows).rows
    assert [line[0] for line in lines[:2]] == [
        "mobilenetv2 interleaved",
        "layer 8x64, training forward",
    ]
    assert float(lines[0][-1]) < float(lines[0][-2])


def test_the_sweep_covers_what_it_says_and_reports_a_case():
    drawn = [sweep.draw(seed) for seed in range(len(sweep.CASES))]
    assert {dtype for _, dtype in drawn} == set(cases.DTYPES)
    assert {case.activation for case, _ in drawn} == {"none", *activations.NAMES}
    channels = [case.shape[1] for case, _ in drawn]
    assert (min(channels), max(channels) > 3000) == (1, True)
    smallest = min(range(len(drawn)), key=lambda seed: math.prod(drawn[seed][0].shape))
    _, summary = tables.sweep(sweep.measure(sweep.CASES[smallest], 1))
    assert [line[:3] for line in summary.rows] == [
        [task, "under 100 KB", "1"] for task in ("step", "inference")
    ]


def test_all_adds_steps_in_16_bits_and_without_an_activation():
    run = runner.CpuBenchmark.of(True, "", ["none"], ["default"], "float32", everything=True)
    assert [(regime.dtype, regime.activation) for regime in run.regimes] == [
        ("float32", "relu"),
        ("bfloat16", "relu"),
        ("float16", "relu"),
        ("float32", "none"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "vgg"], "no case has 'vgg'"),
        (["--json", "missing/a.json"], "missing/a.json"),
        (["--quick", "--tape", "--only", "estimate"], "no case of --quick"),
        (["--json", "a", "--markdown", "./a"], "must name different files"),
    ],
)
def test_bad_options_fail_before_measuring(arguments, message):
    result = CliRunner().invoke(main, ["bench", *arguments])
    assert result.exit_code != 0
    assert message in result.output


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("task", contenders.TASKS)
def test_the_check_passes_right_results_and_fails_wrong_ones(task, dtype):
    data = cases.data(CASE, dtype)
    oracle, entry = check.Check(data, task, "relu"), contenders.ours(CASE, data, task)
    assert oracle.error(entry) < check.LIMITS[data.x.dtype.name]
    for factor in (1.1, np.nan):
        wrong = entry._replace(as_array=lambda result, f=factor: entry.as_array(result * f))
        assert oracle.error(wrong) > check.LIMITS[data.x.dtype.name]


def test_the_generated_copy_copies():
    source = np.arange(300_001, dtype=np.float32)
    target = np.zeros(300_002, np.float32)
    copy.generated(source, target[:-1])()
    np.testing.assert_array_equal(target, [*source, 0])


def test_the_summary_is_against_the_fastest_peer_of_each_large_case():
    def row(size, **seconds):
        fixed = {"layout": "planar", "bytes": size}
        return fixed | {"seconds": {name: [time] for name, time in seconds.items()}}

    rows = [
        row(5e6, copy=1, bnorm=2, torch=4, jax=9),
        row(5e6, copy=1, bnorm=8, torch=99, jax=64),
        row(1e3, copy=1, bnorm=99, torch=1),
    ]
    assert tables.summary({"step": rows}).rows == [["step", "planar", "4.00", "4.00x", "2.00x"]]
