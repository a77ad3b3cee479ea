"""Where a ReLU was open, in a bit for each element. The kernels write and read the bits."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from bnorm.core import checks, sizes
from bnorm.core.call import ArraySpec
from bnorm.core.dtypes import BOOL, Shape
from bnorm.core.layout import dense_strides
from bnorm.core.plan import GATE_BITS_IN_A_BYTE, gate_bytes
from bnorm.torch.dispatch import devices
from bnorm.torch.dispatch.facts import TensorSpec


def allocator(shape: Shape, device: torch.device, backend: str) -> Callable[[], Tensor]:
    zeros = torch.empty(0, dtype=torch.uint8, device=device).new_zeros
    return sizes.later(functools.partial, zeros, gate_bytes(math.prod(shape), backend))


def spec(gate: TensorSpec, shape: Shape, order: tuple[int, ...], backend: str) -> ArraySpec:
    """As a plan sees a gate that a forward pass has left."""
    expected = (gate_bytes(math.prod(shape), backend),), (1,)
    checks.same_shape("the gate", (*gate.shape, *gate.strides), "that of x", sum(expected, ()))
    return ArraySpec.dense(shape, BOOL, order)


def unpack(gate: Tensor, shape: Shape, order: tuple[int, ...], backend: str) -> Tensor:
    """As a mask, for standard operators."""
    bits = GATE_BITS_IN_A_BYTE[devices.serving(gate.device, backend)]
    places = torch.arange(bits, dtype=torch.uint8, device=gate.device)
    return (gate[:, None] >> places & 1).bool().as_strided(shape, dense_strides(shape, order))
