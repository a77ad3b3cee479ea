"""A product with a gate, an add and an activation as one call, as SE-ResNet's blocks end.

That is a norm with given statistics of 0 and 1, whose channels are the samples and channels of x,
and whose weight is the gate.
"""

from torch import Tensor

from bnorm.torch.dispatch import functional
from bnorm.torch.options import Act, NormCall, Settings


def run(x: Tensor, gate: Tensor, residual: Tensor, activation: Act | None) -> Tensor:
    weight = gate.flatten(1)
    vectors = weight.new_zeros(weight.shape), weight.new_ones(weight.shape), weight, None, None
    # With several axes of channels, the result has its axes in their order.
    axis = 1 if x.is_contiguous() else x.dim() - 1
    settings = Settings(False, (0, axis), activation, saves_like_pytorch=True)
    call = NormCall(vectors, None, 0.0, 0.0, settings)
    if axis == 1:
        return functional.run(call, x, None, residual)
    return functional.run(call, x.movedim(1, -1), None, residual.movedim(1, -1)).movedim(-1, 1)
