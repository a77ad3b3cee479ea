"""The masks that `mask` blocks give to layers, and how a recomputed layer finds its own again."""

import math
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.torch import compat, context

# A backward pass can come this many blocks after its forward pass, as in a pipeline.
REMEMBERED_BLOCKS = 256


class Padding(NamedTuple):
    """A boolean mask, or lengths."""

    values: Tensor
    longest: int | None
    """Of lengths."""
    dim: int

    def lined_up(self, x: Tensor, axis: int) -> Tensor:
        values, others = (
            self.values.to(x.device),
            [a for a in range(x.dim()) if a != axis % x.dim()],
        )
        if self.longest is None and values.dim() in (1, len(others)):
            axes = others[: values.dim()]
        elif self.longest is None and values.dim() != 2:
            axes = []
        else:
            axes = [others[0], others[self.dim]] if -len(others) < self.dim < len(others) else []
        sizes = [x.shape[a] for a in axes]
        if self.longest is not None:
            if not axes or sizes[0] != len(values) or self.longest > sizes[1]:
                raise ValueError(
                    f"there are {len(values)} lengths of up to {self.longest}, but a norm's input "
                    f"has shape {tuple(x.shape)} with its channels on axis {axis}"
                )
            values = torch.arange(sizes[1], device=x.device) < values[:, None]
        elif list(values.shape) != sizes:
            raise ValueError(
                f"the mask has shape {tuple(values.shape)}, but a norm's input has shape "
                f"{tuple(x.shape)} with its channels on axis {axis}"
            )
        return values.reshape([x.shape[a] if a in axes else 1 for a in range(x.dim())])


@dataclass
class Block:
    """Autograd's nodes with the numbers from `start` to `stop` were made inside it."""

    padding: Padding
    start: int
    stop: float = math.inf


_blocks: weakref.WeakKeyDictionary[nn.Module, deque[Block]] = weakref.WeakKeyDictionary()


def remember(layer: nn.Module, block: Block) -> None:
    _blocks.setdefault(layer, deque(maxlen=REMEMBERED_BLOCKS)).append(block)


def current(layer: Any) -> Padding | None:
    """Checkpointing runs a layer again when its block has long ended, or inside a later one."""
    padding: Padding | None = layer.bnorm_padding[0]
    from_backward = layer.bnorm_padding[1]
    if not context.is_recomputing() or from_backward or layer not in _blocks:
        return padding
    return _of_first_run(layer)


def check_unmasked(vectors: Iterable[Tensor | None]) -> None:
    """Compiled code cannot tell that it runs again, but its operator can."""
    if _blocks and context.is_recomputing():
        addresses = {t.data_ptr() for t in vectors if t is not None}
        for layer in list(_blocks):
            own = (*layer.parameters(False), *layer.buffers(False))
            if any(t.data_ptr() in addresses for t in own) and _of_first_run(layer):
                raise RuntimeError(
                    "a compiled norm is checkpointed from outside, and cannot find its mask again; "
                    "call backward inside the mask block"
                )


def _of_first_run(layer: nn.Module) -> Padding | None:
    blocks, node = _blocks[layer], compat.recomputed_node_number()
    if node is None:
        raise RuntimeError(
            "with this PyTorch a checkpointed norm cannot find its mask again; "
            "enter the mask block inside the function that is checkpointed"
        )
    if len(blocks) == REMEMBERED_BLOCKS and node < blocks[0].start:
        raise RuntimeError(
            f"a checkpointed norm has lost its mask: {REMEMBERED_BLOCKS} later mask blocks came "
            "before this backward pass"
        )
    return next((b.padding for b in reversed(blocks) if b.start <= node < b.stop), None)
