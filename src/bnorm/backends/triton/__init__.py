"""The GPU back end: kernels generated as Triton source. Its operands are PyTorch's tensors."""

from bnorm.backends.triton.program import TritonProgram as prepare

__all__ = ["prepare"]
