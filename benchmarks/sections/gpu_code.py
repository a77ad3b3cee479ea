"""Counts what the GPU kernels' machine code holds for sm_90, beside `torch.compile`'s.

It needs Triton but no GPU, and takes a few minutes.

A step of norm and ReLU is compiled and disassembled, and each loop's body is multiplied by its
trips. Instructions are those of all threads, with idle lanes, and take the first pivot to be near
enough. A pass is x's size, read or written. Inductor's kernels are written for an H100, and its
configuration with the fewest instructions counts; it keeps ReLU's mask in bytes, which adds to its
passes. The JSON has each count for forward and for backward.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import inductor
from benchmarks.gpu.machine_code import disassemble
from benchmarks.plans import plan
from benchmarks.sections import Trial
from bnorm import activations
from bnorm.backends.triton.slabs import WARP
from bnorm.backends.triton.stages import Launch, Stages
from bnorm.bench.figures import Row
from bnorm.core.dtypes import BFLOAT16, FLOAT32, DType
from bnorm.core.layout import ceil_div

SM_90 = GPUTarget("cuda", 90, WARP)
DTYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16}
# Each shape, and whether its channels lie last in memory.
CASES = [
    ((128, 256, 56, 56), False),
    ((128, 256, 35, 35), False),
    ((256, 1024, 14, 14), False),
    ((256, 2048, 7, 7), False),
    ((32, 512, 14, 14), False),
    ((128, 256, 56, 56), True),
    ((256, 2048, 7, 7), True),
    ((512, 1024), True),
]


class KernelCounts(NamedTuple):
    instructions: float
    """Summed over all threads."""
    float64_instructions: float
    """Those of the busiest thread."""
    passes: float
    registers: int
    allowed_registers: int
    spilled_bytes: int


def _walks(launch: Launch) -> list[list[int]]:
    """For each loop of one sweep, how many trips each part of a slab makes."""
    form, sizes = launch.kernel.signature.form, launch.sizes
    if "records" in sizes:
        return [[ceil_div(sizes["records"], form.block[0])]]

    def trips(kind: str) -> list[int]:
        each = sizes[f"{kind}_in_a_tile"]
        left = (max(sizes[kind] - part * each, 0) for part in range(sizes["parts"]))
        return [ceil_div(min(steps, each), form.block[0]) for steps in left]

    has_edges = form.family == "planar" and form.vector > 1
    return [trips("steps"), *[trips("edge_steps")] * has_edges]


def _count(launch: Launch, dtype: DType) -> KernelCounts:
    form, walks = launch.kernel.signature.form, _walks(launch)
    code = disassemble(launch.kernel.load("any device").compile(SM_90).asm["cubin"])
    sweeps = 2 if launch.kernel.name.endswith("whole") else 1
    threads = form.warps * WARP
    share = math.prod(form.block) // threads * dtype.itemsize
    moved = [
        sum(i.global_bytes("LDG") + i.global_bytes("STG") for i in body) / share
        for body in code.loops[:: len(walks)]
        if "records" not in launch.sizes
    ]
    if any(tensors not in (1, 2, 3) for tensors in moved):
        raise RuntimeError(f"a loop of {launch.kernel.name} was unrolled, so its trips are unknown")
    return KernelCounts(
        launch.programs * threads * code.executed([*map(statistics.mean, walks)] * sweeps),
        code.executed([*map(max, walks)] * sweeps, only_float64=True),
        sum(moved),
        code.registers,
        form.registers,
        code.stack_bytes,
    )


def _measure(shape: tuple[int, ...], last: bool, dtype_name: str, rounds: int) -> Row:
    """Each list holds the count for forward, and that for backward."""
    dtype, elements = DTYPES[dtype_name], math.prod(shape)
    size = elements * dtype.itemsize
    plans = (
        plan(s, shape, last, dtype, activation=activations.relu()) for s in ("forward", "backward")
    )
    stages = [*map(Stages, plans)]
    ours = [[_count(launch, dtype) for launch in each.launches] for each in stages]
    instructions = [sum(kernel.instructions for kernel in kernels) for kernels in ours]
    # The scratch is written once and read once.
    passes = [
        sum(kernel.passes for kernel in kernels) + 2 * 4 * each.scratch / size
        for kernels, each in zip(ours, stages, strict=True)
    ]
    theirs = inductor.step_counts(shape, last, getattr(torch, dtype_name))
    every = ours[0] + ours[1]
    return {
        "bnorm": {
            "launches": [*map(len, ours)],
            "passes": passes,
            "instructions per byte": [count / size for count in instructions],
            "instructions per element": [count / elements for count in instructions],
            "float64 instructions": [max(k.float64_instructions for k in own) for own in ours],
            "registers": max(kernel.registers for kernel in every),
            "allowed registers": max(kernel.allowed_registers for kernel in every),
            "spilled bytes": sum(kernel.spilled_bytes for kernel in every),
        },
        "compile": {
            "launches": [counts.launches for counts in theirs],
            "passes": [counts.bytes_moved / size for counts in theirs],
            "instructions per byte": [counts.instructions / size for counts in theirs],
        },
    }


def trials() -> Iterator[Trial]:
    for shape, last in CASES:
        case = f"{'x'.join(map(str, shape))} {'interleaved' if last else 'planar'}"
        for dtype in DTYPES:
            yield Trial(dtype, case, functools.partial(_measure, shape, last, dtype))
