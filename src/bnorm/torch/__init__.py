"""bnorm for PyTorch: `convert(model)`, or the function and layers that it is made of."""

from bnorm.torch.conversion import convert, revert
from bnorm.torch.foreign import register
from bnorm.torch.functional import batch_norm
from bnorm.torch.fused import Fused
from bnorm.torch.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d
from bnorm.torch.reporting import report

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Fused",
    "batch_norm",
    "convert",
    "register",
    "report",
    "revert",
]
