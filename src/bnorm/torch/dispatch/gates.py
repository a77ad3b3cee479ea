"""Gates: a bit for each element that says whether a ReLU let it through.

The kernels write and read the bits. This module allocates, checks and unpacks them.
"""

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
    """Check the size of a gate that a forward pass has left, and describe it as a plan sees it."""
    expected = (gate_bytes(math.prod(shape), backend),), (1,)
    checks.same_shape("the gate", (*gate.shape, *gate.strides), "that of x", sum(expected, ()))
    return ArraySpec.dense(shape, BOOL, order)


def unpack(gate: Tensor, shape: Shape, order: tuple[int, ...], backend: str) -> Tensor:
    """The gate as a boolean tensor of x's shape, which standard operators can use as a mask."""
    bits = GATE_BITS_IN_A_BYTE[devices.serving(gate.device, backend)]
    places = torch.arange(bits, dtype=torch.uint8, device=gate.device)
    return (gate[:, None] >> places & 1).bool().as_strided(shape, dense_strides(shape, order))
