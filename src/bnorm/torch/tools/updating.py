"""Holding back the updates of a model's running statistics for a `with` block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bnorm.core import formulas, options
from bnorm.torch import compat
from bnorm.torch.dispatch import standard
from bnorm.torch.nn import statistics
from bnorm.torch.nn.norms import PAUSED, is_layer
from bnorm.torch.tools import coverage
from bnorm.torch.tools.conversion import check_model, converted_norms


def _tracking(model: nn.Module, purpose: str) -> list[Any]:
    norms = converted_norms(model, purpose, stacklevel=5).values()
    return [norm for norm in norms if is_layer(norm) and norm.running_mean is not None]


@contextmanager
def _redirected(targets: Mapping[Any, Any]) -> Iterator[None]:
    before = {layer: layer.bnorm_updates for layer in targets}
    try:
        for layer, target in targets.items():
            vars(layer)["bnorm_updates"] = target
        yield
    finally:
        for layer, outer in before.items():
            if is_layer(layer):  # It may have been reverted inside the block.
                vars(layer)["bnorm_updates"] = outer


@contextmanager
def pause_updates(model: nn.Module) -> Iterator[None]:
    """Inside the block norms compute what they would, but running statistics and counters stay.

    That also lets `torch.func` transform a model in training mode. Norms that have not been
    converted are, and stay so.
    """
    check_model(model)
    with _redirected(dict.fromkeys(_tracking(model, "be paused"), PAUSED)):
        yield


def _empty_pool(layer: Any) -> tuple[Tensor, ...]:
    """The mean, the variance and the count of no values."""
    mean = layer.running_mean
    with torch.inference_mode(False):
        dtype = standard.widest(mean.device)
        return tuple(torch.zeros(mean.shape, dtype=dtype, device=mean.device) for _ in range(3))


def _results(layer: Any, pool: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each buffer and its value after one update, which a norm that saw no values does not make."""
    statistics.widen_in_place(layer)
    mean, var, _, _, count, counter = compat.tensors_of_norm(layer)
    pooled_mean, pooled_var, size = (t.to(mean.device) for t in pool)
    batch = formulas.Moments(size, pooled_mean, torch.zeros_like(size), pooled_var)  # type: ignore[type-var]
    running = [t for t in (mean, var, count) if t is not None]
    chosen = options.Options(**options.of_layer(layer))
    momentum = statistics.momentum_of(layer, count, counter)
    yield from zip(running, standard.updated(batch, running, momentum, chosen), strict=True)
    if counter is not None:
        yield counter, counter + size.any()


@contextmanager
def pool_updates(model: nn.Module) -> Iterator[None]:
    """On leaving the block each norm makes one update, from the exact moments of all its batches.

    Every batch is still normalized with its own statistics, so the gradients are not those of one
    large batch. After an error there is no update. Norms that have not been converted are.
    """
    check_model(model)
    for name, module in model.named_modules():
        label = coverage.label(name)
        if isinstance(module, compat.BatchNormBase) and is_lazy(module.running_mean):
            raise ValueError(f"{label} cannot be pooled: it is lazy; call the model once first")
        if is_layer(module) and module.online and module.training:
            raise ValueError(f"{label} cannot be pooled: online=True normalizes with each update")
    # Inside another block, that one decides.
    layers = (layer for layer in _tracking(model, "be pooled") if layer.bnorm_updates is None)
    pools = {layer: _empty_pool(layer) for layer in layers if not layer.online}
    with _redirected(pools):
        yield
    with torch.no_grad():
        still_ours = (item for item in pools.items() if is_layer(item[0]))
        statistics.store([result for item in still_ours for result in _results(*item)])
