"""Updating the running statistics in standard operators, without making the host wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bnorm.torch.options import RUNNING, Settings


def _are_finite(mean: Tensor, var: Tensor) -> Tensor:
    """In three operators, where `isfinite` takes four for each. No variance is negative."""
    return torch.maximum(mean.abs(), var) < torch.inf


def unmeasured(mean: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a variance for an update with a momentum of 1, which leaves none negative."""
    return torch.zeros_like(mean), torch.full_like(mean, -1)


def blend(
    running: Sequence[Any], batch: Sequence[Tensor], momentum: Any, takes: Any, skips: bool
) -> None:
    """Move the running mean, variance and any count towards a batch's, in the channels of `takes`.

    This is `formulas.update` in few operators, for what has become of `unmeasured`. `takes` is None
    if every channel is known to have a variance.
    """
    (mean, var, count), dtype = running, batch[0].dtype
    if count is not None:
        momentum = (count + 1).reciprocal().clamp(min=momentum)
    momentum = momentum.detach().to(dtype) if isinstance(momentum, Tensor) else momentum
    if takes is None and not skips:
        mean.lerp_(batch[0], momentum)
        var.lerp_(batch[1], momentum)
        return
    new_mean = torch.lerp(mean.to(dtype), batch[0], momentum).to(mean.dtype)
    new_var = torch.lerp(var.to(dtype), batch[1], momentum).to(var.dtype)
    if takes is None:
        takes = _are_finite(new_mean, new_var)
    else:
        new_var = torch.where(batch[1] < 0, var, new_var)
        takes = takes & _are_finite(new_mean, new_var) if skips else takes
    mean.copy_(torch.where(takes, new_mean, mean))
    var.copy_(torch.where(takes, new_var, var))
    if count is not None:
        count.add_(takes)


def guarded(norm: Callable[..., Tensor], x: Tensor, mean: Any, var: Any, *rest: Any) -> Tensor:
    """Call PyTorch's `norm` with these arguments, and keep its update only where that is finite.

    PyTorch saves the statistics for backward, so they are mended behind autograd's back.
    """
    new_mean, new_var = mean.data, var.data
    old_mean, old_var = new_mean.clone(), new_var.clone()
    z = norm(x, mean, var, *rest)
    # Each side is 0 or NaN. That is quicker than `_are_finite`, but a compiler might fold it.
    takes = new_mean - new_mean == new_var - new_var
    torch.where(takes, new_mean, old_mean, out=new_mean)
    torch.where(takes, new_var, old_var, out=new_var)
    return z


def guarded_in_graph(
    norm: Callable[..., Tensor], x: Tensor, mean: Any, var: Any, *rest: Any
) -> Tensor:
    """As `guarded`, where nothing can be done behind autograd's back. The norm gets copies."""
    new = mean.clone(), var.clone()
    z = norm(x, *new, *rest)
    takes = _are_finite(*new)
    for buffer, value in zip((mean, var), new, strict=True):
        buffer.copy_(torch.where(takes, value, buffer))
    return z


def with_running(tensors: tuple[Any, ...], running: Sequence[Any]) -> tuple[Any, ...]:
    """The call's tensors with another running mean, variance and count, where it has them."""
    others = dict(zip(RUNNING, running, strict=True))
    return tuple([t if t is None or i not in others else others[i] for i, t in enumerate(tensors)])


def on_copies(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    return with_running(tensors, [t if t is None else t.clone() for t in running_of(tensors)])


def running_of(tensors: Sequence[Any]) -> list[Any]:
    return [tensors[i] for i in RUNNING]


def commit(
    tensors: tuple[Any, ...], copies: Sequence[Any], counter: Any, does: Any, settings: Settings
) -> None:
    """If `does` is None or true, keep the update that a call has made to these copies."""
    if settings.training and not settings.options.paused:
        for buffer, new in zip(running_of(tensors), running_of(copies), strict=True):
            if buffer is not None:
                buffer.copy_(new if does is None else torch.where(does, new, buffer))
    if counter is not None:
        counter.add_(1 if does is None else does)
