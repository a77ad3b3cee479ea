"""Compiles kernels for a GPU that need not be there, and prints what the compilers made of them.

    python -m support.gpu_compiler sm_90 [all]

The interpreter replaces Triton's own functions, so this runs in a process of its own. Without
`all` the dtypes take turns, and so do the two other targets beside sm_90.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from bnorm import activations
from bnorm.backends.triton.stages import Stages
from bnorm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from support.plans import every_primitive, plan

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = [BFLOAT16, FLOAT32, FLOAT16, FLOAT64]
RELU, EVERY = activations.relu(), activations.trace(every_primitive)
# The shape, whether the channels are last, and the options.
CALLS = [
    ((128, 256, 56, 56), False, {"activation": RELU, "residual": True}),
    ((128, 256, 56, 56), True, {"activation": RELU}),
    ((128, 1024, 16, 16), False, {"activation": activations.gelu(), "mask": True}),
    ((128, 64, 7, 7), False, {"activation": RELU}),
    ((4, 64, 8, 8), False, {"activation": EVERY, "mode": "online"}),
    ((64, 512), True, {"activation": activations.silu()}),
    ((256, 512), True, {"mask": True}),
    ((2**14, 3, 224, 224), True, {}),
]


def kernels(every_dtype):
    found = {}
    for turn, (shape, last, options) in enumerate(CALLS):
        for dtype in DTYPES if every_dtype else [DTYPES[turn % len(DTYPES)]]:
            plans = [plan(step, shape, last, dtype, **options) for step in ("forward", "backward")]
            if turn < 2:
                plans.append(plan("forward", shape, last, dtype, **options | {"mode": "given"}))
            if turn == 0:
                plans += [replace(p, part=part) for p in plans[:2] for part in ("reduce", "finish")]
            launches = itertools.chain.from_iterable(Stages(p).launches for p in plans)
            found |= {
                launch.kernel: f"{launch.kernel.name} {shape} {dtype} {options}"
                for launch in launches
            }
    return found


def _nvidia(ptx, capability):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        name = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(capability).path, "-v", "--fmad=false", f"-arch={name}", "k.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    accesses = re.findall(r"\b(ld|st)\.global(?:\.v(\d))?\.b(\d+)", ptx)
    return {
        "spilled": int(re.search(r"(\d+) bytes spill stores", report)[1]),
        "widest": {
            kind: max(int(n or 1) * int(bits) // 8 for k, n, bits in accesses if k == kind)
            for kind in ("ld", "st")
        },
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
    }


def _amd(assembly):
    def widest(kind):
        counts = re.findall(rf"(?:global|buffer)_{kind}_dword(?:x(\d))?", assembly)
        return max((4 * int(n or 1) for n in counts), default=2)

    return {
        "spilled": int(re.search(r"\.vgpr_spill_count:\s*(\d+)", assembly)[1]),
        "widest": {"ld": widest("load"), "st": widest("store")},
        "atomics": assembly.count("_atomic_"),
    }


def main(name, every_dtype=""):
    target = TARGETS[name]
    turn = slice(None) if every_dtype or name == "sm_90" else slice(name == "sm_80", None, 2)
    for kernel, label in [*kernels(every_dtype).items()][turn]:
        asm, (dtypes, form) = kernel.load(name).compile(target).asm, kernel.signature
        row = _nvidia(asm["ptx"], target.arch) if "ptx" in asm else _amd(asm["amdgcn"])
        row["label"], row["vector"] = label, form.vector * dict(dtypes)["x"].itemsize
        row["stores"] = not {"y", "dx"}.isdisjoint(dict(dtypes))
        print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
