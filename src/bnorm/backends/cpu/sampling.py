"""Estimates how long a program takes, by timing a sample of its tiles.

The sample runs the program's own kernels on the caller's inputs, and writes to arrays of its own.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bnorm.backends import thread_limit
from bnorm.backends.cpu import sequence
from bnorm.backends.cpu.program import CpuProgram
from bnorm.backends.cpu.runtime import job
from bnorm.core.dtypes import Array
from bnorm.core.layout import Axis, dense_strides, memory_order
from bnorm.core.plan import OPERANDS
from bnorm.utilities.system import PAGE

# A tensor below this size is timed whole, since a sample would time little but its own start.
SAMPLE_FROM_BYTES = 4 << 20
# Jobs that are timed whole are repeated for about this many bytes, to hide the cost of a call.
REPEAT_BYTES = 64 << 10

# Each sample lies elsewhere in its tensors, where the last has left nothing in the cache.
_places = (i * 0.618034 % 1 for i in itertools.count())


class _Window(NamedTuple):
    """The part of a layout that a sample covers: the first `size` steps along `axis`, one step
    along each axis in `single`, and all of the other axes."""

    axis: int
    size: int
    single: Sequence[int] = ()


def _timed(jobs: sequence.Jobs) -> float:
    start = time.perf_counter()
    jobs.run()
    return time.perf_counter() - start


def _resident(size: int, like: Array) -> Array:
    """Bytes for `size` elements, with their pages mapped, at the same place in a page as `like`."""
    memory = np.empty(size * like.itemsize + PAGE, np.uint8)
    memory[::PAGE] = 0
    return memory[(like.ctypes.data - memory.ctypes.data) % PAGE :]


class _Sampler:
    def __init__(self, program: CpuProgram, operands: list[Any], written: Sequence[int]) -> None:
        self._program, self._layout = program, (layout := program.plan.layout)
        self._slots = [OPERANDS[program.plan.step].index(name) for name in layout.operands]
        self._written = written
        self._operands = [
            o.copy() if slot in written and slot not in self._slots else o
            for slot, o in enumerate(operands)
        ]
        schedule = program.schedule(thread_limit.threads)
        self.header, self._tiles = schedule.header._replace(closing_slabs=0), schedule.tiles
        self._scratch = np.zeros(schedule.scratch_bytes, np.uint8)
        steps = (int(not layout.is_per_row(name)) for name in layout.operands)
        self._axes = [*layout.groups, layout.span, *layout.rows, Axis(layout.inner, tuple(steps))]
        self._span = len(layout.groups)

    def slabs(self, count: int) -> _Window:
        tiles = self._tiles
        if count <= tiles.slabs_per_group:
            return _Window(self._span, count * tiles.slab_channels, range(self._span))
        return _Window(0, math.ceil(count * self._axes[0].size / tiles.slabs))

    def parts(self, count: int) -> _Window:
        tiles, layout, inner = self._tiles, self._layout, len(self._axes) - 1
        if count < tiles.pieces and tiles.part_rows == 1:
            return _Window(inner, count * tiles.piece, range(self._span + 1, inner))
        rows = -(-count // tiles.pieces) * tiles.part_rows
        return _Window(self._span + 1, -(-rows * layout.rows[0].size // layout.row_count))

    def _place_operands(self, window: _Window, used: set[str]) -> tuple[list[Any], list[Axis]]:
        """Returns the operands for a sample, and the axes with their strides. Inputs start at some
        place along the window's axis, and outputs are new arrays of the window's size."""
        sizes = [1 if i in window.single else axis.size for i, axis in enumerate(self._axes)]
        room = max(sizes[window.axis] - window.size, 0)
        sizes[window.axis] -= room
        # A multiple of a vector keeps the alignment of the real run.
        start = int(next(_places) * room) & (-64 if room > 1024 else -1)
        operands, strides = list(self._operands), []
        for i, (name, slot) in enumerate(zip(self._layout.operands, self._slots, strict=True)):
            array, own = operands[slot], tuple(axis.strides[i] for axis in self._axes)
            if slot not in self._written:
                operands[slot] = array.ctypes.data + start * own[window.axis] * array.itemsize
            elif name in used:
                own = dense_strides(tuple(sizes), memory_order(tuple(sizes), own))
                operands[slot] = _resident(math.prod(sizes), array)
            strides.append(own)
        along = zip(self._axes, zip(*strides, strict=True), strict=True)
        return operands, [Axis(axis.size, steps) for axis, steps in along]

    def run(self, header: job.JobHeader, stages: dict[int, int], window: _Window | None) -> float:
        """Returns the seconds that `stages` take, which maps a stage's index to its part count."""
        program, operands, layout = self._program, self._operands, self._layout
        if window is not None:
            kernels = (program.stages.kernels[i] for i in stages)
            used = {name for kernel in kernels for name, _ in kernel.signature.dtypes}
            operands, axes = self._place_operands(window, used)
            span = self._span
            layout = dataclasses.replace(
                layout, groups=tuple(axes[:span]), span=axes[span], rows=tuple(axes[span + 1 : -1])
            )

        def jobs(slabs: int, most_parts: int) -> sequence.Jobs:
            chosen = [
                program.job_stages[i]._replace(parts=min(n, most_parts)) for i, n in stages.items()
            ]
            table = program.table(
                header._replace(slabs=slabs, stages=len(chosen)), chosen, layout, self._tiles
            )
            return sequence.Jobs([(table, operands)], self._scratch, header.threads)

        # One tile first: it wakes the workers and loads the code, as a real run does only once.
        sample, first = jobs(header.slabs, max(stages.values())), jobs(1, 1)
        first.run()
        return _timed(sample)


