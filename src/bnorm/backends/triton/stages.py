"""Which kernels carry out a plan, and with how many programs each.

No program reads what another of the same launch writes.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from bnorm.backends.triton import backward, forward, moments, tiling
from bnorm.backends.triton.frame import Signature
from bnorm.backends.triton.kernel import Kernel
from bnorm.backends.triton.slabs import KernelDemands
from bnorm.core import passes
from bnorm.core.call import saved_fields
from bnorm.core.dtypes import FLOAT64
from bnorm.core.layout import Runs
from bnorm.core.plan import FURTHER, PARAMETERS, SUMMED_GRADIENTS, TENSORS, Plan

_VECTORS = (*PARAMETERS, "count", "counter")
_OUTPUT = ("mask", "residual", "y", "z", "gate", *FURTHER)


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    sizes: dict[str, int]


class Stages:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Storing g in dx would cost a pass over memory, which is dearer here than any derivative.
        is_backward = plan.step == "backward"
        jobs = passes.sweeps(plan, ["dresidual"]) if is_backward else []
        reduces = any(job.sums for job in jobs) if is_backward else plan.mode != "given"
        extra_inputs = {"residual", *["z"] * is_backward, *plan.accumulate.intersection(TENSORS)}
        widest = max(dtype.itemsize for name, dtype in plan.dtypes.items() if name in TENSORS)
        self._work = KernelDemands(
            plan.dtypes["x"],
            reduces,
            is_backward,
            plan.activation,
            has_extra_input=not extra_inputs.isdisjoint(plan.dtypes),
            has_wider_operand=widest > plan.dtypes["x"].itemsize,
            has_further=not plan.dtypes.keys().isdisjoint(FURTHER),
        )
        tiles = tiling.cut(plan.layout, self._work)
        self._split = reduces and (
            plan.step == "moments" or plan.part != "whole" or not tiles.whole
        )
        if self._split and not is_backward:
            # The moments are a kernel of their own, which is the same whatever follows the norm.
            tiles = tiling.cut(plan.layout, KernelDemands(plan.dtypes["x"], reduces=True))
        self.tiles = tiles
        launches = self._backward(jobs) if is_backward else self._forward()
        launches += (
            [self._joining_runs(plan.layout.runs)] if plan.joins_runs and plan.layout.runs else []
        )
        self.launches = [launch for launch in launches if launch.programs]
        of_tiles = tiles.parts * tiles.repeats * (plan.part in ("whole", "reduce"))
        records = tiling.COEFFICIENT_RECORDS + of_tiles
        self.scratch = self._split * records * tiling.RECORD_FIELDS * plan.layout.channels
        """The length of the scratch, in values of the type of x's arithmetic."""
        self.run_records = tiling.RECORD_FIELDS * plan.layout.channels if plan.joins_runs else 0
        """The length of the buffer for the records of a ghost batch's runs, in float64 values."""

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
        if stage in (forward.apply, forward.repeat, backward.apply):
            tiles = tiling.cut(self._plan.layout, self._work._replace(reduces=False))
        kernel = self._kernel(stage, used, tiles.form, *options)
        return Launch(kernel, tiles.slabs * tiles.parts, tiles.sizes)

    def _per_channel(
        self, stage: Callable[..., None], used: Iterable[str], *options: Hashable
    ) -> Launch:
        plan, tiles = self._plan, self.tiles
        given = plan.part == "finish"
        records = plan.records if given else tiles.parts * tiles.repeats
        channels, dtype = plan.layout.channels, FLOAT64 if given else plan.dtypes["x"]
        form, programs = tiling.merging(tiles, channels, records, dtype)
        form = form._replace(has_runs=tiles.form.has_runs)
        sizes = {"channels": channels, "records": records}
        sizes |= {"channels_of_a_run": plan.layout.channels_of_a_run} if form.has_runs else {}
        return Launch(self._kernel(stage, used, form, *options), programs, sizes)

    def _joining_runs(self, runs: Runs) -> Launch:
        plan, channels = self._plan, self._plan.layout.channels_of_a_run
        form, programs = tiling.merging(self.tiles, channels, runs.number, FLOAT64)
        if plan.step == "forward":
            running = "mean", "var", "count"
            kernel = self._kernel(forward.join_runs, running, form, passes.Rule.joining(plan))
        else:
            added = plan.accumulate.intersection(SUMMED_GRADIENTS)
            kernel = self._kernel(backward.join_runs, SUMMED_GRADIENTS, form, added)
        return Launch(kernel, programs, {"channels": channels, "records": runs.number})

    def _forward(self) -> list[Launch]:
        plan, saving = self._plan, (passes.Rule.of(self._plan), self._plan.joins_runs)
        if plan.part == "output":
            return [self._per_tile(forward.repeat, _OUTPUT, plan.activation)]
        activating = plan.activation, plan.activates_first
        if not self._split:
            return [self._per_tile(forward.whole, _VECTORS + _OUTPUT, *saving, *activating)]
        reduce = self._per_tile(moments.reduce, ["mask"])
        if plan.step == "moments" or plan.part == "reduce":
            return [reduce, self._per_channel(moments.finish, [])]
        finish = self._per_channel(forward.finish, _VECTORS, *saving, plan.part == "finish")
        apply = [self._per_tile(forward.apply, _OUTPUT, *activating)] if "y" in plan.dtypes else []
        return [reduce] * (plan.part == "whole") + [finish, *apply]

    def _backward(self, jobs: list[passes.Sweep]) -> list[Launch]:
        added = self._plan.accumulate.intersection(SUMMED_GRADIENTS)
        fields = saved_fields(self._plan.options)
        parameters = backward.Parameters(added, fields, self._plan.joins_runs)
        if not self._split:
            used = [
                "mask",
                *SUMMED_GRADIENTS,
                *(n for job in jobs for n in job.tensors + job.further),
            ]
            return [self._per_tile(backward.whole, used, tuple(jobs), parameters)] if jobs else []
        first, *second = (
            self._per_tile(stage, ["mask", *job.tensors, *job.further], job)
            for stage, job in zip((backward.reduce, backward.apply), jobs, strict=False)
        )
        part = self._plan.part
        if part == "finish":
            return [self._per_channel(backward.resume, []), *second]
        finish = self._per_channel(backward.finish, SUMMED_GRADIENTS, parameters, part == "reduce")
        return [first, finish, *(second if part == "whole" else ())]
