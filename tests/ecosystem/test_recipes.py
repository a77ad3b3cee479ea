"""The recipes train on the kernels, their checkpoints open without bnorm, and the docs agree."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples" / "recipes"

# Only training makes a backward pass, so evaluating a converted model does not satisfy this.
RUN_IN_PROFILER = """
import runpy, sys, torch
del sys.argv[0]
with torch.autograd.profiler.profile() as profile:
    runpy.run_path(sys.argv[0], run_name="__main__")
names = {event.name() for event in profile.kineto_results.events()}
assert {"bnorm::forward", "bnorm::backward"} <= names, "it did not train on bnorm's kernels"
assert "aten::native_batch_norm_backward" not in names, "some norms trained on PyTorch's"
"""

OPEN_WITHOUT_BNORM = """
import pathlib, sys, torch
sys.modules["bnorm"] = None
folder = pathlib.Path(sys.argv[1])
{}
for model in models:
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert norms and all(m.running_mean.any() for m in norms), "the norms have not trained"
    y = model.eval()(torch.rand(1, 3, 64, 64))
    assert y[0].isfinite().all()
"""

LOADERS = {
    "with_timm": """
import timm
path = folder / "model.pth"
models = [timm.create_model("mobilenetv3_small_050", num_classes=2, checkpoint_path=path)]
""",
    "with_hugging_face": """
from transformers import AutoModelForImageClassification
models = [AutoModelForImageClassification.from_pretrained(folder / "model")]
""",
    "with_lightning": """
from with_lightning import Classifier
models = [Classifier.load_from_checkpoint(folder / "model.ckpt", map_location="cpu")]
""",
    "with_ultralytics": """
from ultralytics import YOLO
paths = [folder / "run" / "weights" / name for name in ("last.pt", "best.pt", "epoch1.pt")]
assert all(path.exists() for path in paths)
models = [YOLO(path).model for path in paths]
""",
}


def python(code, *arguments, folder):
    offline = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
    path = os.pathsep.join(filter(None, [str(RECIPES), os.environ.get("PYTHONPATH")]))
    places = {"YOLO_CONFIG_DIR": str(folder / "settings"), "PYTHONPATH": path}
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | offline | places
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py")))
def test_it_trains_on_the_kernels_and_its_checkpoint_opens_without_them(name, tmp_path):
    trained = python(RUN_IN_PROFILER, RECIPES / f"{name}.py", tmp_path, folder=tmp_path)
    assert trained.returncode == 0, trained.stderr
    opened = python(OPEN_WITHOUT_BNORM.format(LOADERS[name]), tmp_path, folder=tmp_path)
    assert opened.returncode == 0, opened.stderr


def test_the_manual_quotes_each_recipe():
    page = (ROOT / "docs" / "recipes.md").read_text()
    quotes = re.findall(r"recipes/(\w+)\.py`:\n\n```py\n(.*?)^```", page, re.S | re.M)
    assert [name for name, _ in quotes] == [*LOADERS]
    assert len(quotes) == page.count("```py")
    for name, block in quotes:
        lines = {line.strip() for line in (RECIPES / f"{name}.py").read_text().splitlines()}
        assert {line.strip() for line in block.splitlines()} - {"..."} <= lines, name
