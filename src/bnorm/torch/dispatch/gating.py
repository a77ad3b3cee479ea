"""The parts of a squeeze-and-excitation gate that no region holds."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import compat
from bnorm.torch.dispatch import functional
from bnorm.torch.options import Act, NormCall, Settings

# A smaller gradient is written in less time than a function in Python takes.
MIN_POOLED_ELEMENTS = 1 << 15
# With fewer, PyTorch's three operators take less time than `with_add` takes to set up its call.
MIN_ADDED_ELEMENTS = 1 << 18
# A profile shows this name around `with_add`, which tells its call from a norm's.
WITH_ADD = "bnorm::gate_add"
_latest_product: list[int] = []


class GlobalAverage(torch.autograd.Function):
    """PyTorch writes the gradient of an average out in full, and with its channels first. After a
    gate's product has left its gradient by the same x, a view serves: autograd adds the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, average: Callable[[], Tensor]) -> Tensor:
        ctx.shape, ctx.address = x.shape, x.data_ptr()
        return average()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        samples, channels, rows, columns = ctx.shape
        dy = dy.reshape(samples, channels, 1, 1)
        if _latest_product == [compat.graph_task(), ctx.address]:
            return (dy / (rows * columns)).expand(ctx.shape), None
        return dy.expand(ctx.shape) / (rows * columns), None


def note_product(x: Tensor) -> None:
    """Call this once a backward pass has found the gradient by x through a product with a gate."""
    _latest_product[:] = compat.graph_task(), x.data_ptr()


_apply = compat.direct_apply(GlobalAverage)


def averaged(x: Any, average: Callable[[], Any]) -> Any:
    """The result of `average`, which takes the mean of x over its last two axes."""
    is_large = type(x) is Tensor and x.dim() == 4 and x.numel() >= MIN_POOLED_ELEMENTS
    return _apply(x, average) if is_large and x.requires_grad and x.is_cpu else average()


def with_add(x: Tensor, gate: Tensor, residual: Tensor, activation: Act | None) -> Tensor:
    """A product with a gate, an add and an activation as one call, as SE-ResNet's blocks end.

    That is a norm with given statistics of 0 and 1, whose channels are the samples and channels of
    x, and whose weight is the gate.
    """
    weight = gate.flatten(1)
    vectors = weight.new_zeros(weight.shape), weight.new_ones(weight.shape), weight, None, None
    # With several axes of channels, the result has its axes in their order.
    axis = 1 if x.dim() < 4 or x.stride(1) != 1 else x.dim() - 1
    settings = Settings(False, (0, axis), activation, saves_like_pytorch=True)
    call = NormCall(vectors, None, 0.0, 0.0, settings)
    with torch.profiler.record_function(WITH_ADD) if compat.may_be_profiling() else nullcontext():
        if axis == 1:
            return functional.run(call, x, None, residual)
        return functional.run(call, x.movedim(1, -1), None, residual.movedim(1, -1)).movedim(-1, 1)
