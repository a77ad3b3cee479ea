"""A region without convolutions, as the passes of its one or two norms."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.backends.triton.program import TritonProgram
from bnorm.core import call, sizes
from bnorm.core.dtypes import FLOAT64
from bnorm.core.plan import Host, Runner
from bnorm.core.region import Region


class _Pass(NamedTuple):
    runner: Runner
    places: tuple[int, ...]
    """Where its operands are among the region's, the norms' statistics, the scale and None."""


def _run(
    passes: tuple[_Pass, ...], records: tuple[tuple[int, int], ...], kept_at: int, *operands: Any
) -> None:
    """`records` has the start and the length of each norm's statistics, in float64 values."""
    kept: Tensor | None = operands[kept_at]
    if kept is None:
        kept = operands[0].new_empty(max(map(sum, records)), dtype=torch.float64)
    kept = kept.view(torch.float64)
    values = *operands, *(kept.narrow(0, *record) for record in records), 1.0, None
    for runner, places in passes:
        runner(*map(values.__getitem__, places))


class RegionProgram:
    def __init__(self, region: Region) -> None:
        self._region = region

    def bind(self, host: Host) -> Runner:
        region = self._region
        numbers = range(1 + (region.residual_norm is not None))
        names = [*region.operands, *(f"statistics{number}" for number in numbers), "scale", ""]
        passes = []
        for number in region.last_norms:
            named = region.operands_of_norm(number)
            plan = region.plan_of_norm(number, {n: region.dtype_of(named[n]) for n in named})
            places = (names.index((named | {"scale": "scale"}).get(n, "")) for n in plan.operands)
            passes.append(_Pass(TritonProgram(plan).bind(host), tuple(places)))
        length = call.RECORDS["statistics"] * plan.layout.channels
        records = tuple((region.statistics_offsets[n] // FLOAT64.itemsize, length) for n in numbers)
        return sizes.later(functools.partial, _run, tuple(passes), records, names.index("kept"))
