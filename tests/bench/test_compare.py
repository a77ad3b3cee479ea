"""Comparing two commits."""

import numpy as np
import pytest

from benchmarks import compare
from bnorm.bench import processes


def seconds_of_processes(rng, level):
    """Processes differ by 2% and turns by 1%, while whole rounds differ by 30%."""
    own = rng.normal(0, 0.02, (2, compare.PROCESSES, 1))
    turns = rng.normal(0, 0.01, (2, compare.PROCESSES, compare.ROUNDS))
    old, new = np.exp(own + turns + rng.normal(0, 0.3, compare.ROUNDS))
    return old, level * new


@pytest.mark.parametrize(
    ("level", "verdict"), [(1, "within the noise"), (1.15, "slower"), (0.85, "faster")]
)
def test_the_verdict_on_two_commits(level, verdict):
    rng = np.random.default_rng(0)
    found = [compare.difference(*seconds_of_processes(rng, level)).verdict for _ in range(500)]
    assert found.count(verdict) >= 490


def test_a_side_runs_the_exported_source_and_not_the_installed_one(tmp_path):
    environment = compare.export(None, tmp_path)
    (tmp_path / "src/bnorm/__init__.py").write_text("raise SystemExit('the exported one')")
    with (
        processes.started(list, environment) as items,
        pytest.raises(processes.BenchmarkError, match="the exported one"),
    ):
        next(items)


def test_an_unknown_commit_is_named(tmp_path):
    with pytest.raises(SystemExit, match="cannot read the commit 'no-such-commit'"):
        compare.export("no-such-commit", tmp_path)
