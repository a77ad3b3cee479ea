"""The mask that a `mask` block gives to layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class BlockMask:
    """What a `mask` block was given: a boolean mask, or the length of each sample."""

    values: Tensor
    longest: int | None
    """The greatest of the lengths, 0 if they are on a GPU, or None if `values` is a mask."""
    dim: int
    names: Mapping[int, str] = field(default_factory=dict)
    """The names of the norms that the padding is for, by their ids."""
    is_in_backward: bool = False
    """Whether a backward pass has entered the block, as it does in a checkpointed function."""

    def lined_up(self, x: Tensor, axis: int) -> Tensor:
        """The padding as a boolean mask that broadcasts to `x`, whose channels are on `axis`."""
        values, others = self.values, [a for a in range(x.dim()) if a != axis % x.dim()]
        if values.device != x.device:
            values = values.to(x.device, non_blocking=x.is_cuda)
        if self.longest is None and values.dim() in (1, len(others)):
            axes = others[: values.dim()]
        elif self.longest is None and values.dim() != 2:
            axes = []
        else:
            axes = [others[0], others[self.dim]] if -len(others) < self.dim < len(others) else []
        sizes = [x.shape[a] for a in axes]
        if self.longest is not None:
            if not axes or sizes[0] != len(values) or self.longest > sizes[1]:
                limit = f" of up to {self.longest}" if self.longest else ""
                raise ValueError(
                    f"there are {len(values)} lengths{limit}, but a norm's input "
                    f"has shape {tuple(x.shape)} with its channels on axis {axis}"
                )
            values = torch.arange(sizes[1], device=x.device) < values[:, None]
        elif list(values.shape) != sizes:
            raise ValueError(
                f"the mask has shape {tuple(values.shape)}, but a norm's input has shape "
                f"{tuple(x.shape)} with its channels on axis {axis}"
            )
        return values.reshape([x.shape[a] if a in axes else 1 for a in range(x.dim())])
