"""`batch_norm`, and the choice of what runs it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm.activations import ActivationLike
from bnorm.core import checks
from bnorm.torch import autograd, context, devices, eager, library, operands, standard
from bnorm.torch.options import COUNT, MEAN, WEIGHT, Options, X, as_act

_NUMBERS = (float, int, Tensor, np.floating)


def as_mask(mask: Any) -> Any:
    if not isinstance(mask, Tensor):
        if isinstance(mask, torch.fx.Proxy):
            raise TypeError("torch.fx cannot trace a mask; torch.export can")
        raise TypeError(f"mask is a {type(mask).__name__}, but must be a tensor")
    if mask.dtype == torch.bool:
        return mask
    # Looking at the values would break a graph, and make the host wait for a device.
    hidden = (
        context.is_compiling() or context.needs_standard_operators() or context.is_transforming()
    )
    if (
        not hidden
        and context.is_plain(mask)
        and mask.is_cpu
        and (wrong := (mask != 0) & (mask != 1)).any()
    ):
        raise ValueError(f"mask holds {mask[wrong][0]}, but must be boolean or hold only 0 and 1")
    return mask != 0


def _unfused(tensors: tuple[Any, ...], momentum: Any, eps: float, options: Options) -> Tensor:
    operands.check(tensors, options)
    x, mask, residual, *vectors = tensors
    z = normalize((x, mask, None, *vectors), momentum, eps, options._replace(activation=None))
    return standard.finish(z, residual, options.activation, mask)


def _on_kernels(
    tensors: tuple[Any, ...], momentum: Any, eps: float, options: Options
) -> Tensor | None:
    x, _, residual, mean, var, *_ = tensors
    if context.needs_standard_operators() or context.is_transforming() or not context.is_plain(x):
        return None
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in (mean, var)):
        return None
    if devices.backend_for(x.device, options.backend, options.ranks) is None:
        return None
    if residual is not None and not operands.can_fuse(x, residual):
        return _unfused(tensors, momentum, eps, options)
    compiling = context.is_compiling()
    if not compiling and not context.dispatch_modes():
        ready = eager.prepare(tensors, options)
        return None if ready is None else eager.run(ready, tensors, momentum, eps)
    # With given statistics the norm is pointwise, and the compiler can fuse it further than that.
    if (compiling and not options.training) or not all(
        t is None or context.is_plain(t) for t in tensors
    ):
        return None
    if options.activation is not None and options.activation.graph is not None:
        return _unfused(tensors, momentum, eps, options)
    operands.check(tensors, options)
    if not operands.suit_kernels(tensors, options):
        return None
    return library.forward(tensors, momentum, eps, options, autograd.stores_z(tensors, options))


def normalize(tensors: tuple[Any, ...], momentum: Any, eps: float, options: Options) -> Tensor:
    """`tensors` are those that `options` lists."""
    if options.training and context.is_recomputing():
        # The first run has made the update. Copies keep the two runs alike in what they save.
        running = (t if t is None else t.clone() for t in tensors[MEAN:WEIGHT])
        tensors, momentum = (*tensors[:MEAN], *running, *tensors[WEIGHT:COUNT], None), 0.0
    # PyTorch refuses other scalars.
    if isinstance(momentum, _NUMBERS) and (eps > 0 or (eps == 0 and not options.training)):
        ordinary = type(tensors[X]) is Tensor and context.is_ordinary()
        if ordinary and (ready := eager.recall(tensors, options)):
            return eager.run(ready, tensors, momentum, eps)
        if (y := _on_kernels(tensors, momentum, eps, options)) is not None:
            return y
    elif not standard.is_pytorchs(tensors, options):
        checks.number("momentum", momentum)
        raise ValueError(f"eps is {eps}, but must be positive")
    operands.check(tensors, options)
    return standard.forward(tensors, momentum, eps, options)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    axis: int | tuple[int, ...] = 1,
    unbiased: bool = True,
    online: bool = False,
    running_count: Tensor | None = None,
    skip_nonfinite: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `+ residual`, then `activation`, as one kernel.

    The keyword-only arguments are those of `bnorm.forward`.
    """
    if running_count is not None and running_count.dtype != torch.float64:
        raise TypeError(f"running_count has dtype {running_count.dtype}, but must be float64")
    options = Options(
        checks.flag("training", training),
        checks.flag("online", online),
        checks.integers("axis", axis),
        as_act(activation),
        checks.flag("unbiased", unbiased),
        checks.flag("skip_nonfinite", skip_nonfinite),
        devices.check_backend(backend),
    )
    mask = None if mask is None else as_mask(mask)
    count = running_count if training else None
    tensors = input, mask, residual, running_mean, running_var, weight, bias, count
    return normalize(tensors, momentum, eps, options)
