"""The GPU back end: kernels generated as Triton source. Its operands are PyTorch's tensors."""

from bnorm.backends.triton.program import TritonProgram
from bnorm.backends.triton.regions import RegionProgram
from bnorm.core.plan import Plan
from bnorm.core.region import Region

__all__ = ["prepare"]


def prepare(plan: Plan | Region) -> TritonProgram | RegionProgram:
    return RegionProgram(plan) if isinstance(plan, Region) else TritonProgram(plan)
