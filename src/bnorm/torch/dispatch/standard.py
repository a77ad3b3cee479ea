"""The operation in PyTorch's own operators, for wherever the kernels cannot go: other devices,
exported graphs, `torch.func`, and derivatives beyond the first.

What `F.batch_norm` can express goes to it, so that it also raises PyTorch's own errors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core import checks, formulas
from bnorm.core.options import Options
from bnorm.torch.dispatch import collectives
from bnorm.torch.dispatch.terms import TensorTerm, activate, through_activation
from bnorm.torch.options import COUNT, MASK, MEAN, RESIDUAL, Act, Settings, X

NARROW = (torch.float16, torch.bfloat16)


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class _Channels:
    """Sums and broadcasts in the widest type that the device has."""

    def __init__(
        self, x: Tensor, axis: tuple[int, ...], mask: Tensor | None, group: str = ""
    ) -> None:
        self._group = group
        axes = checks.channel_axes(axis, tuple(x.shape))
        self.dtype = widest(x.device)
        self._kept = [n if a in axes else 1 for a, n in enumerate(x.shape)]
        self._others = [a for a in range(x.dim()) if a not in axes]
        self._mask = mask
        self.x = self.masked(x.to(self.dtype))
        self.size = self._over_ranks(self.total(torch.ones_like(self.x)))

    def lined_up(self, vector: Tensor) -> Tensor:
        return vector.to(self.dtype).reshape(self._kept)

    def masked(self, t: Tensor) -> Tensor:
        return t if self._mask is None else torch.where(self._mask, t, 0)

    def total(self, t: Tensor) -> Tensor:
        return self.masked(t).sum(self._others, keepdim=True) if self._others else self.masked(t)

    def _over_ranks(self, t: Tensor) -> Tensor:
        return collectives.Total.apply(t, self._group) if self._group else t  # type: ignore[no-untyped-call]

    def average(self, t: Tensor) -> Tensor:
        return self._over_ranks(self.total(t)) / self.size.clamp(min=1)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the deviations from it, and the variance."""
        mean = self.average(self.x)
        deviation = self.x - mean
        deviation = deviation - self.average(deviation)
        return mean, deviation, self.average(deviation * deviation)


