"""A region's calls on tensors, decided once for each kind of call."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from string import digits
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from bnorm import backends
from bnorm.core import sizes
from bnorm.core.call import ArraySpec
from bnorm.core.region import Region, order_of
from bnorm.torch import compat
from bnorm.torch.dispatch import calls, devices, engine, facts, memory
from bnorm.torch.dispatch.calls import Placement, TensorCall, TensorCalls
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.dispatch.regions import describing
from bnorm.torch.dispatch.regions.steps import (
    WEIGHTS,
    Cut,
    NormStep,
    RegionSettings,
    Step,
    link_numbers,
    operand_names,
)
from bnorm.torch.tensors import is_plain

_TAKE_TENSORS = {backends.AUTO, *(n for n, can in backends.ABILITIES.items() if can.is_generated)}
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
    reads_residual: bool
    statistics_bytes: int
    kernels: tuple[int, ...]
    """The positions of the convolutions' kernels among the tensors."""
    bytes_of_norms: tuple[int, ...]
    """The size of each norm's input."""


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


def _dense_spec(shape: Any, region: Region, is_channels_last: bool) -> ArraySpec:
    return ArraySpec.dense(shape, region.dtypes["x"], order_of(is_channels_last, len(shape)))


def _call(
    region: Region,
    settings: RegionSettings,
    place: Placement,
    names: tuple[Sequence[str], Sequence[str]],
    results: Mapping[str, Callable[[], Any]],
) -> TensorCall:
    """`names` are those of the inputs and of the scalars that the call's `run` takes."""
    fixed = {"absent": None} | {
        f"constants{link}": calls.constants_of(step.activation)
        for step, link in zip(settings.steps, link_numbers(settings.steps), strict=True)
        if isinstance(step, NormStep)
    }
    host = calls.host_on(place.device, place.threads)
    host = host._replace(scratch=memory.scratch) if region.has_convolutions else host
    return TensorCall(
        backends.bind(region, place.backend, host),
        tuple(results.values()),
        calls.picker([*names[0], *results, *fixed, *names[1]], region.operands),
        tuple(fixed.values()),
        f"bnorm::{region.name}_{region.step}",
        place.device.index if place.device.type == "cuda" else None,
    )


def backend_of(settings: RegionSettings, device: torch.device) -> str | Cut:
    """The back end that runs the region, or else the norm that has none in common with it."""
    asked = [backends.AUTO] if len(settings.steps) > 1 else []
    for i, step in enumerate(settings.steps):
        if isinstance(step, NormStep):
            asked += (norm.backend for norm in (step.norm, step.residual_norm) if norm)
            if len({*asked}) > 1 or {*asked} - _TAKE_TENSORS:
                return Cut(i, i + 1, "it has another back end, or a patch")
    found = devices.backend_for(device, asked[0] if asked else backends.AUTO)
    return found or Cut(0, len(settings.steps), "no kernels can run on its device")


def give_up(settings: RegionSettings, x: Tensor, error: backends.Unavailable) -> Cut:
    """After a GPU's kernel has failed, send the calls on that device to standard operators."""
    devices.give_up(x.device, settings.norms[0].backend, 1, error)
    forget()
    return Cut(0, len(settings.steps), str(error))


def _without_gradients(steps: tuple[Step, ...], learning: set[str]) -> Cut | None:
    """Where to cut off what needs no gradient. A region would keep its input, and PyTorch not."""
    if first := min(map(operand_names(steps).steps.__getitem__, learning)):
        return Cut(first, first, "nothing before it needs a gradient")
    last, n = steps[-1], link_numbers(steps)[-1]
    sides = (
        [{"x", "weight0", "bias0"}] if isinstance(steps[0], NormStep) and steps[0].settings else []
    )
    if isinstance(last, NormStep) and last.residual_settings:
        sides.append({"residual", f"weight{n + 1}", f"bias{n + 1}"})
    for side in sides:
        if side.isdisjoint(learning):
            at = 0 if "x" in side else len(steps) - 1
            return Cut(at, at + 1, "its result needs no gradient")
    return None


