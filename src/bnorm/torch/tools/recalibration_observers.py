"""Gathering the exact moments of all that a norm is given, for `recalibrate`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from bnorm.core import formulas
from bnorm.torch import compat, context
from bnorm.torch.dispatch import devices, engine, functional, standard
from bnorm.torch.dispatch.terms import TensorTerm
from bnorm.torch.fusion.converted import Around, Conversion, conversion_of
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.nn import blocks, foreign, forwards
from bnorm.torch.nn.norms import is_trainable_norm, norm_of


def merged(records: Iterable[Tensor]) -> Tensor:
    """Merge moments of the same channels. Each tensor has one row for each field of `Moments`."""
    total, *others = (formulas.Moments(*map(TensorTerm, record)) for record in records)
    for other in others:
        total = formulas.merge(total, other)
    return torch.stack([field.array for field in total])


class _Watched(Tensor):
    """A norm's running mean, or a view of it, which notices being given to `F.batch_norm`."""

    observer: "Observer"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            x, mean, _ = args
            mean, var = mean.observer.see_slice(x, mean)
            return func(x, mean, var, **{**kwargs, "training": mean is None, "momentum": 0.0})
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        source = args[0] if args and isinstance(args[0], cls) else None
        return cls._handed_on(result, source)

    @classmethod
    def _handed_on(cls, result: Any, source: Any) -> Any:
        """Keep watching the results that are views of `source`, and make others plain tensors."""
        if type(result) in (tuple, list):
            return type(result)(cls._handed_on(part, source) for part in result)
        if isinstance(result, cls) and not hasattr(result, "observer"):
            if source is None or result.untyped_storage() is not source.untyped_storage():
                return result.as_subclass(Tensor)
            result.observer = source.observer
        return result


class Observer:
    """Gathers the moments of all that one norm is given."""

    def __init__(self, norm: Any) -> None:
        self.norm, self.batches = norm, 0
        self._running = norm.running_mean, norm.running_var
        self._moments: Tensor | None = None

    @property
    def moments(self) -> Tensor:
        """The moments so far, with a column for each channel. A lazy norm has none until called."""
        mean = self._running[0]
        if self._moments is not None:
            return self._moments
        shape = len(formulas.Moments._fields), 0 if is_lazy(mean) else len(mean)
        return torch.zeros(shape, dtype=devices.widest(mean.device), device=mean.device)

    @moments.setter
    def moments(self, moments: Tensor) -> None:
        self._moments = moments

    def _see(self, x: Tensor, mask: Any, axis: int, channels: Tensor) -> tuple[Any, Any]:
        """Merge in the moments of x, and return the mean and variance to normalize x with.

        Both are None if x is to be normalized with its own.
        """
        norm = self.norm
        if x.shape[axis] != len(channels):
            raise ValueError(f"a norm of {len(channels)} channels is given {tuple(x.shape)}")
        found = None if context.is_disabled() else engine.moments(x, mask, axis)
        found = standard.moments(x, mask, axis) if found is None else found
        if is_trainable_norm(norm) and norm.skip_nonfinite:
            # The mean and the variance have to be finite as they will be stored.
            found = torch.where(found[1:].to(self._running[0].dtype).isfinite().all(0), found, 0)
        self.moments = moments = self.moments
        moments[:, channels] = merged([moments[:, channels], found])
        self.batches += 1
        if x.numel() > len(channels) and not getattr(norm, "online", False):
            return None, None
        # The old statistics are the ones in doubt, and would mislead every later norm.
        _, mean, _, var = moments[:, channels].to(self._running[0].dtype)
        return mean, var

    def _channels(self) -> Tensor:
        return torch.arange(len(self._running[0]), device=self._running[0].device)

    def see_slice(self, x: Tensor, mean: Tensor) -> tuple[Any, Any]:
        """Like `_see`, for the channels that `mean`, a view of the running mean, covers."""
        channels = self._channels().as_strided(mean.shape, mean.stride(), mean.storage_offset())
        return self._see(x, None, 1, channels)

    def _before_call(self, norm: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        x, mask, *_ = (*arguments, *(t for name, t in keywords.items() if name != "mask"), None)
        mask = keywords.get("mask", mask)
        axis = norm.axis if is_trainable_norm(norm) else 1
        compat.check_rank(norm, x)
        if not is_trainable_norm(norm) or mask is None:
            padding = blocks.padding_of(norm) if is_trainable_norm(norm) else None
            mask = padding and padding.lined_up(x, axis)
        mask = None if mask is None else functional.as_mask(mask)
        # In eval mode a norm without statistics takes the batch's, and neither updates nor syncs.
        self._set(self._see(x, mask, axis, self._channels()))

    def _set(self, running: tuple[Any, Any]) -> None:
        self.norm.running_mean, self.norm.running_var = running

    def _watch_tensors(self, *_: Any) -> None:
        """Give the norm copies of its buffers, so that code around it cannot change its own."""
        if not is_lazy(self._running[0]):
            mean, var = (t.clone(memory_format=torch.contiguous_format) for t in self._running)
            watched = mean.as_subclass(_Watched)
            watched.observer = self
            self._set((watched, var))

    def _normalize(self, forward: Callable[..., Any], norm: Any, input: Tensor) -> Any:
        """Stand in for `super().forward`, in a subclass whose own code runs around that call."""
        training = norm.training
        self._before_call(norm, (input,), {})
        norm.training = False
        converted = norm_of(norm)
        y = converted.normalize(norm, input) if converted else forward(norm, input)
        norm.training = training
        self._watch_tensors()
        return y

    def _stand_in_for_super(self, undo: ExitStack) -> None:
        own, state = conversion_of(self.norm), vars(self.norm)
        methods = [Around(f, self._normalize, takes_more=True) for f in forwards.PYTORCHS_FORWARDS]
        if CONVERSION in state:
            undo.callback(state.update, {CONVERSION: own})
        else:
            undo.callback(state.pop, CONVERSION)
        state[CONVERSION] = watching = Conversion(methods, norm_of(self.norm))
        watching.methods = (own.methods if own else {}) | watching.methods

    @contextmanager
    def watching(self) -> Iterator[None]:
        norm = self.norm
        with ExitStack() as undo:
            undo.callback(self._set, self._running)
            self._watch_tensors()
            if getattr(foreign.describe(norm), "calls_super", False):
                self._stand_in_for_super(undo)
            else:
                before = norm.register_forward_pre_hook(self._before_call, with_kwargs=True)
                undo.enter_context(before)
                undo.enter_context(norm.register_forward_hook(self._watch_tensors))
            yield

    def results(self) -> Iterator[tuple[Tensor, Any]]:
        """Yield each of the norm's buffers with its new value, if the norm has seen any values."""
        norm, (size, mean, _, var) = self.norm, self.moments
        if not size.any():
            return
        online = is_trainable_norm(norm) and norm.online
        correction = int(not is_trainable_norm(norm) or (norm.unbiased and not online))
        yield norm.running_mean, torch.where(size > 0, mean, norm.running_mean)
        var = var * size / (size - correction)
        yield norm.running_var, torch.where(size > correction, var, norm.running_var)
        if norm.num_batches_tracked is not None:
            yield norm.num_batches_tracked, self.batches
        if getattr(norm, "running_count", None) is not None:
            yield norm.running_count, size if online else self.batches
