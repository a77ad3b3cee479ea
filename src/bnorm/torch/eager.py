"""Ordinary calls, with as little Python as can be between the caller and the kernel."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.core.cache import REMEMBERED, Cache
from bnorm.torch import autograd, context, engine, recomputation
from bnorm.torch.call import Call
from bnorm.torch.options import BIAS, RESIDUAL, WEIGHT, Options, X


class Ready(NamedTuple):
    call: Call
    backward: autograd.Backward | None


# A guard knows the tensors of the last such call several times faster than a key could be built.
_forwards: Cache[Hashable, tuple[context.Guard, Ready]] = Cache(REMEMBERED)


def _key(tensors: tuple[Any, ...], options: Options) -> Hashable:
    return options, tensors[X].shape, torch.is_grad_enabled(), *map(type, tensors)


def recall(tensors: tuple[Any, ...], options: Options) -> Ready | None:
    """For an x that is exactly a `Tensor`."""
    known = _forwards.get(_key(tensors, options))
    return known[1] if known and known[0](tensors) else None


def prepare(tensors: tuple[Any, ...], options: Options) -> Ready | None:
    """None if no kernel suits the tensors."""
    if not all(t is None or context.is_plain(t) for t in tensors):
        return None
    has_z = autograd.stores_z(tensors, options)
    if (call := engine.forward_call(tensors, options, has_z)) is None:
        return None
    wanted = autograd.differentiates(tensors)
    ready = Ready(call, autograd.Backward(tensors, call.order, options, has_z) if wanted else None)
    _forwards.keep(_key(tensors, options), (context.guard(tensors), ready))
    return ready


def _run_backward(tensors: tuple[Any, ...], request: autograd.Request) -> list[Any] | None:
    if (last := request.last) is None or not last[0](tensors):
        call = engine.backward_call(tensors, request.asked, request.order, request.options)
        if call is None:
            return None
        last = request.last = context.guard(tensors[:-1]), call
    results: list[Any] = last[1].run(tensors, 1.0)
    return results


class FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, rest: Any) -> Any:
        (call, backward), tensors, eps, momentum = rest
        results = y, z, _ = call.run(tensors, eps, momentum)
        backward.keep(ctx, tensors, results, eps)
        return y if z is None else (y, z)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dz: Tensor | None = None) -> Any:
        return *ctx.kept[0].run(ctx, dy, dz, ctx.needs_input_grad, _run_backward), None


_apply = context.direct_apply(FusedBatchNorm)


def run(ready: Ready, tensors: tuple[Any, ...], momentum: Any, eps: float) -> Tensor:
    result: Any
    if type(momentum) is not float:
        momentum = ready.call.momentum(momentum, tensors[X])
    if ready.backward is None:
        result = ready.call.run(tensors, float(eps), momentum)
    else:
        rest = ready, tensors, float(eps), momentum
        arguments = tensors[X], tensors[RESIDUAL], tensors[WEIGHT], tensors[BIAS], rest
        if (hooks := recomputation.state.hooks) is None:
            result = _apply(*arguments)
        else:
            result = hooks.follow(lambda: _apply(*arguments), tensors, ready.call.options)
    y: Tensor = result if type(result) is Tensor else result[0]
    return y
