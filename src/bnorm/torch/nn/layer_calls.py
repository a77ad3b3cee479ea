"""The tensors and settings of a layer's call, from its attributes and the blocks around it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.core import formulas, options
from bnorm.core.options import Options
from bnorm.torch import compat, context, tables
from bnorm.torch.dispatch import collectives, first_runs
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.nn import blocks, statistics
from bnorm.torch.options import PATCHED, Act, NormCall, Settings

# The process group and the number of ranks of a norm that is not synchronized.
ALONE = "", 1
# A layer holds only the options that are keywords. These tuples have the values of the rest:
# outside any block, inside `pause_updates`, and inside `pool_updates`.
_KEYWORD_COUNT = len(options.KEYWORDS)
UPDATING = Options()[_KEYWORD_COUNT:]
_PAUSING, _POOLING = Options(paused=True)[_KEYWORD_COUNT:], Options(pooled=True)[_KEYWORD_COUNT:]


def redirected(
    module: Any, updates: Any, mean: Any, var: Any, count: Any, momentum: Any
) -> tuple[Any, ...]:
    """The mean, variance, count and momentum to use inside `pause_updates` or `pool_updates`.

    `updates` comes from `blocks.updates_of`. A fifth result has the values of the options that the
    block sets.
    """
    if updates is blocks.PAUSED:
        if Options.of(module).option_reading_statistics:
            return mean, var, count, momentum, _PAUSING
        return None, None, None, 0.0, UPDATING
    if module.renorm is None:
        return *updates, 0.0, _POOLING
    # `renorm` reads the running statistics, so the call gets copies of them. With a count of 0, it
    # leaves its batch's moments there.
    *_, pooled_count = updates
    copies = [t.to(pooled_count.dtype, copy=True) for t in (mean, var)]
    return *copies, torch.zeros_like(pooled_count), 0.0, _POOLING


def _moments(mean: Tensor, var: Tensor, count: Tensor) -> formulas.Moments[TensorTerm]:
    mean, var = (torch.where(count > 0, t, 0) for t in (mean, var))
    return formulas.Moments(*map(TensorTerm, (count, mean, torch.zeros_like(mean), var)))


def _add_to_pool(pool: tuple[Tensor, ...], mean: Tensor, var: Tensor, count: Tensor) -> None:
    """After a call with `renorm`, merge its moments into the pool from `redirected`'s copies."""
    joined = formulas.merge(_moments(*pool), _moments(mean, var, count))
    for target, field in zip(pool, (joined.mean, joined.var, joined.size), strict=True):
        target.copy_(field.array)


def is_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, compat.InstanceNormBase)


def tensors_of(layer: Any) -> tuple[Any, ...]:
    """As `tables.tensors_of_norm`, but without an instance norm's counter, which is never used."""
    *vectors, count, counter = tables.tensors_of_norm(layer)
    return (*vectors, None, None) if is_instance_norm(layer) else (*vectors, count, counter)


def _counts_by_channel(module: Any, mean: Any) -> bool:
    """Whether a cumulative mean can leave out of its count the batches that a channel skips."""
    if type(mean) is not Tensor or mean.is_meta or context.is_exporting():
        return False
    if context.is_compiling():
        return module.bnorm_skipped is not None and module.bnorm_skipped.shape == mean.shape
    return not (context.is_recording() or compat.has_dispatch_modes())


def call_of(
    module: Any, x: Any, activation: Act | None, saves_like_pytorch: bool, is_patched: bool = False
) -> NormCall:
    """Describe the layer's call on `x`. None stands for an input with several values a channel.

    `is_patched` says that a patch has replaced the function which PyTorch's own layer would call.
    """
    mean, var, weight, bias, count, counter = tables.tensors_of_norm(module)
    training, chosen, ranks = module.training, Options.of(module), ALONE
    if is_instance_norm(module):
        chosen, count, counter = chosen._replace(ghost=1), None, None
    if training and module.bnorm_is_synchronized:
        ranks = collectives.describe(module.process_group)
    if training and not module.track_running_stats:
        mean = var = count = counter = None
    if not training and mean is None and var is None:
        # As in PyTorch, it then takes the batch's statistics. `recalibrate` relies on that.
        training, chosen = True, chosen._replace(renorm=None, on_single="raise")
    # PyTorch's synchronized norm does not call that function either.
    backend = PATCHED if is_patched and ranks[1] == 1 else module.backend
    settings = Settings(
        training, (module.axis,), activation, backend, saves_like_pytorch, *ranks, chosen
    )
    if chosen.on_single != "raise" and mean is not None and not context.is_exporting():
        settings = settings.for_input(x)
    if not (settings.training and module.training):
        count = counter = None
    afterwards: tuple[Any, ...] = ()
    updates = blocks.updates_of(module) if settings.training and mean is not None else None
    is_cumulative = module.momentum is None and counter is not None and count is None
    may_skip = chosen.skip_nonfinite and updates is None and not is_patched
    if is_cumulative and may_skip and _counts_by_channel(module, mean):
        count = statistics.batches_taken(module, mean, counter)
        afterwards = (partial(statistics.note_skipped, module, count, counter),)
    momentum = statistics.momentum_of(module, count, counter)
    if updates is not None:
        mean, var, count, momentum, held = redirected(module, updates, mean, var, count, momentum)
        settings = settings._replace(options=Options._make(chosen[:_KEYWORD_COUNT] + held))
        counter = None
        if settings.options.pooled and chosen.renorm is not None:
            afterwards = (partial(_add_to_pool, updates, mean, var, count),)
    vectors, padding = (mean, var, weight, bias, count), blocks.padding_of(module)
    call = NormCall(vectors, counter, momentum, module.eps, settings, padding, afterwards)
    return first_runs.as_in_first_run(call, module)
