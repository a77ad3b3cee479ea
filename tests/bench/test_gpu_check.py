"""The command that checks a GPU, as far as it goes without one."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu import check, needs, summary
from support import gl


def without_padding(page):
    return re.sub(" +", " ", page)


def run_check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu.check", *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=check.ROOT, env=env, capture_output=True, text=True)


def test_a_rehearsal_of_the_models_and_the_shaders(tmp_path):
    gl.need_driver()
    done = run_check("models", "shaders", "--rehearse", "--results", tmp_path)
    assert done.returncode == 0, [done.stderr, *(log.read_text() for log in tmp_path.glob("*.log"))]
    page = without_padding((tmp_path / "summary.md").read_text())
    assert "| models | passed |" in page
    assert "| layers | has not run |" in page
    assert "| means nothing |" in page
    assert len(json.loads((tmp_path / "models.json").read_text())["rows"]) == 1


@pytest.mark.parametrize(("part", "message"), [("layers", "finds no GPU"), ("modles", "no part")])
def test_it_stops_before_it_writes(part, message, tmp_path):
    done = run_check(part, "--results", tmp_path / "results")
    assert done.returncode
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_names_all_that_is_missing_or_too_old_or_too_new(monkeypatch):
    def version(name, real=importlib.metadata.version):
        if name in ("platformdirs", "torchvision", "moderngl"):
            raise importlib.metadata.PackageNotFoundError(name)
        return {"llvmlite": "0.51.0.dev1", "torch": "2.9.1+cu130"}.get(name) or real(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert [*needs.unmet(["moderngl"])] == [
        "llvmlite>=0.50,<0.51 (it has 0.51.0.dev1)",
        "platformdirs>=4",
        "torch>=2.11 (it has 2.9.1+cu130)",
        "torchvision",
    ]


def test_a_part_that_runs_out_of_time_keeps_its_log(tmp_path):
    code = "import time; print('so far', flush=True); time.sleep(600)"
    log = tmp_path / "log"
    assert check.run_within([sys.executable, "-c", code], 3, log, os.environ) == "ran out of time"
    assert log.read_text().startswith("so far")


def page_of(folder, outcome="passed", left_out=0):
    status = json.dumps(summary.Status(outcome, 1, "a GPU", rehearsed=False)._asdict())
    step = {"task": "step", "group": "step, float32", "eager_takes_cudnn": True}
    steps = [step | {"seconds": {"eager": [t], "bnorm": [1]}} for t in (1, 4)]
    model = {"group": "g", "case": "m", "seconds": {"eager": [0.9], "bnorm": [1]}}
    model |= {"first_seconds": {}, "peak_bytes": {"eager": 3e6, "bnorm": 2e6}}
    for part, rows in (("layers", steps), ("models", [model])):
        (folder / f"{part}.status.json").write_text(status)
        (folder / f"{part}.json").write_text(json.dumps({"rows": rows, "cases_left_out": left_out}))
    return without_padding(summary.as_markdown(folder, check.PARTS))


def test_the_verdicts(tmp_path):
    page = page_of(tmp_path)
    assert "2 of them on cuDNN | 2.00x | 1.50x | met |" in page
    assert "| 0.90x | 1.00x | missed |" in page
    assert "| 900.0 | 1000.0 | 3.0 | 2.0 |" in page


def test_a_partial_run_has_no_verdict(tmp_path):
    assert page_of(tmp_path, "ran out of time").count("| incomplete |") == 2
    assert "| 1.50x | incomplete |" in page_of(tmp_path, left_out=3)
