"""`recompute`: hooks on saved tensors that keep a recipe in place of a norm's output."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.core import checks
from bnorm.torch import compat, context, stack
from bnorm.torch.dispatch import devices, engine
from bnorm.torch.dispatch.pad_widths import as_pairs
from bnorm.torch.options import MASK, RESIDUAL, X

# The hooks pack a saved tensor as a function that returns it.
Packed = Callable[[], Tensor]


class _ChangedError(RuntimeError):
    """A saved tensor has been written to."""


def _with_version_check(t: Tensor) -> Packed:
    """Keep `t` itself and check its version, which autograd does not do for what hooks pack."""
    kept, version = t.detach(), compat.version(t)

    def unpack() -> Tensor:
        if compat.version(kept) != version:
            raise _ChangedError(
                "a tensor that is needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {compat.version(kept)}, and was saved at {version}"
            )
        return kept

    return unpack


class _Recipe(NamedTuple):
    """How to compute a norm's output again from what the norm has saved.

    It is stored on the norm's node, which outlives backward, and so holds on to no tensor's data.
    """

    inputs: list["weakref.ref[Packed] | None"]
    statistics: Any
    request: engine.BackwardRequest
    shape: torch.Size
    counter: Tensor
    """An empty tensor that shares the output's version."""
    version: int

    @property
    def is_on_gpu(self) -> bool:
        return devices.abilities(self.counter.device, self.request.settings.backend).is_for_gpus

    def packed(self) -> Packed | None:
        """A function that rebuilds the output, or None if that has changed or an input is gone."""
        inputs: list[Any] = [reference and reference() for reference in self.inputs]
        lost = any(r is not None and i is None for r, i in zip(self.inputs, inputs, strict=True))
        if lost or compat.version(self.counter) != self.version:
            return None

        def rebuild() -> Tensor:
            with torch.no_grad():
                tensors = (*(unpack and unpack() for unpack in inputs), self.statistics)
                shape = tuple(tensors[X].shape)
                checks.same_shape("the saved input", shape, "the output", self.shape)
                return engine.output(tensors, self.request)

        return rebuild


def _padded(inner: Packed, t: Tensor, widths: list[int]) -> Packed:
    """A function that rebuilds `t` by padding what `inner` returns, with `F.pad`'s `widths`."""
    pairs = [(0, 0)] * (t.dim() - len(widths) // 2) + as_pairs(widths)
    inside = tuple(slice(a, size - b) for (a, b), size in zip(pairs, t.shape, strict=True))
    # Autograd has not kept the value that was filled in, but a corner of the result holds it.
    value = t.detach()[tuple(0 if before else -1 for before, _ in pairs)].clone()
    shape, strides = t.shape, t.stride()

    def pad() -> Tensor:
        y = inner()
        if y.stride() == strides and y.shape == shape:
            return y
        result = y.new_empty_strided(shape, strides)
        result[inside] = y
        for axis, part in enumerate(inside):
            for border in (slice(part.start), slice(part.stop, None)):
                result[(slice(None),) * axis + (border,)].fill_(value)
        return result

    return pad


def _has_the_same_bits(t: Tensor, rebuilt: Tensor) -> bool:
    if (t.shape, t.stride(), t.storage_offset()) != (rebuilt.shape, rebuilt.stride(), 0):
        return False
    words = torch.int64 if t.nbytes % torch.int64.itemsize == 0 else torch.int16
    return torch.equal(*(u.detach().as_strided([u.numel()], [1]).view(words) for u in (t, rebuilt)))


def _rebuilder(t: Tensor) -> Packed | None:
    """A function that rebuilds `t`, if it is a norm's output or a padded copy of one, or None.

    A write through `.data` or NumPy leaves no trace, so an output in doubt is rebuilt and compared.
    The host would have to wait for a GPU's answer, and so there such an output is kept.
    """
    if (recipe := getattr(t.grad_fn, "recipe", None)) is not None:
        packed: Packed | None = None if t.output_nr else recipe.packed()
        if t.grad_fn in (context.saving.untouched or ()):
            return packed
        if recipe.is_on_gpu:
            return None
    else:
        source, widths = compat.constant_padding(t)
        if not hasattr(source, "recipe") or source.recipe.is_on_gpu:
            return None
        if compat.version(t) or min(widths, default=0) < 0:
            return None
        inner = source.recipe.packed()
        packed = inner and _padded(inner, t, widths)
    try:
        return packed if packed and _has_the_same_bits(t, packed()) else None
    except _ChangedError:  # That only matters if a backward pass ever comes to the norm.
        return None


class _Hooks:
    """The hooks of one `recompute` block. What they cannot rebuild goes to any outer hooks."""

    def __init__(self) -> None:
        self._outer = compat.saved_tensors_hooks()
        self.recent: dict[int, Packed] | None = None
        """While a norm is being applied, what it has saved, by the tensors' ids."""

    def pack(self, t: Tensor) -> Packed:
        packed = self._as_recipe(t) or self._as_usual(t)
        if self.recent is not None:
            self.recent[id(t)] = packed
        return packed

    def _as_usual(self, t: Tensor) -> Packed:
        if self._outer is None:
            return _with_version_check(t)
        pack, unpack = self._outer
        held = pack(t)
        return lambda: unpack(held)

    @staticmethod
    def _as_recipe(t: Tensor) -> Packed | None:
        base = compat.base(t)
        if base.dtype != t.dtype or not t.requires_grad:
            return None
        if (whole := _rebuilder(base)) is None:
            return None
        geometry = t.shape, t.stride(), t.storage_offset()
        return lambda: whole().as_strided(*geometry)

    def follow(self, apply: Callable[..., Any], arguments: Any, tensors: tuple[Any, ...]) -> Any:
        """Apply a norm's function, and leave a recipe on its node if it has kept all the inputs."""
        recent: dict[int, Packed] = {}
        self.recent = recent
        try:
            result = apply(*arguments)
        finally:
            self.recent = None
        y: Any = result if type(result) is Tensor else result[0]
        inputs = [tensors[i] for i in (X, MASK, RESIDUAL)]
        if all(t is None or id(t) in recent for t in inputs):
            counter = y.detach()
            counter.data = y.new_empty(0)
            kept, statistics, _ = y.grad_fn.kept
            references = [None if t is None else weakref.ref(recent[id(t)]) for t in inputs]
            request = engine.request((y.dtype,), kept.order, kept.forward_settings)
            version = compat.version(y)
            y.grad_fn.recipe = _Recipe(references, statistics, request, y.shape, counter, version)
        return result


class _State(threading.local):
    hooks: _Hooks | None = None

    def __init__(self) -> None:
        self.outer: list[Any] = []
        """What held before each open block. As with PyTorch's hooks, any end pops the last."""


state = _State()


@contextmanager
def recompute() -> Iterator[None]:
    """Run forward passes inside it to keep less for backward, which may come after the block.

    Where a later operation would keep a norm's output, a view of it or a copy with constant
    padding, backward rebuilds that from the norm's input instead, with the same bits.
    """
    outer = compat.saved_tensors_hooks()
    is_known = compat.COUNTS_VERSIONS and outer is not NotImplemented and not context.is_disabled()
    # Under checkpointing nothing is kept anyway.
    if not is_known or (outer and stack.is_checkpoint_hook(outer[0])):
        yield
        return
    state.outer.append((state.hooks, context.saving.untouched))
    state.hooks, context.saving.untouched = _Hooks(), set()
    try:
        with torch.autograd.graph.saved_tensors_hooks(state.hooks.pack, lambda unpack: unpack()):
            yield
    finally:
        state.hooks, context.saving.untouched = state.outer.pop()