def settled(
    settings: RegionSettings, named: Mapping[str, TensorSpec], learned: Sequence[bool], backend: str
) -> tuple[RegionSettings, Region] | Cut:
    """The settings with which the region runs, and that region; or else where it has to be cut.

    `learned` says which of the call's tensors need a gradient.
    """
    if settings.layouts is None and settings.has_gradients:
        learning = {*itertools.compress(operand_names(settings.steps).tensors, learned)}
        if learning and (cut := _without_gradients(settings.steps, learning)):
            return cut
        settings = settings._replace(has_gradients=bool(learning))
    region = describing.region_of(settings, named, backend)
    if isinstance(region, Cut):
        return region
    layouts = region.x_is_channels_last, region.y_is_channels_last
    is_alike = layouts[0] == layouts[1] and not (region.links[0].norm or region.residual_norm)
    return settings._replace(layouts=layouts, adds_x=settings.adds_x and is_alike), region


def bytes_of_norms(region: Region, x: TensorSpec) -> tuple[int, ...]:
    normalized = itertools.compress(region.shapes, region.norms)
    return tuple(math.prod(own) * x.dtype.itemsize for own in normalized)


def _kept(size: int, place: Placement) -> Callable[[], Tensor]:
    if place.device.type == "cpu":
        return sizes.later(functools.partial, memory.kept, size)
    return sizes.later(functools.partial, compat.empty_on_gpu, (size,), (1,), torch.uint8)


def _decide(
    settings: RegionSettings, learned: list[bool], place: Placement, allowed: int, *given: Any
) -> Prepared | Cut:
    names, place = operand_names(settings.steps), place._replace(threads=allowed)
    inputs = *names.tensors, *names.buffers
    named = {name: t for name, t in zip(inputs, given, strict=True) if t}
    if isinstance(found := settled(settings, named, learned, place.backend), Cut):
        return found
    (settings, region), x = found, named["x"]
    y = _dense_spec(describing.output_shape(region, x.shape), region, region.y_is_channels_last)
    results = {
        "y": calls.allocator(y, place.device),
        "kept": _kept(region.kept_bytes, place) if region.keeps else NoneType,
    }
    return Prepared(
        _call(region, settings, place, (inputs, names.scalars), results),
        settings,
        not describing.lies_as(x, region.x_is_channels_last),
        region.x_is_channels_last,
        region.reads_y,
        settings.reads_residual,
        region.statistics_offsets[-1],
        tuple(i for i, name in enumerate(inputs) if name.rstrip(digits) == "kernel"),
        bytes_of_norms(region, x),
    )


def unusual_step(
    settings: RegionSettings, tensors: Sequence[Any], buffers: Sequence[Any]
) -> Cut | None:
    """The first step with a tensor that the kernels cannot take, whatever its shape."""
    names, device = operand_names(settings.steps), tensors[0].device
    for name, t in zip((*names.tensors, *names.buffers), (*tensors, *buffers), strict=True):
        if t is None:
            continue
        is_usual = is_plain(t) and t.device == device and facts.read(t) is not None
        if name in names.buffers:
            is_usual = is_usual and not (settings.has_gradients and t.requires_grad)
            is_usual = is_usual and (torch.is_inference_mode_enabled() or not t.is_inference())
        if not is_usual:
            step = names.steps[name]
            return Cut(step, step + 1, "it has a tensor that is not plain memory on x's device")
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
    if isinstance(backend := backend_of(settings, device := tensors[0].device), Cut):
        return backend
    learned = [t is not None and t.requires_grad for t in tensors]
    decide = functools.partial(_decide, settings, learned, Placement(device, backend, 1))
    try:
        return table.decide(settings, arguments, backend, decide)  # type: ignore[return-value]
    except backends.Unavailable as error:
        return give_up(settings, tensors[0], error)


def saved_region(settings: RegionSettings, saved: Sequence[Any]) -> Region:
    """The forward region, from the specs of those of its tensors that it has saved."""
    named = zip(operand_names(settings.steps).tensors, saved, strict=True)
    if isinstance(region := describing.region_of(settings, {n: t for n, t in named if t}), Cut):
        raise RuntimeError(_CHANGED)
    return region


