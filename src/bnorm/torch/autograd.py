"""What a fused norm keeps for backward, and its backward pass: for the eager function and the
custom operator alike."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import context, gates, standard
from bnorm.torch.options import BIAS, COUNT, MASK, RESIDUAL, WEIGHT, Options, X


@dataclass
class Request:
    """The shape and dtype, or None, of the gradients by x, residual, weight and bias."""

    wanted: tuple[Any, ...]
    asked: tuple[Any, ...]
    """Those that a kernel has to compute. The residual's may be dy itself."""
    order: tuple[int, ...]
    options: Options
    last: Any = None
    """For the kernel to remember its last call in."""


# Takes x, mask, residual, z, dy and the statistics. None if it cannot serve them.
Kernel = Callable[[tuple[Any, ...], Request], list[Any] | None]

# The positions of what follows a call's tensors.
_Y, _Z, _NOTHING = range(COUNT + 1, COUNT + 4)


def differentiates(tensors: tuple[Any, ...]) -> bool:
    inputs = (tensors[i] for i in (X, RESIDUAL, WEIGHT, BIAS))
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _needs_x(tensors: tuple[Any, ...], options: Options) -> bool:
    """For the norm's own gradients."""
    weight = tensors[WEIGHT]
    return options.mode == "batch" or (weight is not None and weight.requires_grad)


def _is_gated(tensors: tuple[Any, ...], options: Options) -> bool:
    is_relu = options.activation is not None and options.activation.name == "relu"
    return is_relu and options.mode == "given" and not _needs_x(tensors, options)


def _reads_z(tensors: tuple[Any, ...], options: Options) -> bool:
    """Whether backward reads z rather than forming it again from x and the residual."""
    if not options.as_unfused or options.activation is None:
        return False
    return tensors[RESIDUAL] is not None or not _needs_x(tensors, options)


def stores_z(tensors: tuple[Any, ...], options: Options) -> bool:
    """Where PyTorch would keep the output instead, so does this."""
    keeps_output = options.activation is not None and options.activation.keeps_output
    return (
        differentiates(tensors)
        and _reads_z(tensors, options)
        and not (keeps_output or _is_gated(tensors, options))
    )


class Backward:
    """For forward calls of one kind. Running statistics are not kept, and so may change."""

    def __init__(
        self, tensors: tuple[Any, ...], order: tuple[int, ...], options: Options, has_z: bool
    ) -> None:
        self.order, self._options = order, options
        inputs = [tensors[i] for i in (X, RESIDUAL, WEIGHT, BIAS)]
        self._likes = [t if t is None else (tuple(t.shape), t.dtype) for t in inputs]
        weight, bias = (t is not None and t.requires_grad for t in inputs[2:])
        reads_z = _reads_z(tensors, options)
        forms_z = options.activation is not None and not reads_z
        if reads_z and not has_z and options.activation is not None:
            self._options = options._replace(activation=options.activation.of_output())
        # With nothing to sum, all that backward needs of a ReLU is where it was open.
        self._gated = _is_gated(tensors, options)
        if self._gated:
            self._options, reads_z, forms_z = options._replace(activation=None), False, False
        self._has_z = has_z
        self._is_linear = options.activation is None and tensors[MASK] is None
        self._requests: dict[tuple[bool, ...], Request] = {}
        self._kept = itemgetter(
            X if forms_z or _needs_x(tensors, options) else _NOTHING,
            MASK,
            RESIDUAL if forms_z else _NOTHING,
            _Z if has_z else _Y if reads_z else _NOTHING,
            # The statistics hold copies of these two, which serve only higher derivatives.
            WEIGHT if weight else _NOTHING,
            BIAS if bias and forms_z else _NOTHING,
        )

    def keep(self, ctx: Any, tensors: tuple[Any, ...], results: list[Any], eps: float) -> None:
        y, z, statistics = results
        ctx.kept = self, statistics, eps
        if self._gated:
            tensors = (tensors[X], gates.pack(y), *tensors[RESIDUAL:])
        ctx.save_for_backward(*self._kept((*tensors, y, z, None)))
        if self._has_z:
            ctx.set_materialize_grads(False)

    def _request(self, needed: tuple[bool, ...]) -> Request:
        wanted = tuple(
            like if need else None for like, need in zip(self._likes, needed, strict=False)
        )
        passes_dy = self._is_linear and wanted[1] is not None
        asked = (wanted[0], None if passes_dy else wanted[1], *wanted[2:])
        request = self._requests[needed] = Request(wanted, asked, self.order, self._options)
        return request

    def run(
        self,
        ctx: Any,
        dy: Tensor | None,
        dz: Tensor | None,
        needed: tuple[bool, ...],
        kernel: Kernel,
    ) -> list[Any]:
        """The gradients by x, residual, weight and bias. Only higher derivatives have a `dz`."""
        _, statistics, eps = ctx.kept
        if dy is None:
            if dz is None:
                return [None] * 4
            dy = torch.zeros_like(dz)
        saved = x, mask, residual, z, _, _ = ctx.saved_tensors
        if self._gated:
            mask = gates.unpack(mask, tuple(dy.shape), self.order)
            saved = (x, mask, *saved[2:])
        request = self._requests.get(needed) or self._request(needed)
        if dz is None and not torch.is_grad_enabled() and not context.is_transforming():
            # Where x was not kept, no gradient that is asked for depends on it.
            tensors = (dy if x is None else x, mask, residual, z, dy, statistics)
            if (results := kernel(tensors, request)) is not None:
                if request.asked[1] is not request.wanted[1]:
                    results[1] = dy
                return results
        used = torch.as_tensor(statistics, device=dy.device)
        exact = standard.backward(dy, dz, saved, used, eps, self._options)
        return [
            like and g.reshape(like[0]).to(like[1])
            for g, like in zip(exact, request.wanted, strict=True)
        ]
