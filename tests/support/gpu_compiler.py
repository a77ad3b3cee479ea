"""Compiles kernels for GPUs that need not be there, and prints what is wrong with any of them.

    PYTHONPATH=tests python -m support.gpu_compiler [--sample] [TARGET ...]

It takes every pair of choices that calls can reach, and every layer of a few networks. A sample
takes every single choice once, and lets the targets take turns. Each compile has a process of its
own, so that a compiler's crash is one finding among others.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
from multiprocessing.connection import wait

import triton
from triton.backends.compiler import GPUTarget

from bnorm.backends.triton.stages import Stages
from bnorm.core.dtypes import BFLOAT16, FLOAT32, FLOAT64
from support import gpu_variants
from support.machine_code import float64_instructions, resources
from support.plans import plan

TARGETS = {f"sm_{n}": GPUTarget("cuda", n, 32) for n in (80, 89, 90, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
MOST_FLOAT64_IN_A_FORWARD_KERNEL = 100
# It takes two square roots and three divisions.
MORE_WITH_RENORM = 40
# Every single choice turns up long before all calls have met all options.
SAMPLE_PERIOD = 11


def _atomics(kernel, instructions):
    """Setting the gate's bits is the one use whose result does not depend on the order."""
    sets_bits = kernel.name.startswith("forward") and gpu_variants.choices(kernel)["gate"]
    if any(not (sets_bits and "or" in re.split(r"[._]", name)) for name in instructions):
        yield "uses atomics"


def _nvidia(kernel, asm):
    def widest(kind):
        accesses = re.findall(rf"\b{kind}\.global(?:\.v(\d))?\.b(\d+)", asm["ptx"])
        return max(int(n or 1) * int(bits) // 8 for n, bits in accesses)

    registers, stack = resources(asm["cubin"])
    if registers > kernel.signature.form.registers:
        yield f"takes {registers} registers"
    # The derivative of a function with every primitive in it outgrows any register file.
    if stack and gpu_variants.choices(kernel)["activation"] != "custom":
        yield f"spills {stack} bytes"
    yield from _atomics(kernel, re.findall(r"\b(?:atom|red)\.\S+", asm["ptx"]))
    yield from _narrow_accesses(kernel, widest("ld"), widest("st"), 32)
    # Ranks exchange their moments in float64, so merging those counts as float64 work too.
    from_ranks = kernel.name == "forward_finish" and kernel.options[-1]
    in_float32 = dict(kernel.signature.dtypes)["x"] != FLOAT64 and not from_ranks
    if in_float32 and not kernel.name.startswith("backward") and "sm_90" in asm["ptx"]:
        count = float64_instructions(asm["cubin"])
        more = MORE_WITH_RENORM * gpu_variants.choices(kernel)["renorm"]
        if count > MOST_FLOAT64_IN_A_FORWARD_KERNEL + more:
            yield f"holds {count} float64 instructions"


def _amd(kernel, asm):
    def widest(kind):
        counts = re.findall(rf"(?:global|buffer)_{kind}_dword(?:x(\d))?", asm["amdgcn"])
        return max((4 * int(n or 1) for n in counts), default=2)

    if spilled := int(re.search(r"\.vgpr_spill_count:\s*(\d+)", asm["amdgcn"])[1]):
        yield f"spills {spilled} registers"
    yield from _atomics(kernel, re.findall(r"\w+_atomic_\w+", asm["amdgcn"]))
    yield from _narrow_accesses(kernel, widest("load"), widest("store"), 64)


def _narrow_accesses(kernel, load, store, lanes):
    dtypes, form = dict(kernel.signature.dtypes), kernel.signature.form
    wanted = min(form.vector, form.block[0] * form.block[1] // lanes) * dtypes["x"].itemsize
    if form.vector > 1 and load < wanted:
        yield f"loads {load} bytes at a time"
    if store < wanted and not dtypes.keys().isdisjoint({"y", "dx"}):
        yield f"stores {store} bytes at a time"


def faults(kernel, target):
    asm = kernel.load("any device").compile(TARGETS[target]).asm
    return [*(_nvidia if "ptx" in asm else _amd)(kernel, asm)]


def _in_a_child(check, job, pipe):
    try:
        pipe.send(check(*job))
    except Exception as error:
        pipe.send([f"does not compile: {error!r:.400}"])


def findings(jobs, check=faults):
    """Each job with what is wrong with it, in the order that they finish."""
    context, running, waiting = multiprocessing.get_context("fork"), {}, iter(jobs)
    while True:
        for job in itertools.islice(waiting, len(os.sched_getaffinity(0)) - len(running)):
            ours, theirs = context.Pipe(duplex=False)
            child = context.Process(target=_in_a_child, args=(check, job, theirs))
            child.start()
            theirs.close()
            running[ours] = job, child
        if not running:
            return
        for pipe in wait(running):
            job, child = running.pop(pipe)
            child.join()
            yield (
                job,
                [f"ends the process with {child.exitcode}"] if child.exitcode else pipe.recv(),
            )


def _once_crashed():
    """LLVM's vectorizer ended the process on the sums of these, for sm_89 and sm_90."""
    plans = (plan("backward", (128, 256, 56, 56), False, dtype) for dtype in (FLOAT32, BFLOAT16))
    return [Stages(p).launches[0].kernel for p in plans]


def _listed(sample):
    """How many kernels were found that calls can reach, and those to compile."""
    reachable = gpu_variants.reachable(SAMPLE_PERIOD if sample else 1)
    if sample:
        return len(reachable), gpu_variants.covering(reachable, 1)
    return len(reachable), gpu_variants.covering(reachable, 2, gpu_variants.of_networks())


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    arguments = parser.parse_args(words)
    targets = arguments.targets or [*TARGETS]
    # Listing takes much memory and PyTorch's threads, which every child would otherwise inherit.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        reachable, kernels = pool.apply(_listed, [arguments.sample])
    in_turns, on_all = zip(kernels, itertools.cycle(targets)), itertools.product(kernels, targets)
    jobs = [*(in_turns if arguments.sample else on_all)]
    jobs += itertools.product(_once_crashed(), targets)
    # Triton hashes its own library once in a process, which the children need not repeat.
    triton.runtime.cache.triton_key()
    wrong = 0
    for (kernel, target), found in findings(jobs):
        wrong += bool(found)
        if found:
            print(target, *gpu_variants.choices(kernel).values(), "-", ", ".join(found), flush=True)
    print(
        f"Triton {triton.__version__}, {', '.join(targets)}: {len(jobs)} compiles "
        f"from {reachable} reachable kernels, {wrong} with faults"
    )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