def passes_dy(settings: RegionSettings) -> bool:
    """Whether the gradient by any residual is dy itself."""
    return not (settings.reads_y or settings.reads_residual)


def _decide_backward(
    settings: RegionSettings, needed: tuple[bool, ...], place: Placement, allowed: int, *given: Any
) -> TensorCall:
    *saved, y, kept, dy = given
    region, (x, residual, *weights) = saved_region(settings, saved), saved
    expected = describing.output_shape(region, x.shape), x.dtype
    is_as_left = kept == ((region.kept_bytes,), (1,), torch.uint8)
    is_as_left &= (y is not None, residual is not None) == (region.reads_y, settings.reads_residual)
    if not is_as_left or any((t.shape, t.dtype) != expected for t in (y, dy) if t):
        raise RuntimeError(_CHANGED)
    names = operand_names(settings.steps).tensors
    wanted = {*itertools.compress(names, needed)}
    if region.residual_norm and wanted & {f"{n}{len(region.links)}" for n in ("weight", "bias")}:
        wanted.add("residual")
    wanted -= {"residual"} if passes_dy(settings) else set()
    region = replace(region, adds_x=settings.adds_x and "x" in wanted)
    specs = {
        "x": _dense_spec(x.shape, region, region.x_is_channels_last),
        "residual": _dense_spec(dy.shape, region, region.y_is_channels_last),
    }
    # DistributedDataParallel wants a weight's own strides, even along an axis of length 1.
    specs |= calls.specs(dict(zip(names[WEIGHTS:], weights, strict=True)))
    results: dict[str, Any] = {
        f"d{n}": calls.allocator(specs[n], place.device) if n in wanted else NoneType for n in names
    }
    inputs = *names, "y", "kept", "dy"
    backward = region.for_backward({f"d{n}": specs[n].dtype for n in names if n in wanted})
    return _call(backward, settings, place._replace(threads=allowed), (inputs, ()), results)


def backward(
    settings: RegionSettings, needed: tuple[bool, ...], saved: Sequence[Any], dy: Tensor
) -> list[Any] | None:
    """The gradients by a call's tensors, or None if the kernels cannot give them.

    `saved` has the call's tensors, y, and what is kept. The residual and y may be None.
    """
    assert settings.layouts is not None
    (x, residual, *weights, y, kept), (x_is_last, y_is_last) = saved, settings.layouts
    if facts.read(x, residual, y, dy) is None:
        engine.check_storage({"x": x, "dy": dy})
        return None
    inputs = (
        dense(x, x_is_last),
        residual if residual is None else dense(residual, y_is_last),
        *weights,
        y if y is None else dense(y, y_is_last),
        kept,
        dense(dy, y_is_last),
    )
    table, key = _tables("backward", 1 + len(inputs)), (settings, needed)
    found = facts.read(get_num_threads(), *inputs)
    try:
        if (call := table.known.get((key, found)) or table.fill(key, found)) is None:
            present = {f"saved tensor {i}": t for i, t in enumerate(inputs) if t is not None}
            if not all(is_plain(t) and t.device == x.device for t in present.values()):
                return None
            if not all(t is None or t.is_contiguous() for t in weights):  # A hook has done that.
                weights = [t if t is None else t.contiguous() for t in weights]
                return backward(settings, needed, (x, residual, *weights, y, kept), dy)
            engine.check_storage(present)
            if isinstance(backend := backend_of(settings, x.device), Cut):
                return None
            place = Placement(x.device, backend, 1)
            decide = functools.partial(_decide_backward, settings, needed, place)
            if (call := table.decide(key, (get_num_threads(), *inputs), backend, decide)) is None:
                return None
        gradients: list[Any] = call.run(inputs)
    except backends.Unavailable as error:
        give_up(settings, x, error)
        return None
    if settings.adds_x or not needed[1]:
        gradients[1] = None
    elif gradients[1] is None:
        gradients[1] = dy
    return gradients
