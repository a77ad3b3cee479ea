"""`SyncBatchNorm`."""

from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import collectives
from bnorm.torch.layers import Constructed


class SyncBatchNorm(Constructed):
    """Batch norm over the batches of all ranks, with the arguments of `torch.nn.SyncBatchNorm`.

    It is no subclass of that, which DistributedDataParallel refuses on the CPU. In eval mode, and
    without a process group, it is a plain norm.
    """

    process_group: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """The keyword `options` are those of `BatchNorm2d`."""
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*arguments, **options)
        self.process_group = process_group

    def bnorm_ranks(self) -> tuple[str, int]:
        return collectives.describe(self.process_group)

    def _check_input_dim(self, input: Tensor) -> None:
        if isinstance(self, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            super()._check_input_dim(input)  # type: ignore[no-untyped-call]
        elif input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """`convert(module, sync=...)`, under the name that PyTorch has for it."""
        from bnorm.torch.conversion import convert

        return convert(module, sync=True if process_group is None else process_group)


SyncBatchNorm.__module__ = __package__
