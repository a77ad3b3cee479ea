"""A plan made ready to run: its kernels, its tiles, and how threads share them."""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from bnorm.backends.cpu import runtime, settings, stages, tiling
from bnorm.backends.cpu.kernels import geometry, interleaved
from bnorm.backends.cpu.kernels.frame import RECORD_FIELDS
from bnorm.backends.cpu.runtime import job, pool
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.plan import Plan

# Less than this takes a thread no longer than it takes to wake one.
MIN_BYTES_PER_THREAD = 128 << 10
# Whole slabs are shared out if the busiest thread then has at most this much more than its share.
MAX_IMBALANCE = 1.1
# An output this large will not be in cache when the next operation reads it, so it is stored
# without first being read into the cache.
STREAM_FROM_BYTES = 20 << 20
SAMPLES = 16
BLOCK_ROWS = 8
AHEAD = 0


class _Schedule(NamedTuple):
    header: job.Header
    table: Array
    scratch_bytes: int


def _whole_lines(size: int) -> int:
    return size + -size % job.CACHE_LINE


class CpuProgram:
    def __init__(self, plan: Plan) -> None:
        layout, dtype = plan.layout, plan.dtypes["x"]
        self._plan = plan
        self._target = settings.target()
        self._kernels = stages.kernels(plan)
        self._reduces = plan.mode != "given" or plan.step == "backward"
        self._tiling = tiling.cut(layout, dtype, reduces=self._reduces)
        self._bytes = math.prod(layout.shape) * dtype.itemsize
        columns = self._tiling.slab_channels * layout.inner * self._tiling.fold
        well_placed = stages.uses_float32_runs(plan) or dtype == FLOAT64
        self._settings = geometry.Settings(
            table_bytes=_whole_lines((columns + tiling.lanes(dtype)) * FLOAT64.itemsize)
            * (layout.family == "interleaved"),
            samples=SAMPLES if well_placed else 1,
            block_rows=BLOCK_ROWS,
            stream=self._bytes >= STREAM_FROM_BYTES,
            ahead=AHEAD,
        )
        self._code = [kernel.compile(self._target) for kernel in self._kernels]
        self._launch = runtime.launcher()
        self._schedules: dict[int, _Schedule] = {}

    def _schedule(self, allowed: int) -> _Schedule:
        tiles, channels = self._tiling, self._plan.layout.channels
        most = min(self._bytes // MIN_BYTES_PER_THREAD, tiles.slabs * tiles.parts)
        threads = max(1, min(allowed, most))
        even = math.ceil(tiles.slabs / threads) * threads <= tiles.slabs * MAX_IMBALANCE
        records = (tiles.parts + 1) * RECORD_FIELDS if self._reduces else 0
        header = job.Header(
            threads=threads,
            by_slab=even and self._reduces or tiles.parts <= 1 or tiles.slabs == 1 == threads,
            slabs=tiles.slabs,
            stages=len(self._kernels),
            shared_bytes=_whole_lines(records * channels * FLOAT64.itemsize),
            local_bytes=interleaved.TABLES * self._settings.table_bytes,
        )
        steps = [
            job.Stage(code.addresses["stage"], tiles.parts if kernel.signature.family else 1)
            for kernel, code in zip(self._kernels, self._code, strict=True)
        ]
        words = job.table(header, steps, geometry.table(self._plan.layout, tiles, self._settings))
        schedule = _Schedule(header, np.array(words, np.int64), job.scratch_bytes(header))
        self._schedules[allowed] = schedule
        return schedule

    def run(self, operands: list[Any]) -> None:
        allowed = settings.threads
        header, table, scratch_bytes = self._schedules.get(allowed) or self._schedule(allowed)
        executor = pool.executor(header.threads) if header.threads > 1 else 0
        self._launch(executor, table, np.empty(scratch_bytes, np.uint8), *operands)

    def describe(self) -> dict[str, str]:
        layout, tiles = self._plan.layout, self._tiling
        header, _, scratch_bytes = self._schedule(settings.threads)
        row = f"{tiles.piece} elements"
        if layout.family == "interleaved":
            row = f"{tiles.slab_channels * layout.inner * tiles.fold} columns"
            row += f", {layout.inner} to a channel" * (layout.inner > 1)
            row += f", {tiles.fold} rows joined" * (tiles.fold > 1)
        return {
            "kernel": f"{layout.family} on {self._target.name}, "
            f"{tiling.lanes(self._plan.dtypes['x'])} lanes over rows of {row}",
            "stages": " -> ".join(kernel.stage.__name__ for kernel in self._kernels)
            + (", slab by slab" if header.by_slab else ", each over the whole tensor"),
            "tiles": f"{tiles.slabs * tiles.parts} ({tiles.slabs} slabs x {tiles.parts} parts), "
            f"each {tiles.slab_channels} channels x {tiles.part_rows} rows",
            "threads": f"{header.threads} of {settings.threads} allowed",
            "stores": "streaming where aligned" if self._settings.stream else "cached",
            "scratch": f"{scratch_bytes} bytes",
        }
