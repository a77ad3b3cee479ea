"""A depthwise convolution with its neighbours, as one call on CPU tensors."""

import operator

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled

from bnorm.torch.dispatch.depthwise import autograd, plans
from bnorm.torch.dispatch.depthwise.convolution import Convolution
from bnorm.torch.dispatch.depthwise.plans import (
    AFTER,
    BEFORE,
    DIFFERENTIATED,
    INPUTS,
    ChainSettings,
)
from bnorm.torch.options import Act, NormCall

_differentiated = operator.itemgetter(*map(INPUTS.index, DIFFERENTIATED))
_ABSENT = NormCall((None,) * len(BEFORE), None, 0.0, 0.0, None)  # type: ignore[arg-type]


def forward(
    x: Tensor,
    before: NormCall | None,
    activation: Act | None,
    convolution: Convolution,
    after: NormCall | None,
    after_activation: Act | None,
) -> Tensor | None:
    """Run the chain as one call. If the kernels cannot, change nothing and return None.

    Steps after the convolution, and an activation without a norm before it, can be part of the call
    only without gradients.
    """
    kernel, kernel_bias, geometry, _ = convolution
    first, second, has_gradients = before or _ABSENT, after or _ABSENT, is_grad_enabled()
    if has_gradients and (after or after_activation or (activation and not before)):
        return None
    autocast = torch.get_autocast_dtype("cpu") if is_autocast_enabled("cpu") else None
    if autocast is not None and x.dtype == torch.float32 and not (before or activation):
        x = x.to(autocast)
    if autocast is not None and has_gradients and kernel.dtype != x.dtype:
        # PyTorch keeps a cast copy, and so lets the weight change before the backward pass.
        kernel = kernel.clone()
    steps = first.settings, activation, second.settings, after_activation
    setup = ChainSettings(geometry, *steps, has_gradients, autocast)
    tensors = x, kernel, kernel_bias, *first.vectors, *second.vectors[: len(AFTER)]
    if (prepared := plans.forward(setup, tensors, first.counter)).call is None:
        return None
    if prepared.needs_copy:
        tensors = x.contiguous(memory_format=prepared.kind.memory_format), *tensors[1:]
    scalars = float(first.eps), float(first.momentum), float(second.eps)
    if has_gradients:
        y: Tensor = autograd.apply(*_differentiated(tensors), (prepared, tensors, scalars))
    else:
        y = prepared.call.run(tensors, *scalars)[0]
    if first.counter is not None:
        prepared.add_one(first.counter)
    return y
