"""The masks that `mask` blocks give to layers, and how a recomputed layer finds its own again."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import compat, context

# A backward pass can come this many blocks after its forward pass, as in a pipeline.
REMEMBERED_BLOCKS = 256


@dataclass(eq=False)
class BlockMask:
    """What a `mask` block was given: a boolean mask, or the length of each sample."""

    values: Tensor
    longest: int | None
    """The greatest of the lengths, or None if `values` is a mask."""
    dim: int
    names: Mapping[int, str] = field(default_factory=dict)
    """The names of the norms that the padding is for, by their ids."""

    def lined_up(self, x: Tensor, axis: int) -> Tensor:
        """The padding as a boolean mask that broadcasts to `x`, whose channels are on `axis`."""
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


@dataclass(eq=False)
class MaskBlock:
    """A `mask` block, in which autograd made the nodes numbered from `start` up to `stop`."""

    padding: "weakref.ref[BlockMask]"
    start: int
    stop: float = math.inf


_blocks: weakref.WeakKeyDictionary[nn.Module, deque[MaskBlock]] = weakref.WeakKeyDictionary()
_open: list[BlockMask] = []
# Keeps paddings alive. Autograd holds each key for as long as it can run a checkpoint again.
_held: weakref.WeakKeyDictionary[Any, list[BlockMask]] = weakref.WeakKeyDictionary()


@contextmanager
def remembered(layers: Sequence[nn.Module], padding: BlockMask) -> Iterator[None]:
    """Record a `mask` block while it is open, so that `current` can find it afterwards.

    Its padding outlives the block only where a layer was checkpointed.
    """
    block = MaskBlock(weakref.ref(padding), compat.next_node_number())
    histories = [_blocks.setdefault(layer, deque(maxlen=REMEMBERED_BLOCKS)) for layer in layers]
    for history in histories:
        history.append(block)
    _open.append(padding)
    try:
        yield
    finally:
        _open.remove(padding)
        block.stop = compat.next_node_number()
        if compat.NUMBERS_NODES and block.stop == block.start:
            for history in histories:
                with suppress(ValueError):
                    history.remove(block)


def _hold_for_checkpoints() -> None:
    """Keep the open blocks' paddings alive for as long as a surrounding checkpoint can run again.

    One kind of checkpoint sets hooks on saved tensors, and the other is a `Function`.
    """
    owners = [unpack for _, unpack in compat.all_saved_tensors_hooks()]
    for owner in (*owners, *compat.running_functions()):
        with suppress(TypeError):  # A hook that allows no weak reference is not a checkpoint's.
            _held[owner] = [*_open]


def current(layer: Any) -> BlockMask | None:
    """The padding for this call of the layer, which in a recomputation is that of its first run.

    Checkpointing runs a layer again when its block has long ended, or inside a later one.
    """
    padding: BlockMask | None = layer.bnorm_padding[0]
    from_backward = layer.bnorm_padding[1]
    if not context.is_recomputing():
        if padding is not None and not context.is_compiling():
            _hold_for_checkpoints()
        return padding
    if from_backward or layer not in _blocks:
        return padding
    if (block := _block_of_first_run(layer)) is not None and block.padding() is None:
        raise RuntimeError(
            "a norm that is run again during backward has lost its mask; "
            "enter the mask block inside the function that is checkpointed"
        )
    return None if block is None else block.padding()


def check_unmasked(vectors: Iterable[Tensor | None]) -> None:
    """Raise if the norm with these vectors is recomputed without the mask of its first run.

    Compiled code cannot tell that it runs again, but the custom operator, which calls this, can.
    """
    if _blocks and context.is_recomputing():
        addresses = {t.data_ptr() for t in vectors if t is not None}
        for layer in list(_blocks):
            own = (*layer.parameters(False), *layer.buffers(False))
            if any(t.data_ptr() in addresses for t in own) and _block_of_first_run(layer):
                raise RuntimeError(
                    "a compiled norm is checkpointed from outside, and cannot find its mask again; "
                    "call backward inside the mask block"
                )


def _block_of_first_run(layer: nn.Module) -> MaskBlock | None:
    """The `mask` block in which a layer that is being recomputed first ran, if there was one."""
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
    return next((b for b in reversed(blocks) if b.start <= node < b.stop), None)
