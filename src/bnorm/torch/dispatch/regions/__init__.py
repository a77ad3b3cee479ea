"""A region as one call on CPU tensors: one autograd node, or in compiled code one operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_autocast_enabled, is_grad_enabled

from bnorm.torch import context
from bnorm.torch.dispatch.regions import autograd, library, memory, plans
from bnorm.torch.dispatch.regions.steps import WEIGHTS, ConvolutionStep, Cut, RegionSettings, Step


def forward(
    steps: tuple[Step, ...], tensors: list[Any], buffers: list[Any], scalars: list[Any]
) -> Tensor | Cut:
    """Run the steps as one call. If the kernels cannot, change nothing and say where to cut."""
    autocast = torch.get_autocast_dtype("cpu") if is_autocast_enabled("cpu") else None
    if isinstance(first := steps[0], ConvolutionStep):
        if (stride := first.skipping(x := tensors[0])) is not None:
            # The gradient of a slice would take a pass for each axis, and have its channels first.
            every = (slice(None, None, step) for step in stride)
            tensors[0] = F.avg_pool2d(x, 1, stride) if x.dim() == 4 else x[(..., *every)]
            steps = first._replace(stride=1), *steps[1:]
        if autocast is not None and x.dtype == torch.float32:
            tensors[0] = tensors[0].to(autocast)
    settings = RegionSettings(steps, is_grad_enabled(), autocast)
    if context.is_dynamo_compiling():
        return library.forward(settings, tensors, buffers, scalars)
    if isinstance(prepared := plans.forward(settings, tensors, buffers), Cut):
        return prepared
    memory.note_user(tensors[WEIGHTS if type(first) is ConvolutionStep else WEIGHTS + 2])
    if prepared.needs_copy:
        tensors[0] = plans.dense(tensors[0], prepared.x_is_channels_last)
    if not prepared.settings.has_gradients:
        return prepared.call.run((*tensors, *buffers), *scalars)[0]  # type: ignore[no-any-return]
    if autocast is not None:
        # PyTorch keeps a cast copy of a kernel, and so lets it change before the backward pass.
        for i, step in enumerate(steps):
            if (
                type(step) is ConvolutionStep
                and (kernel := tensors[WEIGHTS + 2 * i]).dtype != autocast
            ):
                tensors[WEIGHTS + 2 * i] = kernel.clone()
    return autograd.apply(*tensors, (prepared, buffers, scalars))  # type: ignore[no-any-return]
