"""`bnorm bench`, with its timer, its processes and its tables."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from bnorm.bench import cases, check, contenders, copy, figures, heaps, processes, tables, timing
from bnorm.cli import main

CASE = cases.Case("tiny", (4, 16, 8, 8), "interleaved")


def test_the_command(tmp_path):
    options = ["--quick", "--only", "tiny", "--peer", "torch", "--allocator", "reused"]
    done = CliRunner().invoke(main, ["bench", *options, "--json", str(tmp_path / "a.json")])
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [row["group"] for row in rows] == [
        f"{task}, float32, interleaved, reused heap" for task in ("step", "inference")
    ]
    assert all(row["seconds"].keys() == {"copy", "bnorm", "torch"} for row in rows)
    assert "1/1 tiny 8x64" in done.output
    assert f"{figures.gain(rows[0], 'torch'):.2f}x" in done.output


def test_a_rehearsal_of_the_gpu_benchmark(tmp_path):
    options = ["--gpu", "--rehearse", "--quick", "--only", "float32 4x3x8x8 interleaved"]
    done = CliRunner().invoke(main, ["bench", *options, "--json", str(tmp_path / "a.json")])
    assert "whose times mean nothing" in done.output
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [row["task"] for row in rows] == ["step", "add step", "inference"]
    assert all(row["seconds"].keys() == {"copy", "bnorm", "eager", "native"} for row in rows)
    assert all(0 < error < 1e-5 for row in rows for error in row["errors"].values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "vgg"], "no case has 'vgg'"),
        (["--json", "missing/a.json"], "missing/a.json"),
        (["--gpu", "--peer", "jax"], "--gpu takes no --peer"),
        (["--rehearse"], "goes only with --gpu"),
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


def test_rounds_alternate_their_order_and_keep_each_contenders_results():
    count = iter(range(6)).__next__
    assert timing.in_rounds({"a": count, "b": count}, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_timer_leaves_out_a_cold_call_and_waits_for_a_device(monkeypatch):
    now, durations = [0.0], iter([0.05, *[0.004] * 99])

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "rest", lambda: None)
    assert timing.turn(lambda: spend(next(durations))) == pytest.approx(0.004)
    assert timing.queued(lambda: spend(1), 4, lambda: spend(8)) == pytest.approx((3, 1))


@pytest.mark.parametrize(("heap", "expected"), [("default", None), ("reused", "0")])
def test_a_process_has_the_heap_that_it_is_given(heap, expected, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "7")
    job = functools.partial(map, os.getenv, ["MALLOC_MMAP_MAX_"])
    with processes.started(job, heaps.ENVIRONMENTS[heap]) as items:
        assert [*items] == [expected]


def test_a_process_works_only_when_asked_and_its_failure_is_raised(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    with processes.started(functools.partial(map, Path.mkdir, [first, second, first]), {}) as items:
        next(items)
        assert (first.exists(), second.exists()) == (True, False)
        next(items)
        with pytest.raises(processes.BenchmarkError, match="status 1: FileExistsError"):
            next(items)


def test_the_summary_sets_each_peer_against_its_own_side_of_bnorm():
    def row(stock, tuned):
        seconds = {"stock": [stock], "bnorm stock": [2], "tuned": [tuned], "bnorm tuned": [1]}
        ours = {"stock": "bnorm stock", "tuned": "bnorm tuned"}
        return {"group": "g", "seconds": seconds, "ours": ours}

    rows = [row(4, 1), row(16, 4)]
    assert [*map(figures.lead, rows)] == [1, 4]
    assert str(tables.summary(rows)).splitlines() == [
        "| Group | Cases |           Over stock |           Over tuned |",
        "| ----- | ----: | -------------------: | -------------------: |",
        "| g     |     2 | 4.00x (2.00 to 8.00) | 2.00x (1.00 to 4.00) |",
    ]
