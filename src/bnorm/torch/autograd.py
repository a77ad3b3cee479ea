"""What a fused norm keeps for backward, and its backward pass: for the eager function and the
custom operator alike."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from bnorm.torch import context, standard
from bnorm.torch.options import Act, Options
from torch import Tensor

# (x, mask, residual, z, dy, statistics), the gradients wanted, the order, the options.
Kernel = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[int, ...], Options], list[Any] | None]

# Positions among a call's tensors, followed by y, z and None.
_X, _MASK, _RESIDUAL, _, _, _WEIGHT, _BIAS, _, _Y, _Z, _NOTHING = range(11)


def differentiates(tensors: tuple[Any, ...]) -> bool:
    inputs = (tensors[i] for i in (_X, _RESIDUAL, _WEIGHT, _BIAS))
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _needs_x(tensors: tuple[Any, ...], options: Options) -> bool:
    """For the norm's own gradients."""
    weight = tensors[_WEIGHT]
    return options.mode == "batch" or (weight is not None and weight.requires_grad)


def _reads_z(tensors: tuple[Any, ...], options: Options) -> bool:
    """Whether backward reads z rather than forming it again from x and the residual."""
    if not options.as_unfused or options.activation is None:
        return False
    return tensors[_RESIDUAL] is not None or not _needs_x(tensors, options)


def stores_z(tensors: tuple[Any, ...], options: Options) -> bool:
    """ReLU has the same slope at its output as at its input, and PyTorch's keeps the output too."""
    return (
        differentiates(tensors) and _reads_z(tensors, options) and options.activation != Act("relu")
    )


class Backward:
    """For forward calls of one kind. Running statistics are not kept, and so may change."""

    def __init__(
        self, tensors: tuple[Any, ...], order: tuple[int, ...], options: Options, has_z: bool
    ) -> None:
        self._order, self._options = order, options
        inputs = [tensors[i] for i in (_X, _RESIDUAL, _WEIGHT, _BIAS)]
        self._likes = [t if t is None else (tuple(t.shape), t.dtype) for t in inputs]
        weight, bias = (t is not None and t.requires_grad for t in inputs[2:])
        reads_z = _reads_z(tensors, options)
        forms_z = options.activation is not None and not reads_z
        self._has_z = has_z
        self._kept = itemgetter(
            _X if forms_z or _needs_x(tensors, options) else _NOTHING,
            _MASK,
            _RESIDUAL if forms_z else _NOTHING,
            _Z if has_z else _Y if reads_z else _NOTHING,
            # The statistics hold copies of these two, which serve only higher derivatives.
            _WEIGHT if weight else _NOTHING,
            _BIAS if bias and forms_z else _NOTHING,
        )

    def keep(self, ctx: Any, tensors: tuple[Any, ...], results: list[Any], eps: float) -> None:
        y, z, statistics = results
        ctx.kept = self, statistics, eps
        ctx.save_for_backward(*self._kept((*tensors, y, z, None)))
        if self._has_z:
            ctx.set_materialize_grads(False)

    @staticmethod
    def run(
        ctx: Any, dy: Tensor | None, dz: Tensor | None, needed: Any, kernel: Kernel
    ) -> list[Any]:
        """The gradients by x, residual, weight and bias. Only higher derivatives have a `dz`."""
        self, statistics, eps = ctx.kept
        options = self._options
        if dy is None:
            if dz is None:
                return [None] * 4
            dy = torch.zeros_like(dz)
        saved = x, mask, residual, z, _, _ = ctx.saved_tensors
        wanted = [like if need else None for like, need in zip(self._likes, needed, strict=False)]

        if dz is None and not torch.is_grad_enabled() and not context.is_transforming():
            passes_dy = options.activation is None and mask is None and wanted[1] is not None
            asked = (wanted[0], None if passes_dy else wanted[1], wanted[2], wanted[3])
            # Where x was not kept, no gradient that is asked for depends on it.
            tensors = (dy if x is None else x, mask, residual, z, dy, statistics)
            if (results := kernel(tensors, asked, self._order, options)) is not None:
                if passes_dy:
                    results[1] = dy
                return results
        exact = standard.backward(dy, dz, saved, torch.as_tensor(statistics), eps, options)
        return [
            like and g.reshape(like[0]).to(like[1]) for g, like in zip(exact, wanted, strict=True)
        ]
