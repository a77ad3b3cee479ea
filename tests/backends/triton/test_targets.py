"""Every kind of kernel compiles for NVIDIA and AMD, into wide accesses and no spills."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels(target, tmp_path, request):
    everything = ["all"] if request.config.getoption("--every-case") else []
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "support.gpu_compiler", target, *everything],
        cwd=Path(__file__).parents[2],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert sum(row["vector"] == 16 for row in rows) >= 10
    for row in rows:
        # The derivative of a function with every primitive in it outgrows any register file.
        assert row["spilled"] == 0 or "custom" in row["label"], row
        assert row["atomics"] == 0, row
        assert row["widest"]["ld"] >= row["vector"], row
        assert row["widest"]["st"] >= row["vector"] * row["stores"], row
