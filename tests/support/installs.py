"""Each extra in a fresh virtual environment, with the pip that comes with it, doing its main job.

    python -m support.installs [EXTRA ...]

It installs a wheel, and then the last commit from a git URL. The files that the jobs read are
written first by the frameworks of this environment. It needs the package index and 6 GB of disk.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

_FILES = """
import flax, keras, numpy as np, orbax.checkpoint as ocp, os, torch
keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()]).save("m.keras")
variables = {"batch_stats": {"bn": {"mean": np.zeros(3), "var": np.ones(3)}}}
open("m.msgpack", "wb").write(flax.serialization.to_bytes(variables))
ocp.PyTreeCheckpointer().save(os.path.abspath("orbax"), variables)
torch.save(torch.nn.BatchNorm1d(3).state_dict(), "m.pt")
"""
_START = """
import numpy as np, bnorm
x = np.float32([[1], [3]])
def check(y): assert np.allclose(np.array(y), [[-1], [1]], atol=1e-3), y
def opens(path): assert len(bnorm.checkpoints.load(path)) == 1
def command(*words): __import__("subprocess").run(["bnorm", *words], check=True)
"""
_WITH_TORCH = """
import torch
model = bnorm.torch.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Hardtanh()))
check(model(torch.tensor(x)).detach())
assert bnorm.torch.report(model).counts == {"fused": 1}
"""
JOBS = {
    "": "check(bnorm.forward(x, training=True)[0]); command('inspect', 'm.pt')",
    "torch": _WITH_TORCH,
    "gpu": _WITH_TORCH + "import bnorm.backends.triton",
    "jax": "check(bnorm.jax.batch_norm(x, training=True)[0])",
    "flax": "from flax.nnx import Rngs; check(bnorm.flax.nnx.BatchNorm(1, rngs=Rngs(0))(x))",
    # Keras leaves it to its users to install a back end.
    "keras,jax": "check(bnorm.keras.BatchNormalization()(x, training=True))",
    "gl": "check(bnorm.normalize(x, [2], [1], backend='gl'))",
    "onnx": "bnorm.checkpoints.save('m.onnx', {'bn': bnorm.BatchNorm(3)}); opens('m.onnx')",
    "hdf5": "opens('m.keras')",
    "msgpack": "opens('m.msgpack')",
    "orbax": "opens('orbax')",
    "plot": "command('inspect', 'm.pt', '--plot', 'm.png')",
    "bench": "command('bench', '--quick')",
}
assert {*EXTRAS} - {"examples", "test"} <= {e for extras in JOBS for e in extras.split(",")}


def check(chosen, folder):
    def run(*command, path=os.environ["PATH"]):
        environment = os.environ | {"PATH": path, "PYTHONPATH": "", "KERAS_BACKEND": "jax"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stderr[-3000:]}"

    run(sys.executable, "-c", _FILES)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,), scripts = folder.glob("bnorm-*.whl"), str(folder / "venv" / "bin")
    for extras in chosen:
        run(sys.executable, "-m", "venv", "--clear", "venv")
        named = f"[{extras}]" if extras else ""
        for source in (f"{wheel}{named}", f"bnorm{named} @ git+file://localhost{ROOT}"):
            run(f"{scripts}/pip", "install", "--no-compile", source)
            run("python", "-c", _START + JOBS[extras], path=scripts)
            run(f"{scripts}/pip", "uninstall", "--yes", "bnorm")
        print(f"bnorm{named} works", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(sys.argv[1:] or JOBS, Path(folder))
