"""The backward pass of a fused norm, for the eager function and the custom operator alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from bnorm.torch import context, switch
from bnorm.torch.dispatch import engine, ownership, second_order
from bnorm.torch.dispatch.keeping import Keeping

# A kernel takes the arguments of `engine.backward`, and returns None if it cannot serve them.
Kernel = Callable[[tuple[Any, ...], engine.BackwardRequest], list[Any] | None]


def _request(
    keeping: Keeping, needed: tuple[bool, ...]
) -> tuple[engine.BackwardRequest, Any, bool]:
    """Work out, and remember in `keeping`, what a kernel has to compute for the `needed` inputs.

    It returns the request, a variant that may write dx over dy (or None if that is of no use), and
    whether dy is passed on as the residual's gradient.
    """
    dtypes = [dtype if need else None for dtype, need in zip(keeping.dtypes, needed, strict=False)]
    passes_dy = keeping.is_linear and dtypes[1] is not None
    dtypes[1] = None if passes_dy else dtypes[1]
    asked = tuple(dtypes), keeping.order, keeping.settings
    over_dy = None if passes_dy or dtypes[0] is None else engine.request(*asked, True)
    found = keeping.requests[needed] = engine.request(*asked), over_dy, passes_dy
    return found


def backward(
    ctx: Any,
    dy: Tensor | None,
    dz: Tensor | None,
    needed: tuple[bool, ...],
    kernel: Kernel,
    references: tuple[int, int] | None = None,
) -> list[Any]:
    """The gradients by x, residual, weight and bias. Only higher derivatives have a `dz`.

    `references` are dy's counts from `ownership.references`. If they show that only autograd holds
    dy, the kernel may write over it.
    """
    keeping, statistics, eps = ctx.kept
    if dy is None:
        if dz is None:
            return [None] * 4
        dy = torch.zeros_like(dz)
    saved = x, mask, residual, z, gate, _, _ = ctx.saved_tensors
    request, over_dy, passes_dy = keeping.requests.get(needed) or _request(keeping, needed)
    results = None
    if not (switch.reasons or context.is_transforming()):
        if is_grad_enabled() or dz is not None:
            if kernel is engine.backward:
                results = second_order.gradients(dy, dz, saved, statistics, eps, request)
        else:
            # Where x was not kept, no gradient that is asked for depends on it.
            inputs = dy if x is None else x, mask, residual, z, gate, dy, statistics
            is_ours = references and over_dy and ownership.is_held_only_by_autograd(dy, references)
            results = kernel(inputs, over_dy if is_ours else request)
    if results is None:
        results = second_order.on_standard_operators(dy, dz, saved, statistics, eps, request)
    if passes_dy:
        results[1] = dy
    if keeping.has_odd_shapes:
        pairs = zip(results[2:], ctx.shapes, strict=True)
        results[2:] = [
            None if gradient is None else gradient.view(shape) for gradient, shape in pairs
        ]
    return results