def moments(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """The fields of `formulas.Moments`."""
    channels = _Channels(x, (axis,), mask)
    mean, _, var = channels.moments()
    return torch.stack([channels.size, mean, torch.zeros_like(mean), var]).flatten(1)


def _inverse_std(var: Tensor, eps: float, training: bool) -> Tensor:
    return formulas.inverse_std(TensorTerm(var), eps, training=training).tensor


def updated(batch: Any, running: list[Tensor], momentum: Any, chosen: Options) -> list[Tensor]:
    """The new mean, variance and any count. `batch` has `formulas.Moments` of their shape."""
    dtype = batch.mean.dtype
    old = [TensorTerm(buffer.to(dtype)) for buffer in running]
    new, count = formulas.update(
        formulas.Running(old[0], old[1]),
        formulas.Moments(*map(TensorTerm, batch)),
        TensorTerm(torch.zeros_like(batch.size) + momentum),
        old[2] if len(old) > 2 else None,
        lambda field, v: TensorTerm(v.tensor.to(running[field].dtype).to(dtype)),
        chosen,
    )
    return [value.tensor for value in (*new, count) if value is not None]


def _update(
    size: Tensor,
    batch: tuple[Tensor, Tensor],
    running: list[Tensor],
    momentum: Any,
    chosen: Options,
) -> None:
    size, mean, var = (t.detach().reshape(running[0].shape) for t in (size, *batch))
    moments = formulas.Moments(size, mean, mean * 0, var)  # type: ignore[type-var]
    lined_up = [buffer.reshape(size.shape) for buffer in running]
    for buffer, value in zip(running, updated(moments, lined_up, momentum, chosen), strict=True):
        buffer.copy_(value.reshape(buffer.shape))


def _composed(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    x, mask, _, mean, var, weight, bias, count = tensors
    channels = _Channels(x, settings.axis, mask, settings.group)
    if settings.mode != "given":
        batch_mean, deviation, batch_var = channels.moments()
        if mean is not None:
            running = [mean, var] if count is None else [mean, var, count]
            _update(channels.size, (batch_mean, batch_var), running, momentum, settings.options)
    if settings.mode != "batch":
        deviation, batch_var = channels.x - channels.lined_up(mean), channels.lined_up(var)
    z = deviation * _inverse_std(batch_var, eps, settings.mode != "given")
    if weight is not None:
        z = z * channels.lined_up(weight)
    if bias is not None:
        z = z + channels.lined_up(bias)
    return z.to(x.dtype)


def _pytorchs(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    x, _, _, mean, var, weight, bias, _ = tensors
    if getattr(mean, "dtype", None) == torch.float32:
        weight, bias = [
            p.float() if isinstance(p, Tensor) and p.dtype in NARROW and x.dtype == p.dtype else p
            for p in (weight, bias)
        ]
    (axis,) = settings.axis
    momentum = float(momentum) if isinstance(momentum, Tensor) else momentum
    moved = x if axis == 1 else x.movedim(axis, 1)
    z = F.batch_norm(moved, mean, var, weight, bias, settings.mode == "batch", momentum, eps)
    return z if axis == 1 else z.movedim(1, axis)


def f_batch_norm_supports(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether `F.batch_norm` can do the norm itself."""
    updates = settings.mode != "given" and tensors[MEAN] is not None
    return not (
        settings.options.online
        or settings.ranks > 1
        or len(settings.axis) > 1
        or (tensors[MASK] is not None and (settings.mode != "given" or torch.is_grad_enabled()))
        or (updates and tensors[COUNT] is not None)
        or len(settings.options.in_effect(settings.mode, updates).changed()) > 0
        or (settings.axis != (1,) and isinstance(tensors[X], Tensor) and tensors[X].dim() == 1)
    )


def finish(z: Tensor, residual: Tensor | None, act: Act | None, mask: Tensor | None) -> Tensor:
    """All that follows the norm."""
    z = z if residual is None else z + residual
    if mask is None:
        return activate(z, act)
    return torch.where(mask, activate(torch.where(mask, z, 0), act), 0)


def forward(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    norm = _pytorchs if f_batch_norm_supports(tensors, settings) else _composed
    return finish(
        norm(tensors, momentum, eps, settings),
        tensors[RESIDUAL],
        settings.activation,
        tensors[MASK],
    )


def backward(
    dy: Tensor,
    dz: Tensor | None,
    saved: tuple[Any, ...],
    statistics: Tensor,
    eps: float,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients by x, residual, weight and bias, to be differentiated again."""
    x, mask, residual, z, weight, bias = saved
    group = settings.group if settings.mode == "batch" else ""
    if x is None:
        # No gradient that is asked for depends on it. It has no part in a batch of dy either.
        x = statistics.new_zeros(()).expand(dy.shape)
    channels = _Channels(x, settings.axis, mask, group)
    used = formulas.Statistics(*map(channels.lined_up, statistics))  # type: ignore[type-var]
    if settings.mode == "batch":
        _, deviation, var = channels.moments()
        inv_std = _inverse_std(var, eps, training=True)
    else:
        deviation, inv_std = channels.x - used.mean, used.inv_std
    xhat = deviation * inv_std
    gain = used.weight if weight is None else channels.lined_up(weight)

    g = channels.masked(dy.to(channels.dtype))
    if settings.activation is not None:
        if z is None:
            z = xhat * gain + (used.bias if bias is None else channels.lined_up(bias))
            z = z if residual is None else z + residual
        g = through_activation(g, channels.masked(z.to(channels.dtype)), settings.activation)
    g = channels.masked(g if dz is None else g + dz)
    direct = g
    if settings.mode == "batch":
        direct = g - channels.average(g) - xhat * channels.average(g * xhat)
    return channels.masked(direct * gain * inv_std), g, channels.total(g * xhat), channels.total(g)
