"""Estimating a model's running statistics anew, from the exact moments of many batches."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from bnorm.core import formulas
from bnorm.torch import compat
from bnorm.torch.dispatch import collectives, engine, functional, masks, standard
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.nn.norms import is_layer
from bnorm.torch.tools.conversion import M, check_known

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _merged(records: Iterable[Tensor]) -> Tensor:
    total, *others = (formulas.Moments(*map(TensorTerm, record)) for record in records)
    for other in others:
        total = formulas.merge(total, other)
    return torch.stack([field.tensor for field in total])


class _Observer:
    """The moments of all that one norm has been given."""

    def __init__(self, norm: Any) -> None:
        self.norm, self.batches = norm, 0
        self._running = norm.running_mean, norm.running_var
        self.moments = norm.running_mean.new_zeros(
            (len(formulas.Moments._fields), norm.num_features),
            dtype=standard.widest(norm.running_mean.device),
        )

    def _see(self, norm: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        x, mask, *_ = (*arguments, *(t for name, t in keywords.items() if name != "mask"), None)
        mask = keywords.get("mask", mask)
        axis = norm.axis if is_layer(norm) else 1
        compat.check_rank(norm, x)
        if x.shape[axis] != norm.num_features:
            raise ValueError(f"a norm of {norm.num_features} channels is given {tuple(x.shape)}")
        if not is_layer(norm) or mask is None:
            padding = masks.current(norm) if is_layer(norm) else None
            mask = padding and padding.lined_up(x, axis)
        mask = None if mask is None else functional.as_mask(mask)
        found = engine.moments(x, mask, axis)
        found = standard.moments(x, mask, axis) if found is None else found
        if is_layer(norm) and norm.skip_nonfinite:
            found = torch.where(found.isfinite().all(0), found, 0)
        self.moments, self.batches = _merged([self.moments, found]), self.batches + 1
        # In eval mode a norm without statistics takes the batch's, and neither updates nor syncs.
        if x.numel() > norm.num_features and not getattr(norm, "online", False):
            self._set((None, None))
        else:
            # The old statistics are the ones in doubt, and would mislead every later norm.
            _, mean, _, var = self.moments.to(self._running[0].dtype)
            self._set((mean, var))

    def _set(self, running: tuple[Any, Any]) -> None:
        self.norm.running_mean, self.norm.running_var = running

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self.norm.register_forward_pre_hook(self._see, with_kwargs=True):
                yield
        finally:
            self._set(self._running)

    def results(self) -> Iterator[tuple[Tensor, Any]]:
        """Each buffer, and its new value."""
        norm, (size, mean, _, var) = self.norm, self.moments
        if not size.any():
            return
        online = is_layer(norm) and norm.online
        lost = int(not is_layer(norm) or (norm.unbiased and not online))
        yield norm.running_mean, torch.where(size > 0, mean, norm.running_mean)
        yield (
            norm.running_var,
            torch.where(size > lost, var * size / (size - lost), norm.running_var),
        )
        if norm.num_batches_tracked is not None:
            yield norm.num_batches_tracked, self.batches
        if getattr(norm, "running_count", None) is not None:
            yield norm.running_count, size if online else self.batches


def _unwrapped(model: nn.Module) -> nn.Module:
    """DistributedDataParallel would make every batch a collective."""
    inner = model.module if isinstance(model, _WRAPPERS) else compat.uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    parameters = inspect.signature(model.forward).parameters.values()
    needed = sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters)
    return model(*batch[: max(needed, 1)])


def _join_ranks(observers: list[_Observer], process_group: Any) -> None:
    groups: dict[tuple[str, int], list[_Observer]] = {}
    for observer in observers:
        own = getattr(observer.norm, "process_group", None)
        groups.setdefault(collectives.describe(process_group or own), []).append(observer)
    for (group, ranks), members in groups.items():
        if ranks > 1:
            device = members[0].moments.device
            joined = torch.cat([member.moments.to(device) for member in members], 1)
            parts = _merged(collectives.exchange(joined, group, ranks))
            counts = torch.tensor([member.batches for member in members], device=device)
            sizes = [member.norm.num_features for member in members]
            totals = collectives.add_up(counts, group).tolist()
            for member, part, total in zip(
                members, torch.split(parts, sizes, 1), totals, strict=True
            ):
                member.moments, member.batches = part, total


def _store(results: list[tuple[Tensor, Any]]) -> None:
    before = [buffer.clone() for buffer, _ in results]
    try:
        for buffer, value in results:
            buffer.copy_(torch.as_tensor(value))
    except BaseException:
        for (buffer, _), old in zip(results, before, strict=True):
            buffer.copy_(old)
        raise


def recalibrate(
    model: M,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    process_group: Any = None,
    progress: bool | None = None,
) -> M:
    """Set the running statistics to those of all that each norm is given, and return the model.

    Norms normalize with the statistics of this process's batch, and all else runs in eval mode.
    Frozen norms are left alone. After an error or an interrupt the model is as it was.

    Args:
        batches: A mapping is passed as keywords. Of a tuple or list, such as `(images, labels)`,
            the model gets as many items as its `forward` requires.
        forward: `forward(model, batch)`, for any other way to call it.
        process_group: Whose batches are joined at the end; all of its ranks must call this. By
            default it is each norm's own group, or else the default one. False joins none.
        progress: Whether to show a bar. By default it is shown on a terminal.
    """
    check_known(model, "be recalibrated")
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"batches is a {kind}, but must yield batches; one batch is [batch]")
    modules: list[Any] = [*model.modules()]
    observers = [
        _Observer(m)
        for m in modules
        if isinstance(m, compat.BatchNormBase)
        and m.running_mean is not None
        and getattr(m, "bnorm_frozen", None) is None
    ]
    console = Console(stderr=True)
    hidden = not (console.is_terminal if progress is None else progress)
    bar = track(batches, "Recalibrating", console=console, transient=True, disable=hidden)
    inner, seen = _unwrapped(model), 0
    with ExitStack() as undo, torch.no_grad():
        undo.callback(bar.close)  # type: ignore[attr-defined]
        if "torch._dynamo" in sys.modules:
            # A graph that is already compiled would pass over the hooks.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for observer in observers:
            undo.enter_context(observer.watching())
        for batch in bar:
            (forward or _call)(inner, batch)
            seen += 1
    if process_group is not False:
        _join_ranks(observers, process_group)
    if not any(observer.batches for observer in observers):
        if not seen:
            raise ValueError("batches is empty, or an iterator that has been used up")
        raise ValueError("the model called no norm that tracks statistics and is not frozen")
    with torch.no_grad():
        _store([result for observer in observers for result in observer.results()])
    return model
