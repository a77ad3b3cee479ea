"""Whole models, as they are and converted."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

from benchmarks import processes
from benchmarks.processes import TURN_SECONDS, Timing
from benchmarks.real_work import models


def _step(case: models.Case, trains: bool, variant: str) -> Callable[[], object]:
    """A variant is "original" or "deleted", or has "converted", "folded" or both."""
    model, x = models.build(case)
    if variant == "deleted":
        models.keep_values_normal(models.without_norms(model), x)
        return models.trainer(model, x, rate=0)
    step = (models.trainer if trains else models.predictor)(model, x)
    if variant != "original":
        import bnorm.torch as bt

        if "converted" in variant:
            bt.convert(model, instance=True)
        if "folded" in variant:
            bt.fold(model, x)
    return step


def compare(
    case: models.Case,
    trains: bool,
    rounds: int,
    variants: Sequence[str] = ("original", "converted"),
) -> list[Timing]:
    return processes.compare([partial(_step, case, trains, v) for v in variants], rounds)


def _first_step(case: models.Case, variant: str) -> float:
    """How much longer it takes than a later one."""
    with processes.process(partial(_step, case, True, variant)) as turn:
        first, _ = turn(1e-9)
        return float(first - turn(TURN_SECONDS)[0])


def pauses(case: models.Case) -> tuple[float, float]:
    """What converting adds to the first step: with an empty cache, and in a later process."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, BNORM_CACHE=folder):
        usual = _first_step(case, "original")
        return _first_step(case, "converted") - usual, _first_step(case, "converted") - usual
