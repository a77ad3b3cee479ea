"""Which tensors the kernels can take, and in which order PyTorch lays out a norm's output."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnorm.activations import NAMES
from bnorm.core.dtypes import Shape
from bnorm.core.layout import is_dense, memory_order
from bnorm.torch import context
from bnorm.utilities.cache import REMEMBERED, Cache

PLAIN_TYPES = (Tensor, nn.Parameter)
DEVICES = ("cpu", "cuda")

# What a fused norm does in place of PyTorch, and so what a subclass must leave to PyTorch.
_ACTIVATIONS = [getattr(o, name) for o in (F, torch, Tensor) for name in NAMES if hasattr(o, name)]
_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)
_only_carries_metadata: Cache[type, bool] = Cache(REMEMBERED)


def is_plain(t: Any) -> bool:
    """Whether `t` looks like an ordinary strided tensor, by tests that `torch.compile` follows."""
    return (
        type(t) in PLAIN_TYPES
        and t.device.type in DEVICES
        and t.layout == torch.strided
        and not t.is_nested
    )


class _Interceptor(TorchFunctionMode):
    """A mode that returns `answer` for a call of `function` on `given`, and runs all others."""

    def __init__(self, function: Callable[..., Any], given: Tensor, answer: Tensor) -> None:
        super().__init__()
        self._function, self._given, self._answer = function, given, answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `F.tanh` and `+` arrive as the methods that they call.
        is_same = func.__name__.strip("_") == self._function.__name__.strip("_")
        if is_same and args[0].data_ptr() == self._given.data_ptr():
            return self._answer
        return func(*args, **(kwargs or {}))


def _passes_on(t: Tensor, function: Callable[..., Any], *rest: Any) -> bool:
    """Whether `t`'s subclass hands `function` to PyTorch, and returns the values that it gets."""
    plain = t.as_subclass(Tensor)
    answer = torch.empty_like(plain)
    with _Interceptor(function, plain, answer):
        result = t.__torch_function__(function, (type(t),), (t, *rest), {})  # type: ignore[no-untyped-call]
    return bool(result.as_subclass(Tensor).data_ptr() == answer.data_ptr())


def only_carries_metadata(t: Any) -> bool:
    """Whether `t` is of a subclass that leaves all computing to PyTorch.

    The first tensor of each class is tried on every function that a fused norm stands for.
    """
    cls = type(t)
    if cls in PLAIN_TYPES or not isinstance(t, Tensor) or context.is_compiling():
        return False
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ or context.is_transforming():
        return False
    if (known := _only_carries_metadata.get(cls)) is not None:
        return known
    try:
        if not is_plain(plain := t.as_subclass(Tensor)) or plain.numel() == 0:
            return False
        with torch.no_grad():
            known = (
                _passes_on(t, F.batch_norm, None, None, None, None, True)
                and all(_passes_on(t, function, t) for function in _ADDITIONS)
                and all(_passes_on(t, function) for function in _ACTIVATIONS)
            )
    except Exception:  # The subclass's own version of a function has refused the arguments.
        known = False
    return _only_carries_metadata.keep(cls, known)


def through_subclass(function: Callable[..., Any], *given: Any, asked: Any = None) -> Any:
    """Call the function on plain tensors, as one that their subclasses see in `__torch_function__`.

    So they give the result the class and metadata that they like. Only those among `asked` have a
    say, if that is given.
    """

    def batch_norm(*tensors: Any) -> Any:
        return function(
            *(t.as_subclass(Tensor) if only_carries_metadata(t) else t for t in tensors)
        )

    asked = [t for t in asked or given if torch.overrides.has_torch_function((t,))]
    if not asked:
        return batch_norm(*given)
    return torch.overrides.handle_torch_function(batch_norm, asked, *given)


def _is_nearly_in_order(shape: Shape, strides: Shape, order: tuple[int, ...]) -> bool:
    """PyTorch's test of whether a tensor with gaps counts as channels last."""
    if strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for axis in reversed(order):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def suggested_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """The order of axes, channels first or last, that a PyTorch convolution infers from strides."""
    plain = tuple(range(len(shape)))
    last = (0, *plain[2:], 1)
    return last if _is_nearly_in_order(shape, strides, last) else plain


def output_order(shape: Shape, strides: Shape, axis: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of the results, outermost first: PyTorch's choice if it has one, else x's own."""
    plain = tuple(range(len(shape)))
    if axis != (1,):
        return memory_order(shape, strides) if len(axis) == 1 else plain
    if len(shape) not in (4, 5) or is_dense(shape, strides):
        return plain
    last = (0, *plain[2:], 1)
    return last if is_dense(shape, strides, last) else suggested_order(shape, strides)