def _time_whole(program: CpuProgram, operands: list[Any], written: Sequence[int]) -> float:
    """Times the whole program, and then restores the operands that it has written."""
    kept = [(operands[slot], operands[slot].copy()) for slot in written]
    repeats = min(REPEAT_BYTES // max(program.stages.bytes, 1), 16) + 1
    schedule = program.schedule(thread_limit.threads)
    scratch = np.empty(schedule.scratch_bytes, np.uint8)
    jobs = sequence.Jobs([(schedule.table, operands)] * repeats, scratch, schedule.header.threads)
    try:
        return min(_timed(jobs) for _ in range(3)) / repeats
    finally:
        for array, values in kept:
            array[...] = values


def _sample_size(total: int, share: float, multiple: int) -> int:
    return min(max(round(total * share / multiple), 1) * multiple, total)


def seconds(
    program: CpuProgram, operands: list[Any], written: Sequence[int], share: float
) -> float:
    """Estimates the time of one run of the program, from about that `share` of its tiles.

    `written` are the positions of the operands that the program writes.
    """
    if program.stages.bytes < SAMPLE_FROM_BYTES:
        return _time_whole(program, operands, written)
    sampler = _Sampler(program, operands, written)
    # A closing stage touches no tensor, and is left out.
    header = sampler.header
    stages = {i: stage.parts for i, stage in enumerate(program.job_stages[: header.stages])}
    threads, parts = header.threads, program.stages.tiles.parts
    if header.by_slab and (parts == 1 or header.slabs * share * 2 >= threads):
        phases = [stages]
    else:
        header, phases = header._replace(by_slab=False), [{i: n} for i, n in stages.items()]

    def phase_seconds(phase: dict[int, int]) -> float:
        if all(program.stages.kernels[i].signature.family is None for i in phase):
            return sampler.run(header, phase, None)
        if header.by_slab or header.slabs > parts:
            n = _sample_size(header.slabs, share, threads if header.by_slab else 1)
            return sampler.run(header._replace(slabs=n), phase, sampler.slabs(n)) * header.slabs / n
        n = _sample_size(parts, share, threads // math.gcd(threads, header.slabs))
        return sampler.run(header, dict.fromkeys(phase, n), sampler.parts(n)) * parts / n

    return sum(map(phase_seconds, phases))
