"""A region's calls on tensors, decided once for each kind of call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from bnorm import backends
from bnorm.core import sizes
from bnorm.core.call import ArraySpec
from bnorm.core.plan import Host
from bnorm.core.region import Region, order_of
from bnorm.torch.dispatch import calls, engine, facts, threads
from bnorm.torch.dispatch.calls import DTYPES, TensorCall, TensorCalls
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.dispatch.regions import describing, memory
from bnorm.torch.dispatch.regions.steps import (
    WEIGHTS,
    Cut,
    NormStep,
    RegionSettings,
    link_numbers,
    operand_names,
)
from bnorm.torch.tensors import is_plain

_CPU = torch.device("cpu")
_CHANGED = "a hook on saved tensors has returned something else than it was given"


class Prepared(NamedTuple):
    call: TensorCall
    """Its `run((*tensors, *buffers), *scalars)` gives y and what is kept."""
    settings: RegionSettings
    """With its layouts, and with `has_gradients` only if there can be a backward pass."""
    needs_copy: bool
    """Whether x first has to be made dense."""
    x_is_channels_last: bool
    reads_y: bool
    statistics_bytes: int


# There is a table for each number of arguments of `facts.read`.
_tables: Callable[[str, int], TensorCalls[Any]] = functools.cache(lambda _, n: TensorCalls(n))


def forget() -> None:
    _tables.cache_clear()  # type: ignore[attr-defined]


def dense(tensor: Tensor, is_channels_last: bool) -> Tensor:
    """The tensor itself if it is dense with its channels there, or else such a copy."""
    if not is_channels_last:
        return tensor.contiguous()
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _tensor(shape: Any, region: Region, is_channels_last: bool) -> Callable[[], Tensor]:
    order = order_of(is_channels_last, len(shape))
    return calls.allocator(ArraySpec.dense(shape, region.dtypes["x"], order), _CPU)


def _call(
    region: Region,
    settings: RegionSettings,
    allowed: int,
    names: tuple[Sequence[str], Sequence[str]],
    results: Mapping[str, Callable[[], Any]],
) -> TensorCall:
    """`names` are those of the inputs and of the scalars that the call's `run` takes."""
    fixed = {"absent": None} | {
        f"constants{link}": calls.constants_of(step.activation)
        for step, link in zip(settings.steps, link_numbers(settings.steps), strict=True)
        if isinstance(step, NormStep)
    }
    return TensorCall(
        backends.bind(region, "cpu", Host(allowed, threads.executor, scratch=memory.scratch)),
        tuple(results.values()),
        calls.picker([*names[0], *results, *fixed, *names[1]], region.operands),
        tuple(fixed.values()),
        f"bnorm::{region.name}_{region.step}",
    )


def settled(
    settings: RegionSettings, named: Mapping[str, TensorSpec], learned: Sequence[bool]
) -> tuple[RegionSettings, Region] | Cut:
    """The settings with which the region runs, and that region; or else where it has to be cut.

    `learned` says which of the call's tensors need a gradient.
    """
    if settings.layouts is None and settings.has_gradients:
        steps = [any(learned[WEIGHTS + 2 * i :][:2]) for i in range(len(settings.steps))]
        steps[0] |= learned[0]
        steps[-1] |= learned[1]
        if any(steps) and (first := steps.index(True)):
            return Cut(first, first, "nothing before it needs a gradient")
        settings = settings._replace(has_gradients=any(steps))
    region = describing.region_of(settings, named)
    if isinstance(region, Cut):
        return region
    return settings._replace(layouts=(region.x_is_channels_last, region.y_is_channels_last)), region


def _decide(
    settings: RegionSettings, learned: list[bool], allowed: int, *given: Any
) -> Prepared | Cut:
    tensors, buffers, scalars = operand_names(settings.steps)
    named = {name: t for name, t in zip((*tensors, *buffers), given, strict=True) if t}
    if isinstance(found := settled(settings, named, learned), Cut):
        return found
    (settings, region), x = found, named["x"]
    results = {
        "y": _tensor(describing.output_shape(region, x.shape), region, region.y_is_channels_last),
        "kept": sizes.later(functools.partial, memory.kept, region.kept_bytes)
        if region.keeps
        else NoneType,
    }
    call = _call(region, settings, allowed, ((*tensors, *buffers), scalars), results)
    is_last = region.x_is_channels_last
    return Prepared(
        call,
        settings,
        not describing.lies_as(x, is_last),
        is_last,
        region.reads_y,
        region.statistics_offsets[-1],
    )


