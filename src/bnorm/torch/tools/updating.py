"""Holding back the updates of a model's running statistics for a `with` block."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bnorm.core import formulas, options
from bnorm.torch import compat
from bnorm.torch.dispatch import devices, standard
from bnorm.torch.nn import blocks, statistics
from bnorm.torch.nn.layer_calls import tensors_of
from bnorm.torch.nn.norms import is_trainable_norm
from bnorm.torch.tools import coverage
from bnorm.torch.tools.conversion import check_model, converted_norms


def _tracking_norms(model: nn.Module, purpose: str) -> list[Any]:
    """Convert the model's norms, and return those that have running statistics to update."""
    norms = converted_norms(model, purpose, stacklevel=5).values()
    left = coverage.unconverted_instance_norms(model).items()
    tracking = {n: why for n, why in left if model.get_submodule(n).running_mean is not None}
    coverage.warn(tracking, purpose, stacklevel=4)
    return [norm for norm in norms if is_trainable_norm(norm) and norm.running_mean is not None]


@contextmanager
def pause_updates(model: nn.Module) -> Iterator[None]:
    """Inside the block norms compute what they would, but running statistics and counters stay.

    That also lets `torch.func` transform a model in training mode. Norms that have not been
    converted are converted first, and stay so.
    """
    check_model(model)
    with blocks.entered(dict.fromkeys(_tracking_norms(model, "be paused"), blocks.PAUSED)):
        yield


def _empty_pool(layer: Any) -> tuple[Tensor, ...]:
    """Return a pool that has seen no values: zeros for the mean, the variance and the count."""
    mean = layer.running_mean
    with torch.inference_mode(False):
        dtype = devices.widest(mean.device)
        return tuple(mean.new_zeros(mean.shape, dtype=dtype) for _ in range(3))


def _update_alike(pools: Mapping[Any, tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each buffer with its value after one update. A norm that saw no values makes none.

    The layers' channels are put end to end, since an update takes some sixty operators.
    """
    running, momenta, counters, cumulative = [], [], [], {}
    for layer in pools:
        mean, var, _, _, count, counter = tensors_of(layer)
        running.append([t for t in (mean, var, count) if t is not None])
        momentum = statistics.momentum_of(layer, count, counter)
        is_cumulative = layer.momentum is None and count is None and counter is not None
        if is_cumulative and layer.skip_nonfinite:
            cumulative[layer] = statistics.batches_taken(layer, mean, counter)
            momentum = 1 / (cumulative[layer] + 1)
        momenta.append(torch.zeros_like(pools[layer][0]) + momentum)
        counters.append(counter)
    buffers, lengths = [*zip(*running, strict=True)], [len(mean) for mean, *_ in running]
    old = [torch.cat(of_all_layers) for of_all_layers in buffers]
    fields = *zip(*pools.values(), strict=True), momenta
    wide = devices.widest(old[0].device)
    mean, var, size, momentum = (statistics.moved(torch.cat([*f]), old[0], wide) for f in fields)
    batch = formulas.Moments(size, mean, torch.zeros_like(size), var)  # type: ignore[type-var]
    updated = standard.updated(batch, old, momentum, options.Options.of(next(iter(pools))))
    for of_all_layers, new in zip(buffers, updated, strict=True):
        yield from zip(of_all_layers, new.split_with_sizes(lengths), strict=True)
    for layer, counter, seen in zip(pools, counters, size.split_with_sizes(lengths), strict=True):
        if counter is not None:
            yield counter, (counted := counter + seen.any())
        if layer in cumulative:
            statistics.note_skipped(layer, cumulative[layer] + (seen > 0), counted)


def _update(pools: Mapping[Any, tuple[Tensor, ...]]) -> None:
    """Update each layer from its pool. Layers with the same rule, dtypes and device go together."""
    alike: dict[Any, dict[Any, tuple[Tensor, ...]]] = defaultdict(dict)
    for layer, pool in pools.items():
        if is_trainable_norm(layer):  # It may have been reverted inside the block.
            statistics.widen_in_place(layer)
            mean, var, _, _, count, _ = tensors_of(layer)
            rule = layer.unbiased, layer.skip_nonfinite, count is None
            alike[rule, mean.dtype, var.dtype, mean.device, pool[0].device][layer] = pool
    statistics.store([result for group in alike.values() for result in _update_alike(group)])


@contextmanager
def pool_updates(model: nn.Module) -> Iterator[None]:
    """On leaving the block each norm makes one update, from the exact moments of all its batches.

    Every batch is still normalized with its own statistics, so the gradients are not those of one
    large batch. After an error there is no update. Norms that have not been converted are
    converted first.
    """
    check_model(model)
    for name, module in model.named_modules():
        label = coverage.label(name)
        is_norm = is_trainable_norm(module) or isinstance(module, compat.BatchNormBase)
        if is_norm and is_lazy(module.running_mean):
            raise ValueError(f"{label} cannot be pooled: it is lazy; call the model once first")
        if is_trainable_norm(module) and module.online and module.training:
            raise ValueError(f"{label} cannot be pooled: online=True normalizes with each update")
    # While an earlier block is open, that one gets the batches.
    layers = _tracking_norms(model, "be pooled")
    pools = {layer: _empty_pool(layer) for layer in layers if not layer.online}
    with blocks.entered(pools):
        yield
    with torch.no_grad():
        _update(pools)
