"""A plan made ready to run: its compiled kernels, and how threads share its tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from bnorm.backends import thread_limit
from bnorm.backends.cpu import runtime, settings, tiling
from bnorm.backends.cpu.kernels import columns, geometry
from bnorm.backends.cpu.kernels.frame import RECORD_FIELDS
from bnorm.backends.cpu.runtime import job, pool
from bnorm.backends.cpu.stages import Stages
from bnorm.backends.vector import CACHE_LINE
from bnorm.backends.vector.jit import Code
from bnorm.core import sizes
from bnorm.core.dtypes import FLOAT64
from bnorm.core.layout import Layout
from bnorm.core.plan import FURTHER, LENT_FROM_BYTES, Host, Plan, Runner
from bnorm.core.sizes import choose, maximum, minimum
from bnorm.utilities import system

# A thread gets at least this many elements. Fewer take no longer than it takes to wake the thread.
MIN_ELEMENTS_PER_THREAD = 32 << 10
# A thread that a framework lends pays sooner if it is still spinning after the framework's last
# operation. It also holds that operation's result in cache.
MIN_ELEMENTS_PER_LENT_THREAD = 4 << 10
# What is done once for each channel takes about as long as this many elements.
CHANNEL_ELEMENTS = 32


class Schedule(NamedTuple):
    header: job.JobHeader
    table: bytes
    scratch_bytes: int
    tiles: tiling.Tiling


def whole_lines(size: int) -> int:
    return (size + (CACHE_LINE - 1)) & -CACHE_LINE


def thread_count(elements: int, allowed: int, are_lent: bool) -> int:
    least = MIN_ELEMENTS_PER_THREAD
    if are_lent and system.openmp_spins():
        least = min(least, MIN_ELEMENTS_PER_LENT_THREAD)
    return maximum(minimum(allowed, elements // least), 1)


def _with_lent_scratch(
    start: Runner, lend: Callable[[int], Any], scratch_bytes: int, *operands: Any
) -> None:
    start(lend(scratch_bytes), *operands)


def _runner(
    launch: Runner,
    executor: Callable[[int], int],
    lend: Callable[[int], Any] | None,
    code: list[Code],
    threads: int,
    table: bytes,
    scratch_bytes: int,
) -> Runner:
    start = functools.partial(launch, executor(threads) if threads > 1 else 0, table)
    if lend is None or scratch_bytes < LENT_FROM_BYTES:
        bound = functools.partial(start, scratch_bytes)
    else:
        bound = functools.partial(_with_lent_scratch, start, lend, scratch_bytes)
    bound.code = code  # type: ignore[attr-defined]  # The table points into the code.
    return bound


class Job(NamedTuple):
    """Everything that it takes to run some stages, except the operands and an executor."""

    code: list[Code]
    threads: int
    table: bytes
    scratch_bytes: int

    def bind(self, host: Host) -> Runner:
        executor = host.executor or pool.executor
        return sizes.later(_runner, runtime.builtins().launch, executor, host.scratch, *self)


class CpuProgram:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._target = settings.target()
        self.stages = Stages(plan)
        kernels = self.stages.kernels + self.stages.closing
        self._code = [kernel.compile(self._target) for kernel in kernels]
        tiles = self.stages.tiles
        self.job_stages = [
            job.Stage(code.addresses["stage"], tiles.parts if k.signature.family else tiles.merges)
            for k, code in zip(kernels, self._code, strict=True)
        ]

    def _columns(self, tiles: tiling.Tiling) -> int:
        """How many entries a slab needs in each of the tables of `kernels.columns`."""
        layout = self.plan.layout
        return tiles.slab_channels * (1 if layout.family == "planar" else layout.inner * tiles.fold)

    def _table_bytes(self, tiles: tiling.Tiling) -> int:
        spare = tiling.line_elements(self.plan.dtypes["x"])
        return whole_lines((self._columns(tiles) + spare) * FLOAT64.itemsize)

    def table(
        self, header: job.JobHeader, stages: list[job.Stage], layout: Layout, tiles: tiling.Tiling
    ) -> bytes:
        chosen = self.stages.samples, self.stages.float32_sums, self.stages.fetches_slabs
        given = geometry.KernelSettings(self._table_bytes(tiles), *chosen, self.plan.records)
        return sizes.packed(job.table(header, stages, geometry.table(layout, tiles, given)))

    def schedule(self, allowed: int, are_lent: bool = False) -> Schedule:
        """Shares the tiles among up to `allowed` threads, which `are_lent` if a framework's."""
        layout, stages, tiles = self.plan.layout, self.stages, self.stages.tiles
        work = layout.channels * (layout.row_count * layout.inner + CHANNEL_ELEMENTS)
        threads = thread_count(work, allowed, are_lent)
        tiles = tiling.for_threads(tiles, layout, self.plan.dtypes["x"], threads)
        threads = maximum(minimum(threads, tiles.slabs * tiles.parts), 1)
        records = maximum(tiles.parts, 1) * RECORD_FIELDS if stages.reduces else 0
        records += "dleak" in self.plan.dtypes
        has_further = not self.plan.dtypes.keys().isdisjoint(FURTHER)
        tables = columns.TABLES + columns.FURTHER_TABLES * has_further
        header = job.JobHeader(
            threads=threads,
            by_slab=choose(
                tiles.parts <= 1, 1, stages.reduces and tiling.is_balanced(tiles.slabs, threads)
            ),
            slabs=tiles.slabs,
            stages=len(stages.kernels),
            shared_bytes=whole_lines(records * layout.channels * FLOAT64.itemsize),
            local_bytes=tables * self._table_bytes(tiles),
            closing_slabs=tiles.slabs // layout.runs.number
            if layout.runs and stages.closing
            else 0,
            reversed_stage=len(stages.kernels) - 1 or -1,
        )
        table = self.table(header, self.job_stages, layout, tiles)
        return Schedule(header, table, job.scratch_bytes(header), tiles)

    def as_job(self, allowed: int, are_lent: bool = False) -> Job:
        header, table, scratch_bytes, _ = self.schedule(allowed, are_lent)
        return Job(self._code, header.threads, table, scratch_bytes)

    def bind(self, host: Host) -> Runner:
        """Returns the function that runs the plan on arrays, or on their addresses.

        After a fork the program has to be bound again, since the child has none of the workers.
        """
        return self.as_job(host.threads, host.executor is not None).bind(host)

    def describe(self) -> dict[str, str]:
        layout = self.plan.layout
        schedule = self.schedule(thread_limit.threads)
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
        streams = any(kernel.signature.streamed for kernel in self.stages.kernels)
        return {
            "kernel": f"{layout.family} on {self._target.name}, {lanes} lanes over rows of {row}",
            "stages": " -> ".join(kernel.stage.__name__ for kernel in self.stages.kernels)
            + (", slab by slab" if header.by_slab else ", each over the whole tensor")
            + "".join(f"; then {kernel.stage.__name__}" for kernel in self.stages.closing),
            "tiles": f"{tiles.slabs} x {tiles.parts} (slabs x parts), "
            f"each {tiles.slab_channels} x {tiles.part_rows} (channels x rows)",
            "threads": f"{header.threads} of {thread_limit.threads} allowed",
            "stores": "streaming where aligned, unless in place" if streams else "cached",
            "scratch": f"{scratch_bytes} bytes",
        }