def unusual_step(
    settings: RegionSettings, tensors: Sequence[Any], buffers: Sequence[Any]
) -> Cut | None:
    """The first step with a tensor that the kernels cannot take, whatever its shape."""
    names, of_buffers, _ = operand_names(settings.steps)
    owners = {n: max(i - WEIGHTS, 0) // 2 for i, n in enumerate(names)}
    owners["residual"] = len(settings.steps) - 1
    for name, t in zip((*names, *of_buffers), (*tensors, *buffers), strict=True):
        if t is None:
            continue
        is_usual = is_plain(t) and t.is_cpu and facts.read(t) is not None
        if name in of_buffers:
            is_usual = is_usual and not (settings.has_gradients and t.requires_grad)
            is_usual = is_usual and (torch.is_inference_mode_enabled() or not t.is_inference())
        if not is_usual:
            step = owners[name if name in names else "weight" + name.lstrip(ascii_lowercase)]
            return Cut(step, step + 1, "it has a tensor that is not plain memory on the CPU")
    return None


def forward(
    settings: RegionSettings, tensors: Sequence[Any], buffers: Sequence[Any]
) -> Prepared | Cut:
    arguments = get_num_threads(), *tensors, *buffers
    table, found = _tables("forward", len(arguments)), facts.read(*arguments)
    if prepared := table.known.get((settings, found)) or table.fill(settings, found):
        return prepared  # type: ignore[no-any-return]
    if cut := unusual_step(settings, tensors, buffers):
        return cut
    learned = [t is not None and t.requires_grad for t in tensors]
    return table.decide(settings, arguments, "cpu", functools.partial(_decide, settings, learned))  # type: ignore[return-value]


def saved_region(settings: RegionSettings, saved: Sequence[Any]) -> Region:
    """The forward region, from the specs of what it has saved: its tensors, with y in the place of
    the residual."""
    named = zip(operand_names(settings.steps)[0], saved, strict=True)
    specs = {name: t for name, t in named if t and name != "residual"}
    if isinstance(region := describing.region_of(settings, specs, is_forward=False), Cut):
        raise RuntimeError(_CHANGED)
    return region


def _decide_backward(
    settings: RegionSettings, needed: tuple[bool, ...], allowed: int, *given: Any
) -> TensorCall:
    *saved, kept, dy = given
    region, (x, y, *weights) = saved_region(settings, saved), saved
    expected = describing.output_shape(region, x.shape), x.dtype
    is_as_left = (
        kept == ((region.kept_bytes,), (1,), torch.uint8) and (y is not None) == region.reads_y
    )
    if not is_as_left or any((t.shape, t.dtype) != expected for t in (y, dy) if t):
        raise RuntimeError(_CHANGED)
    results: dict[str, Any] = {
        "dx": _tensor(x.shape, region, region.x_is_channels_last),
        "dresidual": _tensor(dy.shape, region, region.y_is_channels_last),
    }
    names, dtypes = operand_names(settings.steps)[0], dict.fromkeys(results, DTYPES[x.dtype])
    for name, weight in zip(names[WEIGHTS:], weights, strict=True):
        # DistributedDataParallel wants a weight's own strides, even along an axis of length 1.
        spec = weight and ArraySpec(weight.shape, weight.strides, DTYPES[weight.dtype])
        results[f"d{name}"], dtypes[f"d{name}"] = (
            spec and calls.allocator(spec, _CPU),
            spec and spec.dtype,
        )
    # Without an activation, the gradient by the residual is dy itself.
    wanted = dict(zip(results, needed, strict=False)) | {"dresidual": needed[1] and region.reads_y}
    backward = region.for_backward({name: dtypes[name] for name in results if wanted[name]})
    results = {name: allocate if wanted[name] else NoneType for name, allocate in results.items()}
    inputs = "x", "y", *names[WEIGHTS:], "kept", "dy"
    return _call(backward, settings, allowed, (inputs, ()), results)


def backward(
    settings: RegionSettings, needed: tuple[bool, ...], saved: Sequence[Any], dy: Tensor
) -> list[Any] | None:
    """The gradients by a call's tensors, or None if one of those is not plain.

    `saved` has the call's tensors with y or None for the residual, and then what is kept.
    """
    assert settings.layouts is not None
    (x, y, *others), (x_is_last, y_is_last) = saved, settings.layouts
    if facts.read(x, y, dy) is None:
        engine.check_storage({"x": x, "dy": dy})
        return None
    inputs = (
        dense(x, x_is_last),
        y if y is None else dense(y, y_is_last),
        *others,
        dense(dy, y_is_last),
    )
    table, key = _tables("backward", 1 + len(inputs)), (settings, needed)
    found = facts.read(get_num_threads(), *inputs)
    if (call := table.known.get((key, found)) or table.fill(key, found)) is None:
        if not all(t is None or (is_plain(t) and t.is_cpu) for t in inputs):
            return None
        if not all(t is None or t.is_contiguous() for t in others):  # A hook has done that.
            others = [t if t is None else t.contiguous() for t in others]
            return backward(settings, needed, (x, y, *others), dy)
        engine.check_storage(
            {f"saved tensor {i}": t for i, t in enumerate(inputs) if t is not None}
        )
        decide = functools.partial(_decide_backward, settings, needed)
        if (call := table.decide(key, (get_num_threads(), *inputs), "cpu", decide)) is None:
            return None
    gradients: list[Any] = call.run(inputs)
    if needed[1] and y is None:
        gradients[1] = dy
    return gradients
