"""Estimating a model's running statistics anew, from the exact moments of many batches."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.core import checks
from bnorm.torch import compat
from bnorm.torch.dispatch import collectives
from bnorm.torch.nn import statistics
from bnorm.torch.nn.recognition import is_norm
from bnorm.torch.nn.resets import is_frozen
from bnorm.torch.tools import coverage, examples
from bnorm.torch.tools.conversion import M, check_model
from bnorm.torch.tools.recalibration_observers import Observer, merged
from bnorm.utilities.progress import progress_bar

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any parallel or compiled wrappers.

    DistributedDataParallel would make every batch a collective.
    """
    inner = model.module if isinstance(model, _WRAPPERS) else compat.uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def _call(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, tuple | list):
        return examples.call(model, batch)
    parameters = inspect.signature(model.forward).parameters.values()
    needed = sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters)
    return model(*batch[: max(needed, 1)])


def _join_ranks(observers: list[Observer], process_group: Any) -> None:
    """Give each observer the moments and the count of batches of all the ranks in its group."""
    groups: dict[tuple[str, int], list[Observer]] = {}
    for observer in observers:
        own = getattr(observer.norm, "process_group", None)
        groups.setdefault(collectives.describe(process_group or own), []).append(observer)
    for (group, ranks), members in groups.items():
        if ranks > 1:
            device = members[0].moments.device
            joined = torch.cat([member.moments.to(device) for member in members], 1)
            sizes = [member.moments.shape[1] for member in members]
            parts = torch.split(merged(collectives.exchange(joined, group, ranks)), sizes, 1)
            counts = torch.tensor([member.batches for member in members], device=device)
            totals = collectives.add_up(counts, group).tolist()
            for member, part, total in zip(members, parts, totals, strict=True):
                member.moments, member.batches = part, total


def _holds_norms(module: nn.Module) -> bool:
    parts = (part for part in module.modules() if part is not module)
    return not is_frozen(module) and any(map(is_norm, parts))


def _unreached(model: nn.Module, observers: list[Observer], training: bool) -> dict[str, str]:
    """Map the name of each norm that will not be recalibrated to the reason and the remedy."""
    way_out = "use batches, or a forward=, that reach it"
    why = f"it was not called; {way_out}"
    if not training:
        why = f"it was not called in eval mode; pass training=True, or {way_out}"
    idle = {observer.norm for observer in observers if not observer.batches}
    unknown = coverage.gaps(model, follows_mode=True)
    return {
        name: why if module in idle else unknown[name]
        for name, module in model.named_modules()
        if module in idle or (name in unknown and not isinstance(module, compat.BatchNormBase))
    }


def recalibrate(
    model: M,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    process_group: Any = None,
    progress: bool | None = None,
    training: bool = False,
) -> M:
    """Set the running statistics to those of all that each norm is given, and return the model.

    Norms normalize with the statistics of this process's batch, and all else runs in eval mode.
    Frozen norms are left alone, and any other that is not reached gets a warning. After an error
    or an interrupt the model is as it was.

    Args:
        batches: A mapping is passed as keywords. Of a tuple or list, such as `(images, labels)`,
            the model gets as many items as its `forward` requires.
        forward: `forward(model, batch)`, for any other way to call it.
        process_group: Whose batches are joined at the end; all of its ranks must call this. By
            default it is each norm's own group, or else the default one. False joins none.
        progress: Whether to show a bar. By default it is shown on a terminal and in a notebook.
        training: Run the modules that hold norms in training mode, to reach norms that only
            training calls. Layers without norms, such as dropout, still run in eval mode.
    """
    check_model(model)
    training = checks.flag("training", training)
    coverage.check_convertible(model, "be recalibrated")
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"batches is a {kind}, but must yield batches; one batch is [batch]")
    norms: list[Any] = [m for m in model.modules() if isinstance(m, compat.BatchNormBase)]
    observers = [Observer(m) for m in norms if m.running_mean is not None and not is_frozen(m)]
    inner, seen = _unwrapped(model), 0
    with ExitStack() as undo, torch.no_grad():
        bar = undo.enter_context(progress_bar(progress))
        undo.enter_context(compat.without_compiled_code())
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = training and _holds_norms(module)
        for observer in observers:
            undo.enter_context(observer.watching())
        tracked: Any = bar.track(batches, description="Recalibrating")
        for batch in undo.enter_context(closing(tracked)):
            (forward or _call)(inner, batch)
            seen += 1
    if process_group is not False:
        _join_ranks(observers, process_group)
    if not any(observer.batches for observer in observers):
        if not seen:
            raise ValueError("batches is empty, or an iterator that has been used up")
        raise ValueError("the model called no norm that tracks statistics and is not frozen")
    coverage.warn(_unreached(model, observers, training), "be recalibrated", stacklevel=2)
    with torch.no_grad():
        statistics.store([result for observer in observers for result in observer.results()])
    return model
