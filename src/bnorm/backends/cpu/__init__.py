"""The CPU back end: vector code generated with llvmlite, run as tiles on several threads."""

from bnorm.backends.cpu.program import CpuProgram
from bnorm.backends.cpu.regions import RegionProgram
from bnorm.backends.cpu.runtime import parallel_for, pool
from bnorm.backends.cpu.settings import most_intensity
from bnorm.core.plan import Plan
from bnorm.core.region import Region

__all__ = ["executor", "most_intensity", "prepare"]


def executor(threads: int, loop: int) -> int:
    return parallel_for.executor(loop) if loop else pool.executor(threads)


def prepare(plan: Plan | Region) -> CpuProgram | RegionProgram:
    return RegionProgram(plan) if isinstance(plan, Region) else CpuProgram(plan)
