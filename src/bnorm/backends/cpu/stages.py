"""Which kernels carry out a plan, and on which tiles."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from bnorm.backends.cpu import settings, tiling
from bnorm.backends.cpu.kernels import Kernel, backward, forward, moments
from bnorm.backends.cpu.kernels.frame import Signature
from bnorm.core import passes
from bnorm.core.call import saved_fields
from bnorm.core.dtypes import FLOAT32, FLOAT64, compute_dtype
from bnorm.core.plan import FURTHER, PARAMETERS, SUMMED_GRADIENTS, Plan
from bnorm.core.sizes import choose
from bnorm.utilities.system import CACHE_LINE

# Summing short runs in float32 needs a pivot from a sample, which pays from about this many values
# per channel and in all. Below that, and for the step "moments", sums are float64 from the start.
FLOAT32_SUMS_FROM_VALUES = 128
FLOAT32_SUMS_FROM_ELEMENTS = 1 << 16
# The mean of this many normal values is off by a standard deviation once in 16,000 times.
PIVOT_SAMPLES = 16

# From these sizes an output is stored without passing through the caches, where it would only push
# out what is still needed. Training keeps four tensors in use and reads its inputs twice.
STREAM_FROM_BYTES = 16 << 20
STREAM_IN_TRAINING_FROM_BYTES = 4 << 20
# Where rows are streamed one at a time, shorter ones lose more in starting their loops than they
# gain by not reading the output first.
MIN_SINGLE_ROW_BYTES = 1024
# A slab of this size is still in cache for its second sweep.
MAX_CACHED_SLAB_BYTES = 512 << 10


class Stages:
    def __init__(self, plan: Plan) -> None:
        layout, dtype = plan.layout, plan.dtypes["x"]
        self._plan = plan
        self.bytes = math.prod(layout.shape) * dtype.itemsize
        self.reduces = plan.part != "output" and (plan.mode != "given" or plan.step == "backward")
        self.tiles = tiling.cut(layout, dtype, reduces=self.reduces)
        self._slab_bytes = (
            self.tiles.slab_channels * layout.row_count * layout.inner * dtype.itemsize
        )
        self.streams = bool(
            self.bytes >= (STREAM_IN_TRAINING_FROM_BYTES if self.reduces else STREAM_FROM_BYTES)
        )
        # A model's layers differ in `float32_sums`, so kernels read it at run time and serve both.
        self._has_float32_sums = plan.step == "forward" and compute_dtype(dtype) == FLOAT32
        self.float32_sums = (
            (layout.row_count * layout.inner >= FLOAT32_SUMS_FROM_VALUES)
            & (math.prod(layout.shape) >= FLOAT32_SUMS_FROM_ELEMENTS)
            & self._has_float32_sums
        )
        self.samples = choose(self.float32_sums + (dtype == FLOAT64), PIVOT_SAMPLES, 1)
        # Without sums, planar tiles follow memory, and need no help while they come from a cache.
        self._prefetches = self.reduces or self.streams or layout.family == "interleaved"
        # A slab of planes is scattered over memory, in stretches too short for the hardware to
        # prefetch. So the sweeps over one slab share the fetching of the next, if it can stay.
        scattered = (layout.inner > 1) & (self.reduces or layout.family == "interleaved")
        self.fetches_slabs = scattered & (self._slab_bytes <= MAX_CACHED_SLAB_BYTES)
        self.kernels = self._backward() if plan.step == "backward" else self._forward()
        """The stages in order. Those with a family run on each tile, the others on each slab."""
        self.closing = [self._joining_runs()] if plan.joins_runs else []
        """The stage that joins a ghost batch's runs, if any. It runs last, on one run's slabs."""

    def _joining_runs(self) -> Kernel:
        plan = self._plan
        if plan.step == "forward":
            running = self._signature(["mean", "var", "count"])
            return Kernel(forward.join_runs, running, (passes.Rule.joining(plan),))
        added = plan.accumulate.intersection(SUMMED_GRADIENTS)
        return Kernel(backward.join_runs, self._signature(SUMMED_GRADIENTS), (added,))

    def _present(self, operands: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(name for name in set(operands) if name in self._plan.dtypes))

    def _signature(self, operands: Iterable[str]) -> Signature:
        plan = self._plan
        return Signature(
            plan.step, tuple((n, plan.dtypes[n]) for n in self._present(["x", *operands]))
        )

    def _per_tile(
        self,
        stage: Callable[..., None],
        options: tuple[Hashable, ...],
        tensors: list[str],
        *,
        streamed: Iterable[str] = (),
        prefetched: Iterable[str],
        share: tuple[int, int] = (0, 1),
    ) -> Kernel:
        layout = self._plan.layout
        prefetched = self._present(set(prefetched) - {"gate"}) if self._prefetches else ()
        signature = self._signature(["mask", *tensors, *prefetched])._replace(
            family=layout.family,
            mask_per_row="mask" in self._plan.dtypes and layout.mask_per_row,
            mask_repeats=layout.mask_repeats,
            prefetched=prefetched,
            share=share if prefetched else (0, 1),
        )
        if self.streams and (layout.family == "planar" or self._streams_interleaved(signature)):
            signature = signature._replace(streamed=self._present(streamed))
        return Kernel(stage, signature, options)

    def _streams_interleaved(self, signature: Signature) -> bool:
        """Whether streaming pays for interleaved rows.

        A vector that fills only half of a cache line can be streamed only if the rows are taken one
        at a time. Each row then loads the coefficients anew, which pays only while the sweep waits
        for memory: without sums, and with an activation of a comparison or two. That has been
        measured only with AVX2, so other targets keep their blocks of rows.
        """
        plan, target = self._plan, settings.target()
        if signature.fills_lines(target):
            return True
        is_light = not self.reduces and (plan.activation is None or plan.activation.only_selects)
        if not is_light or target.register_bytes != 32:
            return False
        row_bytes = self.tiles.slab_channels * plan.layout.inner * plan.dtypes["x"].itemsize
        return bool((row_bytes >= MIN_SINGLE_ROW_BYTES) & (row_bytes % CACHE_LINE == 0))

    def _forward(self) -> list[Kernel]:
        plan = self._plan
        reduce = partial(self._per_tile, moments.reduce, (self._has_float32_sums,), [])
        if plan.step == "moments" or plan.part == "reduce":
            return [reduce(prefetched=["x"]), Kernel(moments.finish, self._signature([]))]
        options = (passes.Rule.of(plan), plan.part == "finish", plan.joins_runs)
        finish = Kernel(forward.finish, self._signature([*PARAMETERS, "count", "counter"]), options)
        apply = partial(
            self._per_tile,
            forward.apply,
            (plan.activation, plan.activates_first),
            ["residual", "y", "z", "gate", *FURTHER],
            streamed=["y", "z"],
            prefetched=["x", "residual"],
        )
        if plan.part == "output":
            return [apply()]
        if "y" not in plan.dtypes:
            return [finish] if plan.mode == "given" else [reduce(prefetched=["x"]), finish]
        if plan.part == "finish" or plan.mode == "given":
            return [finish, apply()]
        return [reduce(prefetched=["x"], share=(0, 2)), finish, apply(share=(1, 2))]

    def _backward(self) -> list[Kernel]:
        plan, jobs = self._plan, passes.sweeps(self._plan)
        # What is updated in place is in cache anyway. What a later sweep reads should stay there,
        # if its slab can. A dx that is known to be dy is left out here, rather than found out by
        # `Frame.may_stream`, so that the other outputs still stream.
        cached = {*plan.accumulate, *["dx"] * plan.is_in_place}
        for job in jobs:
            if job.source in job.written or (
                self.streams and self._slab_bytes <= MAX_CACHED_SLAB_BYTES
            ):
                cached.add(job.source)
        kernels = [
            self._per_tile(
                backward.gradient,
                (job,),
                job.tensors + job.further,
                streamed=set(job.written) - cached,
                prefetched=["x", *passes.Sweep("dy", plan.activation).tensors],
                share=(i, len(jobs)) if plan.part == "whole" else (0, 1),
            )
            for i, job in enumerate(jobs)
        ]
        if plan.part == "finish":
            return [Kernel(backward.resume, self._signature([])), kernels[1]]
        if not jobs or not jobs[0].sums:
            return kernels
        then = "sums" if plan.part == "reduce" else "slope" if len(jobs) > 1 else "nothing"
        added = plan.accumulate.intersection(SUMMED_GRADIENTS)
        options = then, added, saved_fields(plan.options), plan.joins_runs
        finish = Kernel(backward.finish, self._signature(SUMMED_GRADIENTS), options)
        return [kernels[0], finish, *(kernels[1:] if then == "slope" else ())]
