"""A plan made ready to launch on one device's tensors."""

import functools
from types import NoneType

from bnorm.backends.triton.kernel import is_interpreted
from bnorm.backends.triton.launches import Launches
from bnorm.backends.triton.stages import Stages
from bnorm.core import sizes
from bnorm.core.dtypes import FLOAT64, compute_dtype
from bnorm.core.plan import Host, Plan, Runner


class TritonProgram:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.stages = Stages(plan)

    def bind(self, host: Host) -> Runner:
        plan, stages = self._plan, self.stages
        launches = Launches(plan, stages, host.device)
        numbers = [n for each in stages.launches for n in (each.programs, *each.sizes.values())]
        assert host.allocator is not None
        wanted = (stages.scratch, compute_dtype(plan.dtypes["x"])), (stages.run_records, FLOAT64)
        allocators = [host.allocator(n, dtype) if n else NoneType for n, dtype in wanted]
        return sizes.later(
            functools.partial, launches.run, plan.layout, *allocators, sizes.packed(numbers)
        )

    def describe(self) -> dict[str, str]:
        tiles, form, dtype = self.stages.tiles, self.stages.tiles.form, self._plan.dtypes["x"]
        where = "in Triton's interpreter" if is_interpreted() else "in Triton"
        scratch = self.stages.scratch * compute_dtype(dtype).itemsize
        return {
            "kernel": f"{form.family} {where}, blocks of {form.block[0]} x {form.block[1]} on "
            f"{form.warps} warps, {form.vector * dtype.itemsize}-byte accesses, "
            f"{64 if form.wide else 32}-bit offsets",
            "stages": " -> ".join(launch.kernel.name for launch in self.stages.launches),
            "tiles": f"{tiles.slabs} x {tiles.parts} (slabs x parts), "
            f"each of up to {tiles.run} blocks",
            "scratch": f"{scratch + self.stages.run_records * FLOAT64.itemsize} bytes",
        }
