"""A plan made ready to run: its compiled kernels, and how threads share its tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bnorm.backends.cpu import runtime, settings, tiling
from bnorm.backends.cpu.kernels import columns, geometry
from bnorm.backends.cpu.kernels.frame import RECORD_FIELDS
from bnorm.backends.cpu.runtime import job, pool
from bnorm.backends.cpu.stages import Stages
from bnorm.backends.cpu.vector import CACHE_LINE
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.layout import Layout
from bnorm.core.plan import Plan

# Less than this takes a thread no longer than it takes to wake one.
MIN_ELEMENTS_PER_THREAD = 32 << 10
# What is done once for each channel takes about as long as this many elements.
CHANNEL_ELEMENTS = 32


class Schedule(NamedTuple):
    header: job.Header
    table: Array
    scratch_bytes: int
    address: int
    """Of the table."""
    tiles: tiling.Tiling


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE


class CpuProgram:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._target = settings.target()
        self.stages = Stages(plan)
        self._code = [kernel.compile(self._target) for kernel in self.stages.kernels]
        tiles = self.stages.tiles
        self.job_stages = [
            job.Stage(code.addresses["stage"], tiles.parts if k.signature.family else tiles.merges)
            for k, code in zip(self.stages.kernels, self._code, strict=True)
        ]
        self._launch = runtime.launcher()
        self._schedules: dict[int, Schedule] = {}

    def _columns(self, tiles: tiling.Tiling) -> int:
        layout = self.plan.layout
        return tiles.slab_channels * (1 if layout.family == "planar" else layout.inner * tiles.fold)

    def _table_bytes(self, tiles: tiling.Tiling) -> int:
        spare = tiling.line_elements(self.plan.dtypes["x"])
        return _whole_lines((self._columns(tiles) + spare) * FLOAT64.itemsize)

    def table(
        self, header: job.Header, stages: list[job.Stage], layout: Layout, tiles: tiling.Tiling
    ) -> Array:
        given = geometry.Settings(self._table_bytes(tiles), self.stages.samples, self.plan.records)
        return np.array(job.table(header, stages, geometry.table(layout, tiles, given)), np.int64)

    def schedule(self, allowed: int) -> Schedule:
        return self._schedules.get(allowed) or self._schedule(allowed)

    def _schedule(self, allowed: int) -> Schedule:
        layout, stages = self.plan.layout, self.stages
        work = layout.channels * (layout.row_count * layout.inner + CHANNEL_ELEMENTS)
        wanted = max(1, min(allowed, work // MIN_ELEMENTS_PER_THREAD))
        tiles = tiling.for_threads(stages.tiles, layout, self.plan.dtypes["x"], wanted)
        threads = max(1, min(wanted, tiles.slabs * tiles.parts))
        even = tiling.imbalance(tiles.slabs, threads) <= tiling.MAX_IMBALANCE
        records = max(tiles.parts, 1) * RECORD_FIELDS if stages.reduces else 0
        header = job.Header(
            threads=threads,
            by_slab=tiles.parts <= 1 or (even and stages.reduces),
            slabs=tiles.slabs,
            stages=len(stages.kernels),
            shared_bytes=_whole_lines(records * layout.channels * FLOAT64.itemsize),
            local_bytes=columns.TABLES * self._table_bytes(tiles),
        )
        table = self.table(header, self.job_stages, layout, tiles)
        schedule = self._schedules[allowed] = Schedule(
            header, table, job.scratch_bytes(header), table.ctypes.data, tiles
        )
        return schedule

    def run(
        self, operands: list[Any], threads: int = 0, executor: Callable[[int], int] = pool.executor
    ) -> None:
        """An array may be given by its address. `executor` gives one for a number of threads."""
        allowed = threads or settings.threads
        header, _, scratch_bytes, table, _ = self._schedules.get(allowed) or self._schedule(allowed)
        self._launch(
            executor(header.threads) if header.threads > 1 else 0, table, scratch_bytes, *operands
        )

    def describe(self) -> dict[str, str]:
        layout = self.plan.layout
        schedule = self.schedule(settings.threads)
        header, scratch_bytes, tiles = schedule.header, schedule.scratch_bytes, schedule.tiles
        row = f"{tiles.piece} elements"
        if layout.family == "interleaved":
            row = f"{self._columns(tiles)} columns"
            row += f", {layout.inner} to a channel" * (layout.inner > 1)
            row += f", {tiles.fold} rows joined" * (tiles.fold > 1)
        lanes = max(
            (k.signature.lanes(self._target) for k in self.stages.kernels if k.signature.family),
            default=0,
        )
        return {
            "kernel": f"{layout.family} on {self._target.name}, {lanes} lanes over rows of {row}",
            "stages": " -> ".join(kernel.stage.__name__ for kernel in self.stages.kernels)
            + (", slab by slab" if header.by_slab else ", each over the whole tensor"),
            "tiles": f"{tiles.slabs} x {tiles.parts} (slabs x parts), "
            f"each {tiles.slab_channels} x {tiles.part_rows} (channels x rows)",
            "threads": f"{header.threads} of {settings.threads} allowed",
            "stores": "streaming where aligned" if self.stages.streams else "cached",
            "scratch": f"{scratch_bytes} bytes",
        }
