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
# The options `paused` and `pooled`, outside and inside the blocks that set them.
UPDATING, _PAUSING, _POOLING = (False, False), (True, False), (False, True)


def redirected(module: Any, mean: Any, var: Any, count: Any, momentum: Any) -> tuple[Any, ...]:
    """What stands in for those in a block that holds updates back, and the options that it sets."""
    if module.bnorm_updates is PAUSED:
        if Options(**options.of_layer(module)).reading_running_statistics:
            return mean, var, count, momentum, _PAUSING
        return None, None, None, 0.0, UPDATING
    if module.renorm is None:
        return *module.bnorm_updates, 0.0, _POOLING
    # It reads the running statistics. With a count of 0, it leaves its batch's moments in copies.
    *_, pooled_count = module.bnorm_updates
    copies = [t.to(pooled_count.dtype, copy=True) for t in (mean, var)]
    return *copies, torch.zeros_like(pooled_count), 0.0, _POOLING


def add_to_pool(pool: tuple[Tensor, ...], vectors: tuple[Any, ...]) -> None:
    """After a call with `renorm`, from the copies that `redirected` has made for it."""

    def moments(mean: Tensor, var: Tensor, count: Tensor) -> formulas.Moments[TensorTerm]:
        fields = (
            count,
            torch.where(count > 0, mean, 0),
            torch.zeros_like(mean),
            torch.where(count > 0, var, 0),
        )
        return formulas.Moments(*map(TensorTerm, fields))

    mean, var, _, _, count = vectors
    joined = formulas.merge(moments(*pool), moments(mean, var, count))
    for target, field in zip(pool, (joined.mean, joined.var, joined.size), strict=True):
        target.copy_(field.tensor)


def is_per_sample(module: nn.Module) -> bool:
    return isinstance(module, compat.InstanceNormBase)


def tensors_of(layer: Any) -> tuple[Any, ...]:
    """As `compat.tensors_of_norm`. An instance norm has a counter, but does not use it."""
    *vectors, count, counter = compat.tensors_of_norm(layer)
    return (*vectors, None, None) if is_per_sample(layer) else (*vectors, count, counter)


def call_of(module: Any, x: Any, activation: Act | None, saves_like_pytorch: bool) -> NormCall:
    """Without `x`, it is taken to have several values for each channel."""
    mean, var, weight, bias, count, counter = tensors_of(module)
    training, chosen, ranks = module.training, Options(**options.of_layer(module)), ALONE
    if is_per_sample(module):
        chosen = chosen._replace(ghost=1)
    if training and module.bnorm_is_synchronized:
        ranks = collectives.describe(module.process_group)
    fields = (module.axis,), activation, module.backend, saves_like_pytorch, *ranks
    if training and not module.track_running_stats:
        mean = var = count = counter = None
    if chosen.on_single != "raise" and mean is not None:
        training = training and not Settings(True, *fields, chosen).spares(x)
    if not training:
        count = counter = None
    momentum = statistics.momentum_of(module, count, counter)
    if training and mean is not None and module.bnorm_updates is not None:
        mean, var, count, momentum, held = redirected(module, mean, var, count, momentum)
        chosen, counter = chosen._replace(paused=held[0], pooled=held[1]), None
    if not training and mean is None and var is None:
        # As in PyTorch, it then takes the batch's statistics. `recalibrate` relies on that.
        training, chosen = True, chosen._replace(renorm=None, on_single="raise")
    settings = Settings(training, *fields, chosen)
    return NormCall((mean, var, weight, bias, count), counter, momentum, module.eps, settings)
