"""Checks of a forward call's tensors, and the dtype and memory order of its results.

Only metadata is read, so all of this also works under `torch.compile`.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor

from bnorm.core import checks
from bnorm.core.dtypes import Shape
from bnorm.core.layout import samples_first
from bnorm.core.options import DEFAULT
from bnorm.torch import tensors as torch_tensors
from bnorm.torch.dispatch import standard
from bnorm.torch.options import MEAN, Settings

FLOATS = (*standard.HALF_DTYPES, torch.float32, torch.float64)
_VECTORS = ("running_mean", "running_var", "weight", "bias", "running_count")


def check(tensors: tuple[Any, ...], settings: Settings) -> None:
    """Check what `F.batch_norm` does not know of, and so cannot refuse in its own words."""
    x, mask, residual, mean, var, *_ = tensors
    if isinstance(x, Tensor) and isinstance(residual, Tensor):
        torch.broadcast_shapes(x.shape, residual.shape)  # type: ignore[no-untyped-call]
    elif not isinstance(residual, NoneType | int | float | Tensor | torch.fx.Proxy):
        raise TypeError(f"residual is a {type(residual).__name__}, but must be a tensor")
    chosen = settings.options
    if chosen != DEFAULT:
        chosen.without_limits().validated()
        chosen.check_running_statistics(not settings.training or mean is not None)
    if settings.ranks > 1:
        chosen.check_synchronized()
    if not isinstance(x, Tensor) or (
        mask is None and standard.f_batch_norm_supports(tensors, settings)
    ):
        return
    shape = tuple(x.shape)
    axes = checks.channel_axes(settings.axis, shape)
    if x.dtype not in FLOATS:
        raise TypeError(f"input has dtype {x.dtype}, but must hold floats")
    if settings.in_effect.ghost is not None:
        checks.samples_on_axis_0(axes)
    if mask is not None:
        checks.mask_shape(tuple(mask.shape), shape, axes)
    elif settings.mode == "batch" and settings.ranks == 1:
        checks.enough_to_train(shape, axes, chosen.ghost)
    if (mean is None or var is None) and (settings.mode != "batch" or mean is not var):
        raise ValueError("running_mean and running_var are both needed here, but one is None")
    for name, vector in zip(_VECTORS, tensors[MEAN:], strict=True):
        if vector is not None:
            checks.parameter_shape(name, tuple(vector.shape), shape, axes, broadcast=False)
            if vector.dtype not in FLOATS:
                raise TypeError(f"{name} has dtype {vector.dtype}, but must hold floats")


def _dtypes_agree(x: Any, pairs: list[list[Any]]) -> bool:
    """Whether the dtypes obey PyTorch's rule, or are float32 statistics with 16-bit weights."""
    statistics, affine = [[t.dtype for t in pair] for pair in pairs]
    allowed = (x.dtype, torch.float32) if x.dtype in standard.HALF_DTYPES else (x.dtype,)
    return all(
        dtype in allowed and dtype == group[0] for group in (statistics, affine) for dtype in group
    ) and not (statistics and affine and statistics[0] != torch.float32 == affine[0])


def vectors_suit(x: Any, vectors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether a norm has the statistics that it needs, and dtypes that go with x's.

    `vectors` are in a call's order. Only dtypes are read, so these may also be `TensorSpec`s.
    """
    mean, var, weight, bias, count = vectors
    pairs = [[t for t in pair if t is not None] for pair in ((mean, var), (weight, bias))]
    # Statistics that have a count may be float64, whatever the rest is.
    is_wide = count is not None and all(t.dtype == torch.float64 for t in pairs[0])
    return len(pairs[0]) in ((0, 2) if settings.mode == "batch" else (2,)) and (
        settings.options.counts_values or _dtypes_agree(x, [[], pairs[1]] if is_wide else pairs)
    )


def kernels_accept(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether the kernels accept these tensors.

    Those that they refuse go to standard operators, which handle an empty input and raise PyTorch's
    own errors.
    """
    x, mask, _, mean, var, weight, bias, count = tensors
    rank = x.dim()
    if x.dtype not in FLOATS or (x.numel() == 0 and settings.ranks == 1) or rank > checks.MAX_RANK:
        return False
    if not all(-rank <= a < rank for a in settings.axis) or rank == 0:
        return False
    channels = 1
    for a in settings.axis:
        channels *= x.shape[a]
    return (
        all(t is None or t.device == x.device for t in tensors)
        and all(t is None or t.numel() == channels for t in (mean, var, weight, bias, count))
        and (
            settings.mode != "batch"
            or mask is not None
            or x.numel() > channels
            or settings.ranks > 1
        )
        and vectors_suit(x, tensors[MEAN:], settings)
    )


def can_fuse(x: Tensor, residual: Any) -> bool:
    """Whether the kernels can add this residual, with the result that PyTorch's add would give."""
    return (
        isinstance(residual, Tensor)
        and residual.shape == x.shape
        and residual.dtype in FLOATS
        and (residual.dtype != torch.float64 or x.dtype == torch.float64)
    )


def output_order(shape: Shape, strides: Shape, settings: Settings) -> tuple[int, ...]:
    order = torch_tensors.output_order(shape, strides, settings.axis)
    return order if settings.in_effect.ghost is None else samples_first(order)


def output_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
