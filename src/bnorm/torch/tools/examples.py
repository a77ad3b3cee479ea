"""Running a model on a user's example, without changing either."""

import copy
import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bnorm.torch import tables


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the value's tensors in order, looking into sequences, mappings and data classes."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def check(example: Any) -> None:
    if not isinstance(example, Tensor | tuple | Mapping):
        raise TypeError(
            f"example is a {type(example).__name__}, but must be a tensor, a tuple of arguments or "
            "a mapping of keywords; one argument of another kind is (argument,)"
        )


def copied(example: Any, change: Callable[[Tensor], Tensor] = lambda t: t) -> Any:
    """Return a copy of the example, since a model may change its input in place."""

    def copy_of(t: Tensor) -> Tensor:
        own = change(t.detach().clone()).requires_grad_(t.requires_grad)
        return own if t.is_leaf else own.clone()

    return copy.deepcopy(example, {id(t): copy_of(t) for t in tensors_in(example)})


def call(model: nn.Module, example: Any) -> Any:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


@contextmanager
def kept_random_state(model: nn.Module) -> Iterator[None]:
    """Restore the random state of PyTorch, NumPy and Python after the block."""
    gpus = {t.get_device() for t in (*model.parameters(), *model.buffers()) if t.is_cuda}
    with torch.random.fork_rng(sorted(gpus)), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        yield


@contextmanager
def kept_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model work on copies of its buffers inside the block, so its own do not change."""
    own = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not is_lazy(buffer)
    ]
    copies = {id(buffer): buffer.clone() for *_, buffer in own}
    with ExitStack() as undo:
        for module, name, buffer in own:
            undo.callback(tables.put_buffer, module, name, buffer)
            tables.put_buffer(module, name, copies[id(buffer)])
        yield


def difference(expected: Tensor, actual: Tensor) -> float:
    """Return the largest absolute difference. Equal infinities, and two NaNs, differ by 0."""
    if expected.shape != actual.shape:
        return math.inf
    a, b = _wide(expected), _wide(actual)
    apart = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs())
    return float(apart.nan_to_num(math.inf, math.inf).max()) if apart.numel() else 0.0


def magnitude(t: Tensor) -> float:
    """Return the tensor's largest finite absolute value."""
    sizes = _wide(t).abs().nan_to_num(0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _wide(t: Tensor) -> Tensor:
    return t.detach().to_dense().cpu().to(torch.complex128 if t.is_complex() else torch.float64)
