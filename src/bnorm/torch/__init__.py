"""bnorm for PyTorch: `convert(model)`, or the function and layers that it is made of."""

from bnorm.torch.dispatch.functional import batch_norm
from bnorm.torch.dispatch.memory import release_memory
from bnorm.torch.dispatch.recomputation import recompute
from bnorm.torch.nn.foreign import register
from bnorm.torch.nn.fused import Fused
from bnorm.torch.nn.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from bnorm.torch.switch import disabled
from bnorm.torch.tools.comparison import compare
from bnorm.torch.tools.conversion import convert, revert
from bnorm.torch.tools.folding import fold
from bnorm.torch.tools.freezing import freeze, unfreeze
from bnorm.torch.tools.masking import mask
from bnorm.torch.tools.recalibration import recalibrate
from bnorm.torch.tools.reporting import report
from bnorm.torch.tools.updating import pause_updates, pool_updates

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Fused",
    "SyncBatchNorm",
    "batch_norm",
    "compare",
    "convert",
    "disabled",
    "fold",
    "freeze",
    "mask",
    "pause_updates",
    "pool_updates",
    "recalibrate",
    "recompute",
    "register",
    "release_memory",
    "report",
    "revert",
    "unfreeze",
]
