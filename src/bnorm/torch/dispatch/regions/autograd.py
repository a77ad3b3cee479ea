"""The autograd function of a region, and its backward pass on standard operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from bnorm.core.formulas import Statistics
from bnorm.torch import compat, context, stack, switch
from bnorm.torch.dispatch import facts, functional, gating, standard, terms
from bnorm.torch.dispatch.regions import plans
from bnorm.torch.dispatch.regions.steps import (
    ConvolutionStep,
    GateStep,
    NormStep,
    RegionSettings,
    activate,
    link_numbers,
    operand_names,
)
from bnorm.torch.options import NormCall, Settings

_SAMPLE_BYTES = 1024


def _norm_again(
    norm: Settings, z: Tensor, number: int, named: Mapping[str, Any], offsets: Sequence[int]
) -> Tensor:
    """Repeats the norm of that number without its update."""
    fields, dtype = len(Statistics._fields), torch.promote_types(z.dtype, torch.float32)
    kept, eps = named["kept"][offsets[number] :].view(torch.float64), named[f"eps{number}"]
    used = Statistics(*kept[: fields * z.shape[1]].view(fields, -1))
    is_given = norm.mode != "batch"
    running = used.mean, (used.inv_std**-2 - eps).clamp(min=0)
    vectors = [t.to(dtype) if is_given else None for t in running]
    vectors += [_cast(named[f"{name}{number}"], dtype) for name in ("weight", "bias")]
    settings = Settings(not is_given).with_options(ghost=norm.in_effect.ghost)
    if switch.reasons:
        return standard.forward((z, None, None, *vectors, None), 0.0, eps, settings)
    return functional.run(NormCall((*vectors, None), None, 0.0, eps, settings), z, None, None)


def _cast(t: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return t if t is None else t.to(dtype)


def _again(
    settings: RegionSettings, tensors: Sequence[Any], scalars: Sequence[float], kept: Tensor
) -> Any:
    """Computes the region step by step, without a residual that it has not saved, and without an
    activation whose slope it takes from y."""
    specs = [
        t if t is None else facts.TensorSpec(tuple(t.shape), t.stride(), t.dtype) for t in tensors
    ]
    names = operand_names(settings.steps)
    offsets = plans.saved_region(settings, specs).statistics_offsets
    named: dict[str, Any] = dict(zip(names.tensors, tensors, strict=True))
    named |= zip(names.scalars, scalars, strict=True)
    named["kept"], z, residual = kept, named["x"], named["residual"]
    for step, n in zip(settings.steps, link_numbers(settings.steps), strict=True):
        if isinstance(step, ConvolutionStep):
            own = (_cast(named[f"{name}{n}"], z.dtype) for name in ("kernel", "kernel_bias"))
            z = step.on_standard_operators(z, *own)
            continue
        if isinstance(step, GateStep):
            z = z * named[f"factor{n}"]
            continue
        leak = _cast(named.get(f"leak{n}"), z.dtype)
        z = _norm_again(norm, z, n, named, offsets) if (norm := step.norm) else z
        z = activate(z, step.activation, leak) if step.activates_first else z
        z = z * named[f"factor{n}"] if step.has_factor else z
        if norm := step.residual_norm:
            residual = _norm_again(norm, residual, n + 1, named, offsets)
        z = z + residual if step.has_residual and residual is not None else z
        if not (step.activates_first or (step.has_residual and settings.reads_y)):
            z = activate(z, step.activation, leak)
    return z


def on_standard_operators(
    settings: RegionSettings,
    needed: Sequence[bool],
    saved: Sequence[Any],
    dy: Tensor,
    scalars: Sequence[float],
) -> list[Any]:
    """Does `plans.backward` step by step, for higher derivatives and for any `dy`."""
    (*tensors, y, kept), last = saved, settings.steps[-1]
    if isinstance(last, NormStep) and y is not None:
        assert last.activation is not None
        dy = terms.through_activation(dy, y, last.activation)
    is_differentiated_again = is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # One saved tensor may depend on another. Views have no paths but those that are made here.
        aliases = [t if t is None else t.view_as(t) for t in tensors]
        for alias, need in zip(aliases, needed, strict=False):
            if need and alias is not None:
                alias.requires_grad_()  # Its weight may have been frozen since.
        z = _again(settings, aliases, scalars, kept)
    asked = {i: t for i, t in enumerate(aliases) if t is not None and needed[i]}
    found = {1: dy} if needed[1] else {}
    if asked:
        gradients = torch.autograd.grad(
            z, [*asked.values()], dy, create_graph=is_differentiated_again
        )
        found |= zip(asked, gradients, strict=True)
    return [*map(found.get, range(len(aliases)))]


def needs_standard_operators() -> bool:
    """Whether this backward pass is differentiated or transformed, or bnorm is off."""
    return bool(is_grad_enabled() or switch.reasons or context.is_transforming())


def _sample_of(kept: Tensor, statistics_bytes: int) -> Tensor | None:
    """A copy of the start of what is kept, if a hook on saved tensors could round that.

    Rounded bytes would mean nothing. Backward then computes all again, from x and the statistics.
    """
    hooks = compat.saved_tensors_hooks()
    if hooks is None or (hooks is not NotImplemented and stack.is_checkpoint_hook(hooks[0])):
        return None
    return kept[: statistics_bytes + _SAMPLE_BYTES].clone()


def _starts_with(kept: Tensor, sample: Tensor) -> bool:
    is_alike = (kept.dtype, kept.dim(), kept.device) == (sample.dtype, 1, sample.device)
    return is_alike and torch.equal(kept[: len(sample)], sample)


class FusedRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, residual, *weights, (prepared, buffers, scalars) = arguments
        y, kept = prepared.call.run((x, residual, *weights, *buffers), *scalars)
        ctx.region = prepared.settings, scalars, _sample_of(kept, prepared.statistics_bytes)
        residual = residual if prepared.reads_residual else None
        ctx.save_for_backward(x, residual, *weights, y if prepared.reads_y else None, kept)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if context.is_dynamo_compiling():
            return _outside_graphs(ctx, dy)
        (settings, scalars, sample), saved, gradients = ctx.region, ctx.saved_tensors, None
        if sample is not None and not _starts_with(saved[-1], sample):
            saved = *saved[:-1], sample
        elif not needs_standard_operators():
            gradients = plans.backward(settings, ctx.needs_input_grad, saved, dy)
            if gradients and type(settings.steps[0]) is GateStep and gradients[0] is not None:
                gating.note_product(saved[0])
        given = settings, ctx.needs_input_grad, saved, dy
        return *(gradients or on_standard_operators(*given, scalars)), None


apply = compat.direct_apply(FusedRegion)
# Compiled autograd would trace the kernels' Python.
_outside_graphs = compat.outside_graphs(FusedRegion.backward)
