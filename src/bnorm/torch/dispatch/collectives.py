"""What ranks exchange. A process group travels by its name, which a compiled graph can hold."""

import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bnorm.core import formulas
from bnorm.torch import compat
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.utilities import system

# Gathering takes 32 bytes a channel from every rank. Beyond this many ranks, a second round of
# latency costs less than that.
MAX_GATHERED_RANKS = 64
# A core that has gone to sleep takes longer to wake than a small collective takes to finish.
SPIN_SECONDS = 0.005


_groups_by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _process_group(name: str) -> Any:
    return (compat.find_process_group or _groups_by_name.__getitem__)(name)


def describe(group: Any) -> tuple[str, int]:
    """The name and size of a group, where None is the default one. A lone process has no name."""
    if not (dist.is_available() and dist.is_initialized()):
        return "", 1
    group = dist.group.WORLD if group is None else group
    ranks = dist.get_world_size(group)
    if compat.find_process_group is None and ranks > 1:
        _groups_by_name[group.group_name] = group
    return (group.group_name, ranks) if ranks > 1 else ("", 1)


def _wait(work: Any) -> None:
    """Wait for a collective, spinning for `SPIN_SECONDS` before going to sleep."""
    deadline = time.perf_counter() + SPIN_SECONDS
    while not work.is_completed() and time.perf_counter() < deadline:
        system.offer_core()
    work.wait()


def _gather(t: Tensor, group: str, ranks: int) -> Tensor:
    everyones, members = t.new_empty(ranks, *t.shape), _process_group(group)
    if t.is_cpu:
        # Gloo gathers around a ring, one rank after another, but does this in a single round.
        copies = t.expand_as(everyones).contiguous()
        _wait(dist.all_to_all_single(everyones, copies, group=members, async_op=True))
    else:
        # PyTorch 2.13 has renamed it.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(everyones.flatten(), t.flatten(), group=members)
    return everyones


def add_up(t: Tensor, group: str) -> Tensor:
    """The sum of `t` over the group, with the same bits on every rank. It may overwrite `t`."""
    members = _process_group(group)
    if t.is_cpu and (ranks := members.size()) <= MAX_GATHERED_RANKS:
        return _gather(t, group, ranks).sum(0)
    dist.all_reduce(t, group=members)
    return t


def records(ranks: int) -> int:
    """How many records of moments `exchange` returns."""
    return ranks if ranks <= MAX_GATHERED_RANKS else 1


def exchange(moments: Tensor, group: str, ranks: int) -> Tensor:
    """Exchange this rank's `formulas.Moments` for records that merge into those of all ranks.

    Every rank gets the same records.
    """
    if records(ranks) == ranks:
        return _gather(moments, group, ranks)
    size, mean, mean_low, var = moments
    everyone, total = add_up(torch.stack([size, size * mean]), group)
    pivot = total / everyone.clamp(min=1)
    d = torch.where(size == 0, 0, (mean - pivot) + mean_low)
    sums = add_up(torch.stack([size * d, size * (var + d * d)]), group)
    merged = formulas.moments_about(*map(TensorTerm, (pivot, everyone, *sums)))
    return torch.stack([field.array for field in merged])[None]


class Total(torch.autograd.Function):
    """The sum over ranks, with derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, group: str) -> Tensor:
        ctx.group = group
        return add_up(t.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return Total.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]
