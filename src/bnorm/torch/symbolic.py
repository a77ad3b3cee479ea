"""A layer under `torch.fx`, which traces through every module that is not PyTorch's own."""

from typing import Any

import torch.nn.functional as F

from bnorm.torch import standard
from bnorm.torch.options import Options
from torch import Tensor


def layer(norm: Any, tensors: tuple[Any, ...], options: Options) -> Tensor:
    """Records `F.batch_norm`. The graph reads `training` when it runs, as PyTorch's layer would."""
    x, mask, residual, *_ = tensors
    if mask is not None or not standard.is_pytorchs(tensors, options._replace(training=True)):
        raise TypeError("torch.fx cannot trace a mask or bnorm's own options; torch.export can")
    tracer = x.tracer
    path = tracer.path_of_module(norm)

    def read(name: str) -> Any:
        if getattr(norm, name) is None:
            return None
        return tracer.create_proxy("get_attr", f"{path}.{name}" if path else name, (), {})

    mean, var, counter = map(read, ("running_mean", "running_var", "num_batches_tracked"))
    training = True if mean is None else read("training")
    momentum = (norm.momentum or 0.0) * norm.track_running_stats
    if norm.track_running_stats and counter is not None:
        counted = counter.add_(training)
        if norm.momentum is None:
            momentum = 1 / counted.clamp(min=1).item()

    weight, bias = norm.weight, norm.bias
    if (
        mean is not None
        and norm.weight is not None
        and norm._parameters["weight"].dtype in standard.NARROW
    ):
        weight, bias = (p if p is None else p.float() for p in (weight, bias))
    (axis,) = options.axis
    moved = x if axis == 1 else x.movedim(axis, 1)
    z = F.batch_norm(moved, mean, var, weight, bias, training, momentum, norm.eps)
    return standard.finish(
        z if axis == 1 else z.movedim(1, axis), residual, options.activation, None
    )
