"""Which kernels carry out a plan, and with how many programs each.

No program reads what another of the same launch writes.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from bnorm.backends.triton import backward, forward, moments, tiling
from bnorm.backends.triton.frame import Signature
from bnorm.backends.triton.kernel import Kernel
from bnorm.core import passes
from bnorm.core.plan import PARAMETER_GRADIENTS, PARAMETERS, Plan

_VECTORS = (*PARAMETERS, "count")
_OUTPUT = ("mask", "residual", "y", "z")


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    sizes: dict[str, int]


class Stages:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Storing g in dx would cost a pass over memory, which is dearer here than any derivative.
        jobs = passes.sweeps(plan, ["dresidual"]) if plan.step == "backward" else []
        reduces = any(job.sums for job in jobs) if plan.step == "backward" else plan.mode != "given"
        self.tiles = tiles = tiling.cut(plan.layout, plan.dtypes["x"], reduces=reduces)
        self._split = reduces and (plan.step == "moments" or not tiles.whole)
        launches = self._backward(jobs) if plan.step == "backward" else self._forward()
        self.launches = [launch for launch in launches if launch.programs]
        records = tiles.parts * tiles.repeats + 1 if self._split else 0
        self.scratch = records * tiling.RECORD_FIELDS * plan.layout.channels
        """In values of the type of x's arithmetic."""

    def _kernel(
        self, stage: Callable[..., None], used: Iterable[str], form: tiling.Form, *options: Hashable
    ) -> Kernel:
        dtypes = self._plan.dtypes
        present = tuple((name, dtypes[name]) for name in sorted(dtypes.keys() & {"x", *used}))
        return Kernel(stage, Signature(present, form), options)

    def _per_tile(
        self, stage: Callable[..., None], used: Iterable[str], *options: Hashable
    ) -> Launch:
        tiles = self.tiles
        if stage in (forward.apply, backward.apply):
            tiles = tiling.cut(self._plan.layout, self._plan.dtypes["x"], reduces=False)
        kernel = self._kernel(stage, used, tiles.form, *options)
        return Launch(kernel, tiles.slabs * tiles.parts, tiles.sizes)

    def _per_channel(
        self, stage: Callable[..., None], used: Iterable[str], *options: Hashable
    ) -> Launch:
        form, programs = tiling.merging(self.tiles, self._plan.dtypes["x"])
        return Launch(self._kernel(stage, used, form, *options), programs, self.tiles.sizes)

    def _forward(self) -> list[Launch]:
        plan, rule = self._plan, passes.Rule.of(self._plan)
        if not self._split:
            return [self._per_tile(forward.whole, _VECTORS + _OUTPUT, rule, plan.activation)]
        reduce = self._per_tile(moments.reduce, ["mask"])
        if plan.step == "moments":
            return [reduce, self._per_channel(moments.finish, [])]
        finish = self._per_channel(forward.finish, _VECTORS, rule)
        return [reduce, finish, self._per_tile(forward.apply, _OUTPUT, plan.activation)]

    def _backward(self, jobs: list[passes.Sweep]) -> list[Launch]:
        accumulate = self._plan.accumulate.intersection(PARAMETER_GRADIENTS)
        if not self._split:
            # The second sweep finds its inputs on the chip.
            jobs = passes.sweeps(self._plan, [])
            used = ["mask", *PARAMETER_GRADIENTS, *(name for job in jobs for name in job.tensors)]
            return [self._per_tile(backward.whole, used, tuple(jobs), accumulate)] if jobs else []
        first, *second = (
            self._per_tile(stage, ["mask", *job.tensors], job)
            for stage, job in zip((backward.reduce, backward.apply), jobs, strict=False)
        )
        return [first, self._per_channel(backward.finish, PARAMETER_GRADIENTS, accumulate), *second]
