"""The tensors and settings of a layer's call, from its attributes and the blocks around it."""

from typing import Any

import torch
from torch import Tensor, nn

from bnorm.core import formulas, options
from bnorm.core.options import Options
from bnorm.torch import compat
from bnorm.torch.dispatch import collectives
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.nn import statistics
from bnorm.torch.options import Act, NormCall, Settings

PAUSED = "paused"
# The process group and the number of ranks of a norm that is not synchronized.
ALONE = "", 1
# A layer holds only the options that are keywords. These tuples have the values of the rest:
# outside any block, inside `pause_updates`, and inside `pool_updates`.
_KEYWORD_COUNT = len(options.KEYWORDS)
UPDATING = Options()[_KEYWORD_COUNT:]
_PAUSING, _POOLING = Options(paused=True)[_KEYWORD_COUNT:], Options(pooled=True)[_KEYWORD_COUNT:]


def redirected(module: Any, mean: Any, var: Any, count: Any, momentum: Any) -> tuple[Any, ...]:
    """The mean, variance, count and momentum to use inside `pause_updates` or `pool_updates`.

    A fifth result has the values of the options that the block sets.
    """
    if module.bnorm_updates is PAUSED:
        if Options.of(module).option_reading_statistics:
            return mean, var, count, momentum, _PAUSING
        return None, None, None, 0.0, UPDATING
    if module.renorm is None:
        return *module.bnorm_updates, 0.0, _POOLING
    # `renorm` reads the running statistics, so the call gets copies of them. With a count of 0, it
    # leaves its batch's moments there.
    *_, pooled_count = module.bnorm_updates
    copies = [t.to(pooled_count.dtype, copy=True) for t in (mean, var)]
    return *copies, torch.zeros_like(pooled_count), 0.0, _POOLING


def _moments(mean: Tensor, var: Tensor, count: Tensor) -> formulas.Moments[TensorTerm]:
    mean, var = (torch.where(count > 0, t, 0) for t in (mean, var))
    return formulas.Moments(*map(TensorTerm, (count, mean, torch.zeros_like(mean), var)))


def add_to_pool(pool: tuple[Tensor, ...], vectors: tuple[Any, ...]) -> None:
    """After a call with `renorm`, merge its moments into the pool from `redirected`'s copies."""
    mean, var, _, _, count = vectors
    joined = formulas.merge(_moments(*pool), _moments(mean, var, count))
    for target, field in zip(pool, (joined.mean, joined.var, joined.size), strict=True):
        target.copy_(field.array)


def is_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, compat.InstanceNormBase)


def tensors_of(layer: Any) -> tuple[Any, ...]:
    """As `compat.tensors_of_norm`, but without an instance norm's counter, which is never used."""
    *vectors, count, counter = compat.tensors_of_norm(layer)
    return (*vectors, None, None) if is_instance_norm(layer) else (*vectors, count, counter)


def call_of(module: Any, x: Any, activation: Act | None, saves_like_pytorch: bool) -> NormCall:
    """Describe the layer's call on `x`. None stands for an input with several values a channel."""
    mean, var, weight, bias, count, counter = tensors_of(module)
    training, chosen, ranks = module.training, Options.of(module), ALONE
    if is_instance_norm(module):
        chosen = chosen._replace(ghost=1)
    if training and module.bnorm_is_synchronized:
        ranks = collectives.describe(module.process_group)
    if training and not module.track_running_stats:
        mean = var = count = counter = None
    if not training and mean is None and var is None:
        # As in PyTorch, it then takes the batch's statistics. `recalibrate` relies on that.
        training, chosen = True, chosen._replace(renorm=None, on_single="raise")
    fields = (module.axis,), activation, module.backend, saves_like_pytorch, *ranks
    settings = Settings(training, *fields, chosen)
    if mean is not None:
        settings = settings.for_input(x)
    if not (settings.training and module.training):
        count = counter = None
    momentum = statistics.momentum_of(module, count, counter)
    if settings.training and mean is not None and module.bnorm_updates is not None:
        mean, var, count, momentum, held = redirected(module, mean, var, count, momentum)
        settings, counter = (
            settings._replace(options=Options._make(chosen[:_KEYWORD_COUNT] + held)),
            None,
        )
    return NormCall((mean, var, weight, bias, count), counter, momentum, module.eps, settings)
