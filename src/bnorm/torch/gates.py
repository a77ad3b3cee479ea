"""Where a ReLU was open, in one bit for each element."""

import torch
from torch import Tensor

from bnorm.core.layout import dense_strides

# Multiplying eight bytes of 0 or 1 by the first gathers them in the top byte. Multiplying a byte by
# the second copies it to all eight, of which the third keeps one bit each.
_GATHER = 0x0102040810204080
_SPREAD = 0x0101010101010101
_DIAGONAL = 0x8040201008040201 - 2**64


def pack(y: Tensor) -> Tensor:
    """In the order of y's memory, which is dense. NaN counts as open, as it does in the kernels."""
    size = y.numel()
    closed = y.new_empty(size + -size % 8, dtype=torch.bool)
    closed[size:] = False
    torch.le(y.detach().as_strided((size,), (1,)), 0, out=closed[:size])
    return closed.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)


def unpack(bits: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    closed = bits.to(torch.int64).mul_(_SPREAD).bitwise_and_(_DIAGONAL).view(torch.uint8)
    return closed.logical_not().as_strided(shape, dense_strides(shape, order))
