"""A convolution's plan made ready to run, with the plain norm's passes that it needs."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from bnorm.backends.cpu import settings
from bnorm.backends.cpu.kernels import Kernel
from bnorm.backends.cpu.program import CpuProgram, Job, thread_count, whole_lines
from bnorm.backends.cpu.runtime import job
from bnorm.backends.cpu.stencil import backward, coefficients, correction, forward, frame, tiling
from bnorm.backends.cpu.stencil.frame import CHUNK, Frame, Scratch, Signature
from bnorm.backends.cpu.tiling import is_balanced
from bnorm.backends.vector import CACHE_LINE
from bnorm.backends.vector.target import Target
from bnorm.core import depthwise, passes, sizes
from bnorm.core.depthwise import DepthwisePlan, Window
from bnorm.core.dtypes import FLOAT64, compute_dtype
from bnorm.core.formulas import Moments
from bnorm.core.layout import ceil_div
from bnorm.core.plan import OPERANDS, Host, Runner

_NARROWEST_VECTOR_BYTES = 16
# A convolution does about this many times a norm's work on an element.
_WORK_PER_ELEMENT = 2
_ON_EACH_PART = (forward.convolve, backward.differentiate, correction.correct)
# This picks the plain norm's operands out of the convolution's, which the moments and None follow.
_pick_reduce_operands = operator.itemgetter(
    *(
        frame.OPERANDS["forward"].index(name) if name in ("x", "eps", "moments") else -1
        for name in OPERANDS["forward"]
    )
)


def _lanes(plan: DepthwisePlan, target: Target) -> int:
    """How many channels a vector holds: usually a register's worth, and fewer if x has fewer."""
    itemsize, channels = compute_dtype(plan.dtypes["x"]).itemsize, plan.shape[1]
    lanes = target.register_bytes // itemsize
    # With channels last, two registers visit each cache line once, unless that wastes many lanes.
    wider = min(2 * lanes, CACHE_LINE // itemsize)
    if plan.is_channels_last and (channels >= 2 * wider or channels == wider):
        lanes = wider
    while lanes > channels:
        lanes //= 2
    return lanes if lanes * itemsize >= _NARROWEST_VECTOR_BYTES else 1


def _kernels(plan: DepthwisePlan, lanes: int) -> list[Kernel]:
    def kernel(stage: Callable[..., None], names: tuple[str, ...], *options: Hashable) -> Kernel:
        dtypes = tuple((n, plan.dtypes[n]) for n in ("x", *names) if n in plan.dtypes)
        is_channels_last = plan.is_channels_last and stage in _ON_EACH_PART
        signature = Signature(plan.step, dtypes, is_channels_last, lanes, plan.mode is not None)
        return Kernel(stage, signature, options, Frame)

    if plan.step == "forward":
        rule = plan.mode and passes.Rule(plan.mode, plan.options)
        swept = "y", "kernel_bias", "after_mean"
        return [
            kernel(coefficients.prepare, depthwise.OPERANDS["forward"][2:], rule),
            kernel(forward.convolve, swept, plan.activation, plan.after_activation),
        ]
    is_given, sums = plan.mode != "batch", ("dkernel", "dkernel_bias")
    return [
        kernel(coefficients.prepare, ("kernel",), None),
        kernel(backward.differentiate, ("dy", "dx", *sums), plan.activation, is_given),
        kernel(backward.finish, (*sums, "dweight", "dbias"), is_given),
        *([] if is_given else [kernel(correction.correct, ("dx",))]),
    ]


def _table(start: bytes, windows: tuple[Window, Window], tiles: tiling.Tiling, lanes: int) -> bytes:
    """The job's whole table. After the job's own words in `start` come the tiling, the position of
    each list of `Tables`, and the lists."""
    tables = tiling.tables(windows, tiles)
    scaled = [*(slots * lanes for slots in tables[:4]), *tables[4:]]
    starts = itertools.accumulate(map(len, tables[:-1]), initial=len(tiles) + len(tables))
    return start + sizes.pack(*tiles, *starts) + np.concatenate(scaled, dtype=np.int64).tobytes()


def job_of(plan: DepthwisePlan, allowed: int, are_lent: bool = False) -> Job:
    """The plan as a job on up to `allowed` threads, without the plain norm's "reduce"."""
    is_forward, work = plan.step == "forward", _WORK_PER_ELEMENT * math.prod(plan.shape)
    threads = thread_count(work, allowed, are_lent)
    target, tiles = settings.target(), tiling.cut(plan, threads)
    lanes, scratch = _lanes(plan, target), Scratch.of(tiles)
    kernels = _kernels(plan, lanes)
    code = [kernel.compile(target) for kernel in kernels]
    stages = [
        job.Stage(c.addresses["stage"], tiles.parts if k.stage in _ON_EACH_PART else 1)
        for k, c in zip(kernels, code, strict=True)
    ]
    # A slab of planes is still in cache when its sums are known.
    keeps_slabs = len(stages) == job.MAX_STAGES and not plan.is_channels_last
    shared = scratch.coefficients + (0 if is_forward else tiles.parts * scratch.sums)
    local = CHUNK + scratch.buffer * (forward if is_forward else backward).BUFFERS
    header = job.JobHeader(
        threads=sizes.minimum(threads, tiles.slabs * tiles.parts),
        by_slab=sizes.choose(
            tiles.parts == 1, 1, keeps_slabs and is_balanced(tiles.slabs, threads)
        ),
        slabs=tiles.slabs,
        stages=len(stages),
        shared_bytes=whole_lines(
            shared * ceil_div(tiles.channels, lanes) * lanes * FLOAT64.itemsize
        ),
        local_bytes=whole_lines(local * lanes * compute_dtype(plan.dtypes["x"]).itemsize),
    )
    start = sizes.packed(job.table(header, stages, []))
    table = sizes.later(_table, start, plan.windows, tiles, lanes)
    return Job(code, header.threads, table, job.scratch_bytes(header))


def _with_moments(reduce: Runner, stencil: Runner, size: int, *operands: Any) -> None:
    moments = bytearray(size)
    reduce(*_pick_reduce_operands((*operands, moments, None)))
    stencil(*operands, moments)


def bind(plan: DepthwisePlan, host: Host) -> Runner:
    """Compiles the plan, and returns a function that takes all the operands of the plan's step."""
    stencil = job_of(plan, host.threads, host.executor is not None).bind(host)
    if plan.step == "backward" or plan.mode in (None, "given"):
        return stencil
    reduce = CpuProgram(replace(plan.of_the_norm(), part="reduce")).bind(host)
    size = len(Moments._fields) * plan.shape[1] * FLOAT64.itemsize
    return sizes.later(functools.partial, _with_moments, reduce, stencil, size)
