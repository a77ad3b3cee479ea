"""bnorm for PyTorch: `convert(model)`, or the function and layers that it is made of."""

from bnorm.torch.conversion import convert, revert
from bnorm.torch.folding import fold
from bnorm.torch.foreign import register
from bnorm.torch.freezing import freeze, unfreeze
from bnorm.torch.functional import batch_norm
from bnorm.torch.fused import Fused
from bnorm.torch.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d
from bnorm.torch.masking import mask
from bnorm.torch.recalibration import recalibrate
from bnorm.torch.recomputation import recompute
from bnorm.torch.reporting import report
from bnorm.torch.synchronized import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Fused",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "fold",
    "freeze",
    "mask",
    "recalibrate",
    "recompute",
    "register",
    "report",
    "revert",
    "unfreeze",
]
