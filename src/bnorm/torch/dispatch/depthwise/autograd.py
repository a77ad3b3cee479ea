"""The autograd function of a depthwise convolution together with the norm before it."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from bnorm.core.formulas import Statistics
from bnorm.torch import compat, context, switch
from bnorm.torch.dispatch import functional
from bnorm.torch.dispatch.depthwise import plans
from bnorm.torch.dispatch.depthwise.convolution import Convolution, convolve
from bnorm.torch.options import NormCall, Settings
from bnorm.torch.tensors import is_plain


def _on_standard_operators(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> list[Any]:
    """Differentiates the steps one by one, for higher derivatives and for any `dy`."""
    kind, statistics, eps = ctx.kept
    setup, needed = kind.setup, dict(zip(plans.DIFFERENTIATED, ctx.needs_input_grad, strict=False))
    is_differentiated_again = is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One saved tensor may depend on another. Views have no paths but those that are made here.
        aliases: list[Any] = [t if t is None else t.view_as(t) for t in saved]
        x, kernel, weight, bias = aliases
        z = x
        if setup.before is not None:
            used = Statistics(*torch.from_numpy(statistics))
            running = used.mean, (used.inv_std**-2 - eps).clamp(min=0)
            dtype = torch.promote_types(x.dtype, torch.float32)
            is_given = setup.before.mode != "batch"
            vectors = [t.to(dtype) if is_given else None for t in running]
            vectors += [t if t is None else t.to(dtype) for t in (weight, bias)]
            settings = Settings(not is_given, activation=setup.activation)
            z = functional.run(NormCall((*vectors, None), None, 0.0, eps, settings), x, None, None)
        y = convolve(z, Convolution(kernel.to(x.dtype), None, setup.geometry))
    inputs = dict(zip(("x", "kernel", "weight", "bias"), aliases, strict=True))
    asked = {name: t for name, t in inputs.items() if needed[name]}
    found = {}
    if asked:
        gradients = torch.autograd.grad(
            y, [*asked.values()], dy, create_graph=is_differentiated_again
        )
        found = dict(zip(asked, gradients, strict=True))
    if needed["kernel_bias"]:
        others = [axis for axis in range(dy.dim()) if axis != 1]
        found["kernel_bias"] = dy.sum(others, dtype=kind.dtypes["kernel_bias"])
    return [*map(found.get, plans.DIFFERENTIATED)]


def _on_kernels(ctx: Any, dy: Tensor, x: Tensor, kernel: Tensor) -> list[Any] | None:
    kind, statistics, _ = ctx.kept
    if not (is_plain(dy) and is_plain(x) and is_plain(kernel)):
        return None
    # Hooks on saved tensors can hand back anything.
    if (x.shape, kernel.shape, x.dtype, kernel.dtype, x.is_cpu and kernel.is_cpu) != ctx.expected:
        raise RuntimeError("a hook on saved tensors has returned something else than it was given")
    x, dy = (t.contiguous(memory_format=kind.memory_format) for t in (x, dy))
    tensors = x, kernel.contiguous(), dy
    call = plans.backward(kind, ctx.needs_input_grad, tensors)
    return call and call.run((*tensors, statistics))


class FusedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, kernel, _, weight, bias, (prepared, tensors, scalars) = arguments
        y, statistics = prepared.call.run(tensors, *scalars)
        ctx.kept = prepared.kind, statistics, scalars[0]
        ctx.expected = x.shape, kernel.shape, x.dtype, kernel.dtype, True
        ctx.save_for_backward(x, kernel, weight, bias)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if context.is_dynamo_compiling():
            return _outside_graphs(ctx, dy)
        saved, gradients = ctx.saved_tensors, None
        if not (is_grad_enabled() or switch.reasons or context.is_transforming()):
            gradients = _on_kernels(ctx, dy, *saved[:2])
        return *(gradients or _on_standard_operators(ctx, dy, saved)), None


apply = compat.direct_apply(FusedDepthwise)
# Compiled autograd would trace the kernels' Python.
_outside_graphs = compat.outside_graphs(FusedDepthwise.backward)
