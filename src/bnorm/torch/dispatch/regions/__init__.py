"""A region as one call: one autograd node, or in compiled code one operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_autocast_enabled, is_grad_enabled

from bnorm.backends import Miscompiled
from bnorm.torch import context
from bnorm.torch.dispatch import memory
from bnorm.torch.dispatch.regions import autograd, library, plans
from bnorm.torch.dispatch.regions.steps import ConvolutionStep, Cut, RegionSettings, Step


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast takes convolutions on the device of x, if it is on."""
    kind = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(kind) if is_autocast_enabled(kind) else None


def forward(
    steps: tuple[Step, ...],
    tensors: list[Any],
    buffers: list[Any],
    scalars: list[Any],
    keeps_residual: bool,
) -> tuple[Tensor, tuple[int, ...]] | Cut:
    """Run the steps as one call. If the kernels cannot, change nothing and say where to cut.

    It returns y and the size of each norm's input in bytes. `keeps_residual` says that the original
    code keeps the residual for backward, so that nobody may change it.
    """
    autocast = autocast_dtype(x := tensors[0])
    if isinstance(first := steps[0], ConvolutionStep):
        if (stride := first.skipping(x)) is not None:
            # The gradient of a slice would take a pass for each axis, and have its channels first.
            every = (slice(None, None, step) for step in stride)
            tensors[0] = F.avg_pool2d(x, 1, stride) if x.dim() == 4 else x[(..., *every)]
            steps = first._replace(stride=1), *steps[1:]
        if autocast is not None and x.dtype == torch.float32:
            tensors[0] = tensors[0].to(autocast)
    settings = RegionSettings(steps, is_grad_enabled(), autocast, None, tensors[0] is tensors[1])
    if context.is_dynamo_compiling():
        return library.forward(settings, tensors, buffers, scalars)
    if isinstance(prepared := plans.forward(settings, tensors, buffers), Cut):
        return prepared
    if prepared.kernels:
        memory.note_user(tensors[prepared.kernels[0]].untyped_storage())
    if prepared.needs_copy:
        tensors[0] = plans.dense(tensors[0], prepared.x_is_channels_last)
    try:
        if not prepared.settings.has_gradients:
            return prepared.call.run((*tensors, *buffers), *scalars)[0], prepared.bytes_of_norms
        if prepared.reads_residual and not keeps_residual:
            tensors[1] = tensors[1].clone()
        # PyTorch keeps a cast copy of a kernel, and so lets it change before the backward pass.
        for i in prepared.kernels if autocast else ():
            tensors[i] = tensors[i] if tensors[i].dtype == autocast else tensors[i].clone()
        return autograd.apply(*tensors, (prepared, buffers, scalars)), prepared.bytes_of_norms
    except Miscompiled as error:
        return plans.give_up(settings, x, error)
