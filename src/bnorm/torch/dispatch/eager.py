"""Running eager calls, with as little Python as possible between the caller and the kernel."""

from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from bnorm.backends import ABILITIES, Miscompiled
from bnorm.core import checks, options
from bnorm.torch import compat, context
from bnorm.torch.dispatch import autograd, devices, engine, facts, keeping, ownership, recomputation
from bnorm.torch.dispatch.engine import PreparedForward, forwards
from bnorm.torch.options import BIAS, RESIDUAL, WEIGHT, Settings, X

_STRIDED = torch.strided
_RENORM = options.NAMES.index("renorm")


def prepare(tensors: tuple[Any, ...], counter: Any, settings: Settings) -> PreparedForward | None:
    """Prepare a call for `run`, or return None if no kernel suits the tensors.

    They must be plain, and the running statistics must need no gradient.
    """
    settings = settings.without_limits()

    def keep(order: tuple[int, ...], backend: str) -> keeping.Keeping | None:
        if not keeping.differentiates(tensors):
            return None
        stored = keeping.stores_z_and_gate(tensors, settings, backend)
        return keeping.Keeping(tensors, order, settings, stored, ABILITIES[backend].is_for_cpus)

    return engine.forward((settings, is_grad_enabled()), tensors, counter, settings, keep)


class FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, rest: Any) -> Any:
        call, kept, tensors, scalars = rest
        results = y, z, _, _ = call.run(tensors, *scalars)
        kept.keep(ctx, tensors, results, scalars[0])
        return y if z is None else (y, z)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dz: Tensor | None = None) -> Any:
        if context.is_dynamo_compiling():
            return _outside_graphs(ctx, dy, dz)
        counted = None
        if ctx.kept[0].may_overwrite_dy and type(dy) is Tensor and dy.layout is _STRIDED:
            counted = ownership.references(dy) if dy.nbytes >= ownership.FROM_BYTES else None
        return *autograd.backward(ctx, dy, dz, ctx.needs_input_grad, engine.backward, counted), None


_apply = compat.direct_apply(FusedBatchNorm)
# Compiled autograd would trace the kernels' Python.
_outside_graphs = compat.outside_graphs(FusedBatchNorm.backward)


def run(
    tensors: tuple[Any, ...],
    counter: Any,
    momentum: Any,
    eps: float,
    settings: Any,
    may_overwrite: bool = False,
    prepared: PreparedForward | None = None,
) -> Tensor | None:
    """Run a call and return y, or None if no call of this kind has been prepared.

    `settings` may be a plain tuple. With `may_overwrite`, y may be written over x.
    """
    if (limits := settings[-1][_RENORM]) is not None:
        limits = checks.limits("renorm", limits)
        settings = *settings[:-1], options.Options(*settings[-1]).without_limits()
    if prepared is None:
        key, found = (settings, is_grad_enabled()), facts.read(get_num_threads(), *tensors, counter)
        prepared = forwards.known.get((key, found)) or forwards.fill(key, found)
        if prepared is None or not eps > 0:
            return None
    call, in_place, kept, add_one, _ = prepared
    if type(momentum) is not float:
        momentum = prepared.momentum(momentum, tensors[X])
    scalars: tuple[Any, ...] = (
        (float(eps), momentum) if limits is None else (float(eps), momentum, *limits)
    )
    if add_one is None:
        scalars += (counter,)
    try:
        if kept is not None:
            rest = call, kept, tensors, scalars
            arguments = tensors[X], tensors[RESIDUAL], tensors[WEIGHT], tensors[BIAS], rest
            if (hooks := recomputation.state.hooks) is None:
                result = _apply(*arguments)
            else:
                result = hooks.follow(_apply, arguments, tensors)
            y: Tensor = result[0] if kept.has_z else result
        elif may_overwrite and in_place is not None:
            in_place.run(tensors, *scalars)
            y = tensors[X]
        else:
            y = call.run(tensors, *scalars)[0]
    except Miscompiled as error:
        settings = Settings(*settings)
        devices.give_up(tensors[X].device, settings.backend, settings.ranks, error)
        return None
    if counter is not None and add_one is not None:
        add_one(counter)
    return y
