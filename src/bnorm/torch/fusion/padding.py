"""Recognizing code that only pads with zeros and perhaps convolves, as ported models often do.

Where the code is known to have no effects, it runs on a stand-in for its input. The stand-in has a
shape and no values, and notes what is asked of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bnorm.torch.dispatch.pad_widths import added
from bnorm.torch.fusion import effects
from bnorm.torch.fusion.effects import RefusedError

# These are the numbers of zeros before and after, for the last axis first, as `F.pad` takes them.
Widths = tuple[int, ...]


class PaddingTrace(NamedTuple):
    """What has been asked of a stand-in."""

    widths: Widths = ()
    convolution: tuple[Any, ...] | None = None
    """The arguments of `F.conv2d` after its input."""


def padded_shape(shape: tuple[int, ...], widths: Widths) -> tuple[int, ...]:
    growth = [*map(sum, zip(widths[::2], widths[1::2], strict=True)), *[0] * len(shape)]
    return tuple(size + growth[len(shape) - 1 - axis] for axis, size in enumerate(shape))


def _widths(rank: int, pad: Any, mode: Any = "constant", value: Any = None) -> Widths:
    """Return the widths of a call of `F.pad`. Refuse all but zeros added on the spatial axes."""
    is_zeros = mode == "constant" and (
        value is None or (type(value) in (int, float) and value == 0)
    )
    if not is_zeros or len(pad) % 2 or len(pad) > 2 * (rank - 2):
        raise RefusedError
    if not all(type(width) is int and width >= 0 for width in pad):
        raise RefusedError
    return tuple(pad)


def _convolution_arguments(
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, ...]:
    return weight, bias, stride, padding, dilation, groups


class _StandIn(Tensor):
    """An input that has a shape and no values, and notes how it is padded and convolved.

    It is a tensor, so that code which asks for its type goes the same way as for a real one.
    """

    noted: PaddingTrace
    unpadded: tuple[int, ...]

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if self.noted.convolution is not None:
            raise RefusedError
        return torch.Size(padded_shape(self.unpadded, self.noted.widths))

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.unpadded)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, *rest = args
        if type(x) is not cls or x.noted.convolution is not None:
            raise RefusedError
        if func is F.pad:
            widths = _widths(x.ndim, *rest, **kwargs or {})
            return _stand_in(x.unpadded, PaddingTrace(added(x.noted.widths, widths)))
        if func is (F.conv1d if x.ndim == 3 else F.conv2d):
            return _stand_in(
                x.unpadded,
                PaddingTrace(x.noted.widths, _convolution_arguments(*rest, **kwargs or {})),
            )
        raise RefusedError


with torch.inference_mode(False):
    _EMPTY = torch.empty(0, device="cpu")


def _stand_in(shape: tuple[int, ...], noted: PaddingTrace) -> _StandIn:
    result = _EMPTY.as_subclass(_StandIn)
    result.unpadded, result.noted = shape, noted
    return result


def may_pad(callee: Any) -> bool:
    """Whether calling this has no effects, so that `trace` can try it."""
    return not is_dynamo_compiling() and effects.may_only_pad(callee)


def trace(
    callee: Callable[..., Any], shape: tuple[int, ...], widths: Widths, args: Any, kwargs: Any
) -> PaddingTrace | None:
    """Find what a function, or a module without hooks, does to a tensor that is padded by `widths`.

    Return None if it may do anything but pad the tensor further and convolve it. `shape` is the
    tensor's shape before any padding.
    """
    if len(shape) not in (3, 4) or not may_pad(callee):
        return None
    try:
        result = callee(_stand_in(shape, PaddingTrace(widths)), *args, **kwargs)
    except Exception:  # If it is an error of the code's own, the real call will raise it again.
        return None
    return result.noted if type(result) is _StandIn else None
