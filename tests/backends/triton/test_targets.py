"""Every kind of kernel compiles for NVIDIA and AMD, into wide accesses and within its registers."""

import os
from pathlib import Path

from support.engines import run_python

ROOT = Path(__file__).parents[3]


def compiling(code):
    """The interpreter replaces Triton's own functions, so compiling takes another process."""
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.getenv("PYTHONPATH")])]
    changes = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    return run_python(code, env=os.environ | changes)


def test_a_sample_of_the_kernels():
    printed = compiling("from support import gpu_compiler; gpu_compiler.main(['--sample'])")
    assert printed.endswith(" 0 with faults"), printed


def test_a_crash_an_error_and_a_spill_are_findings():
    code = """
        import os, signal
        from support.plans import plan
        from bnorm.backends.triton import registers
        from bnorm.backends.triton.stages import Stages
        from bnorm.core.dtypes import FLOAT32
        from support import gpu_compiler

        registers.USUAL = 24
        kernel = Stages(plan("forward", (64, 64, 56, 56), True, FLOAT32)).launches[0].kernel
        jobs = [
            (lambda: os.kill(os.getpid(), signal.SIGSEGV),),
            (gpu_compiler.faults, kernel, "sm_1"),
            (gpu_compiler.faults, kernel, "sm_90"),
        ]
        found = dict(gpu_compiler.findings(jobs, lambda check, *arguments: check(*arguments)))
        print(*(found[job][0] for job in jobs), sep="\\n")
    """
    crash, error, spill = compiling(code).splitlines()
    assert crash == "ends the process with -11"
    assert error.startswith("does not compile: KeyError")
    assert spill.startswith("spills")
