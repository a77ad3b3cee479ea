"""The wheel, installed outside the checkout with no extras and no compiler."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def test_the_wheel(tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, scripts = (sys.executable, "-m", "pip"), tmp_path / "venv" / "bin"
    run(*pip, "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("bnorm-*-py3-none-any.whl")
    assert {"bnorm/glsl/demo.html", "bnorm/py.typed"} < {*zipfile.ZipFile(wheel).namelist()}
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(
        *pip,
        "--python",
        scripts / "python",
        "install",
        "--only-binary=:all:",
        "--no-compile",
        wheel,
    )

    bare = {"env": {"PATH": str(scripts), "HOME": os.fspath(tmp_path)}}
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert "kernel:" in run("python", "-c", example, **bare)
    np.save(tmp_path / "x.npy", [[1.0], [3.0]])
    run("bnorm", "stats", "x.npy", "-o", "s.npz", **bare)
    run("bnorm", "apply", "x.npy", "--params", "s.npz", "--eps", "0", "-o", "y.npy", **bare)
    assert np.load(tmp_path / "y.npy").tolist() == [[-1], [1]]
    assert "Geometric means" in run("bnorm", "bench", "--quick", "--only", "7x7 planar", **bare)
