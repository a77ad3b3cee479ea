"""Says whether two commits differ in speed by more than the noise, with tuned PyTorch beside them.

Each commit runs in several processes, since two processes of one commit differ more than two turns
of one process do. Only the commits' `src` is taken; the benchmark is that of the working tree.
"""

import argparse
import io
import math
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import ROOT, commands, peers, sides, zoo
from bnorm.bench import figures, tables
from bnorm.bench.figures import Row
from bnorm.bench.tables import Table

MODELS = [
    "torchvision:mobilenet_v2 8x3x160x160",
    "torchvision:resnet50 2x3x128x128",
    "torchvision:mnasnet0_5 4x3x96x96",
]
ROUNDS = 12
PROCESSES = 4
# Chance exceeds this once in 200 times: Student's t, for the six degrees of freedom of 4 and 4.
CRITICAL_T = 4.32
# Where a process's memory and code happen to lie moves its time by about this much.
LEAST_NOISE = 0.01

_OLD, _NEW = ([f"{age} {number}" for number in range(PROCESSES)] for age in ("old", "new"))


class Difference(NamedTuple):
    speed: float
    """The new commit's, as a multiple of the old one's."""
    noise: float
    """The largest factor, either way, that chance explains."""

    @property
    def verdict(self) -> str:
        if 1 / self.noise <= self.speed <= self.noise:
            return "within the noise"
        return "faster" if self.speed > 1 else "slower"


def difference(old: list[list[float]], new: list[list[float]]) -> Difference:
    """From the seconds of each of a commit's processes in each round."""
    logs = np.log([old, new])
    # What slows a whole round says nothing about a commit.
    levels = np.median(logs - logs.mean(axis=(0, 1)), axis=2)
    error = math.sqrt(levels.var(axis=1, ddof=1).sum() / PROCESSES)
    before, after = levels.mean(axis=1)
    return Difference(math.exp(before - after), math.exp(max(CRITICAL_T * error, LEAST_NOISE)))


def export(commit: str | None, folder: Path) -> dict[str, str]:
    """Copies a commit's package, or the working tree's. Returns the environment that runs it."""
    package = Path("src", "bnorm")
    if commit is None:
        shutil.copytree(ROOT / package, folder / package)
    else:
        done = subprocess.run(["git", "archive", commit, package], cwd=ROOT, capture_output=True)
        if done.returncode:
            raise SystemExit(f"cannot read the commit {commit!r}: {done.stderr.decode().strip()}")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(folder, filter="data")
    # Both commits must have the same timer.
    shutil.copytree(ROOT / package / "bench", folder / package / "bench", dirs_exist_ok=True)
    paths = os.pathsep.join([str(folder / "src"), str(ROOT)])
    return {"PYTHONPATH": paths, "BNORM_CACHE": str(folder / "cache")}


def _cells(row: Row) -> list[str]:
    for name in (_OLD[0], _NEW[0]):
        sides.check_losses(row["facts"]["tuned"]["loss"], row["facts"][name]["loss"])
    gains = ([figures.ratio(row, "tuned", name) for name in names] for names in (_OLD, _NEW))
    found = difference(*([row["seconds"][name] for name in names] for names in (_OLD, _NEW)))
    change = f"{found.speed - 1:+.1%}", f"±{found.noise - 1:.1%}", found.verdict
    return [*map(tables.mean, gains), *change]


@commands.stopping_on_failure()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit; default: HEAD")
    parser.add_argument("new", nargs="?", help="a commit; default: the working tree")
    parser.add_argument(
        "--model", action="append", type=zoo.Model.parse, help=f"such as {MODELS[0]!r}; repeatable"
    )
    parser.add_argument("--inference", action="store_true", help="in place of a training step")
    parser.add_argument("--rounds", type=commands.rounds, default=ROUNDS)
    given = parser.parse_args()
    models, trains = given.model or [*map(zoo.Model.parse, MODELS)], not given.inference
    with tempfile.TemporaryDirectory() as folder:
        commits = export(given.old, Path(folder, "old")), export(given.new, Path(folder, "new"))
        chosen = {"tuned": peers.side(models, trains, "tuned")}
        for pair in zip(_OLD, _NEW, strict=True):
            for name, environment in zip(pair, commits, strict=True):
                chosen[name] = peers.side(models, trains, "bnorm tuned", **environment)
        rows = sides.in_turns(chosen, given.rounds)
    lines = [[str(model), *_cells(row)] for model, row in zip(models, rows, strict=True)]
    print(Table(["Model", "Old over tuned", "New over tuned", "Speed", "Noise", "Verdict"], lines))


if __name__ == "__main__":
    main()
