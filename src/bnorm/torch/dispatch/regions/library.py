"""A region as a custom operator on flat lists of tensors, for `torch.compile`.

Its settings travel as text. As with a lone norm, the operator changes no input: it measures the
batch for each training norm, and the graph makes the update. An absent result is an empty tensor.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.core.graph import Node
from bnorm.core.layout import dense_strides
from bnorm.core.region import order_of
from bnorm.torch import compat, context
from bnorm.torch.dispatch import first_runs, memory, updates
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.dispatch.regions import autograd, describing, plans
from bnorm.torch.dispatch.regions.steps import (
    BUFFERS,
    WEIGHTS,
    ConvolutionStep,
    Cut,
    GateStep,
    NormStep,
    RegionSettings,
    Step,
    operand_names,
)
from bnorm.torch.options import Act
from bnorm.torch.tensors import is_plain
from bnorm.utilities.cache import REMEMBERED

# Whether a region is worthwhile is decided as if each dynamic size were this.
_USUAL_SIZE = 32


class _Recipe(NamedTuple):
    settings: RegionSettings
    present: tuple[bool, ...]
    """Which of a call's tensors and buffers the operator is given."""
    trains: tuple[bool, ...]
    """For each norm, whether it is training, and so measures the batch."""

    def as_text(self) -> str:
        autocast = self.settings.autocast and str(self.settings.autocast).removeprefix("torch.")
        return json.dumps(self._replace(settings=self.settings._replace(autocast=autocast)))  # type: ignore[arg-type]

    def spread(self, given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """A call's tensors and buffers from the operator's, with None for the absent ones."""
        rest, count = iter(given), len(operand_names(self.settings.steps).tensors)
        spread = [next(rest) if is_present else None for is_present in self.present]
        return spread[:count], spread[count:]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _as_step(plain: Any) -> Step:
    if len(plain) != len(NormStep._fields):
        return ConvolutionStep(*plain) if plain else GateStep()
    step = NormStep(*plain)
    if step.activation is None:
        return step
    act = Act(*step.activation)
    graph = act.graph and tuple(Node(*node) for node in act.graph)
    return step._replace(activation=act._replace(graph=graph))


@functools.lru_cache(REMEMBERED)
def _from_text(text: str) -> _Recipe:
    (steps, has_gradients, autocast, *rest), *flags = _tuples(json.loads(text))
    dtype = autocast and getattr(torch, autocast)
    return _Recipe(RegionSettings(tuple(map(_as_step, steps)), has_gradients, dtype, *rest), *flags)


def _spec(t: Tensor | None) -> TensorSpec | None:
    return None if t is None else TensorSpec(tuple(t.shape), t.stride(), t.dtype)


def _measuring(recipe: _Recipe, tensors: Sequence[Any], buffers: list[Any]) -> list[Tensor]:
    """Gives each training norm new statistics in `buffers`, which its update makes the batch's.

    It returns them as one tensor for each norm, with a row for the mean, variance and count.
    """
    names, batches = operand_names(recipe.settings.steps), []
    named = dict(zip(names.tensors, tensors, strict=True))
    for i, trains in enumerate(recipe.trains):
        own = slice(i * len(BUFFERS), (i + 1) * len(BUFFERS))
        number = int(names.buffers[own][0].removeprefix(BUFFERS[0]))
        kernels = [named[f"kernel{n}"] for n in range(number) if f"kernel{n}" in named]
        channels = kernels[-1].shape[0] if kernels else tensors[0].shape[1]
        if trains:
            batches.append(batch := tensors[0].new_zeros((3, channels), dtype=torch.float64))
            buffers[own] = *batch.unbind(), None
    return batches


def _forward(given: list[Tensor], eps: list[float], text: str) -> list[Tensor]:
    recipe = _from_text(text)
    (tensors, buffers), settings = recipe.spread(given), recipe.settings
    batches = _measuring(recipe, tensors, buffers)
    if isinstance(prepared := plans.forward(settings, tensors, buffers), Cut):
        raise ValueError(f"bnorm::region cannot run step {prepared.start}: {prepared.reason}")
    are_first = [first_runs.in_compiled_code((), (None, None))[1] for _ in batches]
    if prepared.kernels:
        memory.note_user(tensors[prepared.kernels[0]].untyped_storage())
    if prepared.needs_copy:
        tensors[0] = plans.dense(tensors[0], prepared.x_is_channels_last)
    y, kept = prepared.call.run((*tensors, *buffers), *_scalars(eps))
    kept = y.new_empty(0, dtype=torch.uint8) if kept is None else kept
    return [y, kept, y.new_full((), all(are_first), dtype=torch.bool), *batches]


def _scalars(eps: Sequence[float]) -> list[float]:
    return [scalar for own in eps for scalar in (own, 0.0)]


def _empty(like: Tensor, shape: Any, is_channels_last: bool) -> Tensor:
    strides = dense_strides(shape, order_of(is_channels_last, len(shape)))
    return like.new_empty_strided(shape, strides)


def _fake_forward(given: list[Tensor], eps: list[float], text: str) -> list[Tensor]:
    recipe, x = _from_text(text), given[0]
    tensors, buffers = recipe.spread(given)
    region = plans.saved_region(recipe.settings, [_spec(x), None, *map(_spec, tensors[WEIGHTS:])])
    y = _empty(x, describing.output_shape(region, tuple(x.shape)), region.y_is_channels_last)
    kept = x.new_empty(region.kept_bytes if region.keeps else 0, dtype=torch.uint8)
    return [y, kept, x.new_empty((), dtype=torch.bool), *_measuring(recipe, tensors, buffers)]


def _spread_saved(given: Sequence[Tensor], text: str) -> tuple[RegionSettings, list[Any]]:
    """The settings, and what `plans.backward` takes as saved."""
    settings, present, _ = _from_text(text)
    rest, count = iter(given), len(operand_names(settings.steps).tensors)
    flags = True, settings.reads_residual, *present[WEIGHTS:count], settings.reads_y, True
    return settings, [next(rest) if flag else None for flag in flags]


def _backward(given: list[Tensor], dy: Tensor, needed: list[bool], text: str) -> list[Tensor]:
    settings, saved = _spread_saved(given, text)
    if (gradients := plans.backward(settings, tuple(needed), saved, dy)) is None:
        raise ValueError("bnorm::region_backward takes only plain tensors on the CPU")
    return [*itertools.compress(gradients, needed)]


def _fake_backward(given: list[Tensor], dy: Tensor, needed: list[bool], text: str) -> list[Tensor]:
    settings, (x, _, *weights, _, _) = _spread_saved(given, text)
    assert settings.layouts is not None
    gradients: list[Any] = [
        _empty(t, tuple(t.shape), own) for t, own in zip((x, dy), settings.layouts, strict=True)
    ]
    gradients += [t if t is None else t.new_empty_strided(t.shape, t.stride()) for t in weights]
    return [*itertools.compress(gradients, needed)]


forward_op = torch.library.custom_op(
    "bnorm::region",
    _forward,
    mutates_args=(),
    schema="(Tensor[] tensors, float[] eps, str settings) -> Tensor[]",
)
backward_op = torch.library.custom_op(
    "bnorm::region_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor[] saved, Tensor dy, bool[] needed, str settings) -> Tensor[]",
)
forward_op.register_fake(_fake_forward)
backward_op.register_fake(_fake_backward)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (given, ctx.eps, ctx.text), (y, kept, *others) = inputs, output
    recipe = _from_text(ctx.text)
    (x, residual, *weights), settings = recipe.spread(given)[0], recipe.settings
    ctx.mark_non_differentiable(kept, *others)
    saved = x, *[residual] * settings.reads_residual, *weights, *[y] * settings.reads_y, kept
    ctx.save_for_backward(*(t for t in saved if t is not None))


def _gradients(ctx: Any, by_results: list[Tensor]) -> tuple[Any, ...]:
    recipe, dy, given = _from_text(ctx.text), by_results[0], [*ctx.saved_tensors]
    needed = [bool(need) for need in recipe.spread(ctx.needs_input_grad[0])[0]]
    settings, saved = _spread_saved(given, ctx.text)
    if autograd.needs_standard_operators():
        gradients = autograd.on_standard_operators(settings, needed, saved, dy, _scalars(ctx.eps))
    else:
        passes_dy = needed[1] and plans.passes_dy(settings)
        needed[1] &= not passes_dy
        found = iter(backward_op(given, dy, needed, ctx.text))
        gradients = [next(found) if need else None for need in needed]
        gradients[1] = dy if passes_dy else gradients[1]
    padded = itertools.chain(gradients, itertools.repeat(None))
    return [*itertools.compress(padded, recipe.present)], None if ctx.eps else [], None


forward_op.register_autograd(_gradients, setup_context=_setup)


@compat.constant_under_compile
def _decided(plain: Any, specs: Any, learned: Any, traced: Any) -> tuple[Any, ...]:
    """The operator's text and the bytes of each norm's input for an x of the `traced` shape, or
    else an empty text and the fields of a `Cut`."""
    settings = RegionSettings(tuple(map(_as_step, plain[0])), *plain[1:])
    names, of_buffers, *_ = operand_names(settings.steps)
    named = {n: TensorSpec(*t) for n, t in zip((*names, *of_buffers), specs, strict=True) if t}
    steps, trains = [*settings.steps], [norm.training for norm in settings.norms]
    if len(steps) == 1 and not any(trains) and isinstance(steps[0], NormStep):
        return "", 0, 1, "it is compiled, and the compiler fuses a norm with given statistics"
    for i, step in enumerate(settings.steps):
        if not isinstance(step, NormStep):
            continue
        norms = step.norm, step.residual_norm
        for norm in filter(None, norms):
            holds_back = norm.options.paused or norm.options.pooled
            if holds_back or (norm.training and norm.reads_statistics):
                return "", i, i + 1, "it is compiled, and reads or holds back its statistics"
        own, other = (norm and norm.with_options(skip_nonfinite=False) for norm in norms)
        steps[i] = step._replace(settings=own, residual_settings=other)
    # The compiler adds the gradients by x and by the residual itself.
    settings = settings._replace(steps=tuple(steps), adds_x=False)
    if isinstance(backend := plans.backend_of(settings, torch.device("cpu")), Cut):
        return "", *backend
    if isinstance(found := plans.settled(settings, named, learned, backend), Cut):
        return "", *found
    given = [not own and name in BUFFERS[:2] for own in trains for name in BUFFERS]
    present = *(name in named for name in names), *given
    region = replace(found[1], shape=describing.as_images(traced))
    sizes = plans.bytes_of_norms(region, named["x"])
    return _Recipe(found[0], present, tuple(trains)).as_text(), *sizes


@compat.constant_under_compile
def _are_factors(plain: Any) -> tuple[bool, ...]:
    names = operand_names(tuple(map(_as_step, plain)))
    return tuple(name.startswith("factor") for name in (*names.tensors, *names.buffers))


def constant(value: Any) -> Any:
    """The value in plain tuples, which the compiler can pass on. Its numbers become fixed."""
    # This module takes a while to import, and the compiler has done so already.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple([constant(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


def _usual_spec(t: Tensor, x: Tensor, may_be_copied: bool) -> tuple[Any, ...]:
    """The spec of x, the residual or a factor. A dynamic size that x has too is a usual one."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    shape = [*t.shape]
    for axis, (size, of_x) in enumerate(zip(t.shape, x.shape, strict=False)):
        if axis != 1 and not has_static_value(size):
            shape[axis] = _USUAL_SIZE if size == of_x else 0
    is_last = t.dim() > 2 and not t.is_contiguous() and t.stride(1) == 1
    if not may_be_copied and not (t.movedim(1, -1) if is_last else t).is_contiguous():
        shape[0] = 0
    usual = constant(tuple(shape))
    return usual, dense_strides(usual, order_of(is_last, t.dim())), t.dtype


def forward(
    settings: RegionSettings, tensors: list[Any], buffers: list[Any], scalars: list[Any]
) -> tuple[Tensor, tuple[int, ...]] | Cut:
    """Run the steps through `forward_op`, update the running statistics, and count the batch."""
    everything = [t for t in (*tensors, *buffers) if t is not None]
    is_usual = all([is_plain(t) and t.is_cpu for t in everything])  # noqa: C419
    is_usual = is_usual and all([t is None or t.dim() > 1 for t in tensors[:WEIGHTS]])  # noqa: C419
    if not is_usual or any([t is not None and t.requires_grad for t in buffers]):  # noqa: C419
        return Cut(0, len(settings.steps), "it has a tensor that is not plain memory on the CPU")
    learned = tuple([t is not None and t.requires_grad for t in tensors])
    specs: list[Any] = []
    plain = constant(settings)
    for t, is_factor in zip((*tensors, *buffers), _are_factors(plain[0]), strict=True):
        if t is None:
            specs.append(None)
        elif len(specs) < WEIGHTS or is_factor:
            specs.append(_usual_spec(t, tensors[0], not specs))
        else:
            specs.append(constant((tuple(t.shape), t.stride(), t.dtype)))
    text, *found = _decided(plain, tuple(specs), learned, context.traced_shape(tensors[0]))
    if not text:
        return Cut(*found)
    norms = settings.norms
    running = [buffers[i : i + len(BUFFERS)] for i in range(0, len(buffers), len(BUFFERS))]
    given = [t for t in tensors if t is not None]
    given += [
        t for norm, own in zip(norms, running, strict=True) if not norm.training for t in own[:2]
    ]
    y, _, is_first, *batches = forward_op(given, scalars[::2], text)
    for norm, own, momentum in zip(norms, running, scalars[1::2], strict=True):
        if norm.training:
            batch, (*vectors, counter) = batches.pop(0), own
            if vectors[0] is not None:
                updates.blend(
                    vectors, (batch[0], batch[1]), momentum, is_first, norm.options.skip_nonfinite
                )
            if counter is not None:
                counter.add_(is_first)
    return y, tuple(found)
