"""Counts what the GPU kernels' machine code holds for sm_90, beside `torch.compile`'s.

    python -m benchmarks.gpu.counts > docs/results-gpu-code.md

It needs Triton but no GPU, and takes a few minutes.
"""

import math
import statistics
from typing import NamedTuple

import torch
import triton
from rich.console import Console
from rich.progress import track
from triton.backends.compiler import GPUTarget

from benchmarks.gpu import inductor
from benchmarks.gpu.machine_code import disassemble
from benchmarks.plans import plan
from bnorm import activations
from bnorm.backends.triton.slabs import WARP
from bnorm.backends.triton.stages import Launch, Stages
from bnorm.bench.report import markdown_table
from bnorm.bench.tables import Table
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

_METHOD = """\
These are counts and not times: no GPU ran. `python -m benchmarks.gpu.counts` compiles a training
step of norm + ReLU for sm_90 with Triton {triton}, disassembles it with Triton's `cuobjdump`, and
multiplies each loop's body by its trips. Pairs are forward / backward. Fewer is better throughout.

- Instructions are those of all threads of all launches, with idle lanes and each tile's start and
  end. They take the first pivot to be near enough; one that is not costs its tile another sweep.
- A pass is x's size in bytes, read or written, whether a cache or memory serves it.
- The float64 instructions are those that one thread executes in the kernel that has the most.
- `torch.compile`'s kernels are Inductor's from torch {torch}, written for an H100's properties and
  the step alone. Where it would time several launch configurations, the one with the fewest
  instructions counts. It keeps the ReLU's mask in bytes, which adds to its passes."""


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


def _pair(values: list[float], digits: int) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in values)


def _rows(shape: tuple[int, ...], last: bool, dtype_name: str) -> tuple[list[str], list[str]]:
    """One for each of the two tables."""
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
    case = f"{'x'.join(map(str, shape))} {'interleaved' if last else 'planar'} {dtype_name}"
    every = ours[0] + ours[1]
    alone = [
        _pair([count / elements for count in instructions], 1),
        _pair([max(kernel.float64_instructions for kernel in kernels) for kernels in ours], 0),
        f"{max(k.registers for k in every)} of {max(k.allowed_registers for k in every)}",
        str(sum(kernel.spilled_bytes for kernel in every)),
    ]
    compared = [
        _pair([*map(len, ours)], 0),
        _pair([counts.launches for counts in theirs], 0),
        _pair(passes, 2),
        _pair([counts.bytes_moved / size for counts in theirs], 2),
        _pair([count / size for count in instructions], 1),
        _pair([counts.instructions / size for counts in theirs], 1),
    ]
    return [case, *alone], [case, *compared]


def main() -> None:
    cases = [(shape, last, dtype) for shape, last in CASES for dtype in DTYPES]
    rows = [_rows(*case) for case in track(cases, "compiling", console=Console(stderr=True))]
    own = ["instructions per element", "float64 instructions", "registers", "spilled bytes"]
    units = ("launches", "passes", "instructions per byte of x")
    compared = [f"{unit}, {name}" for unit in units for name in ("bnorm", "compile")]
    parts = [
        "# The GPU kernels' machine code",
        _METHOD.format(triton=triton.__version__, torch=torch.__version__),
        markdown_table(Table("bnorm's kernels", ["case", *own], [row for row, _ in rows])),
        markdown_table(Table("Beside torch.compile", ["case", *compared], [r for _, r in rows])),
    ]
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
