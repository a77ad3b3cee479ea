"""From a call's steps and the shapes of its tensors to a `Region`, or to where it must be cut.

Whatever is cut out runs as the model wrote it, so PyTorch names a fault in its own words.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from string import digits
from typing import Any

import torch

from bnorm import backends
from bnorm.core.convolutions import Convolution, Depthwise, Pointwise, Window
from bnorm.core.dtypes import INT64, Shape
from bnorm.core.layout import follows, is_dense
from bnorm.core.passes import Rule
from bnorm.core.region import Link, Region, order_of
from bnorm.torch.dispatch import calls, operands, standard
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.dispatch.regions.steps import (
    ConvolutionStep,
    Cut,
    GateStep,
    NormStep,
    RegionSettings,
    link_numbers,
)
from bnorm.torch.options import Settings
from bnorm.torch.tensors import output_order, suggested_order

Specs = Mapping[str, TensorSpec]


class _ApartError(Exception):
    """The step cannot be a part of the region. The message is the reason."""


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise _ApartError(otherwise)


def _is_vector(spec: TensorSpec, channels: int) -> bool:
    return spec.shape == (channels,) and is_dense(spec.shape, spec.strides)


def _norm(
    norm: Settings | None, named: Specs, link: int, channels: int, is_forward: bool
) -> Rule | None:
    if norm is None:
        return None
    x, names = named["x"], ("mean", "var", "weight", "bias", "count", "counter")
    mean, var, weight, bias, count, counter = (named.get(f"{name}{link}") for name in names)
    _require(norm.axis in ((1,), (1 - len(x.shape),)), "its channels are on another axis")
    _require(norm.ranks == 1, "it is synchronized")
    vectors = [v for v in (mean, var, weight, bias, count) if v]
    is_usual = all(_is_vector(v, channels) and v.dtype in operands.FLOATS for v in vectors)
    is_usual &= counter is None or (counter.shape, counter.dtype) == ((), torch.int64)
    if is_forward:
        is_usual &= operands.vectors_suit(x, (mean, var, weight, bias, count), norm)
    _require(is_usual, "its tensors have unusual shapes or dtypes")
    return Rule(norm.mode, norm.options.in_effect(norm.mode, mean is not None))


def _dtypes_of_weights(x: TensorSpec, autocast: Any) -> set[torch.dtype]:
    return {torch.float32, *standard.HALF_DTYPES} if x.dtype == autocast else {x.dtype}


def _link(
    step: NormStep, rule: Rule | None, named: Specs, number: int, channels: int, autocast: Any
) -> Link:
    x, leak, factor = named["x"], named.get(f"leak{number}"), named.get(f"factor{number}")
    if leak is not None:
        is_usual = _is_vector(leak, channels) and leak.dtype in _dtypes_of_weights(x, autocast)
        _require(is_usual, "the slopes of its PReLU have an unusual shape or dtype")
    if factor is not None:
        is_usual = factor.shape == (x.shape[0], *[1] * (len(x.shape) - 1))
        is_usual &= factor.dtype == x.dtype and lies_as(factor, False)
        _require(is_usual, "its factor has an unusual shape or dtype")
    activation = calls.function_of(step.activation)
    return Link(rule, step.has_residual, activation, None, step.has_factor, step.activates_first)


def _convolution(
    step: ConvolutionStep, named: Specs, link: int, channels: int, autocast: Any
) -> Convolution:
    x, kernel, bias = named["x"], named[f"kernel{link}"], named.get(f"kernel_bias{link}")
    _require(len(kernel.shape) == len(x.shape), "its channels are on another axis")
    takes = _dtypes_of_weights(x, autocast)
    outputs, inputs, *sizes = kernel.shape
    is_usual = is_dense(kernel.shape, kernel.strides) and (not bias or _is_vector(bias, outputs))
    is_usual &= all(t.dtype in takes for t in (kernel, bias) if t) and 0 not in kernel.shape
    _require(
        is_usual and inputs * step.groups == channels, "its tensors have unusual shapes or dtypes"
    )
    if (windows := step.windows([*map(int, sizes)])) is None:
        raise _ApartError("its settings are not valid")
    if step.groups == 1 and all(w._replace(dilation=1) == Window() for w in windows):
        # After that, PyTorch's tensors no longer show whether their channels were last.
        _require(outputs > 1 or len(windows) < 2, "it has a single output")
        return Pointwise(outputs)
    _require(inputs == 1 and outputs == channels and len(windows) < 3, "it has a stride or padding")
    return Depthwise((windows[0], windows[1] if len(windows) == 2 else Window()))


def _layouts(named: Specs, starts_with_norm: bool) -> tuple[bool, bool]:
    """Whether x has its channels last, or is to be copied so; and whether PyTorch's y would."""
    x, rank = named["x"], len(named["x"].shape)
    orders = [
        suggested_order(t.shape, t.strides)
        for n, t in named.items()
        if n.rstrip(digits) == "kernel"
    ]
    orders.append(
        output_order(x.shape, x.strides, (1,))
        if starts_with_norm
        else suggested_order(x.shape, x.strides)
    )
    is_last = rank > 3 and any(order[1] != 1 for order in orders)
    is_other = not lies_as(x, is_last) and lies_as(x, not is_last)
    return is_last != is_other, is_last


def lies_as(tensor: TensorSpec, is_channels_last: bool) -> bool:
    return is_dense(tensor.shape, tensor.strides, order_of(is_channels_last, len(tensor.shape)))


def as_images(x: Shape) -> Shape:
    return x if len(x) == 4 else (*x[:2], math.prod(x[2:]), 1)


def output_shape(region: Region, x: Shape) -> Shape:
    samples, channels, *lengths = region.shapes[-1]
    return samples, channels, *(lengths[: len(x) - 2] if len(x) < 5 else x[2:])


def _fits_the_residual(region: Region, named: Specs) -> bool:
    x, residual = named["x"], named["residual"]
    is_alike = (residual.shape, residual.dtype) == (output_shape(region, x.shape), x.dtype)
    return is_alike and lies_as(residual, region.y_is_channels_last)


def _is_a_slice(region: Region, named: Specs) -> bool:
    """Whether the residual would fit but for gaps, which only a last link's own pass can skip."""
    x, residual, is_last = named["x"], named.get("residual"), region.y_is_channels_last
    if residual is None or region.residual_norm or not region.norms[-2] or len(x.shape) != 4:
        return False
    if (residual.shape, residual.dtype) != (region.shapes[-1], x.dtype) or lies_as(
        residual, is_last
    ):
        return False
    return follows(residual.shape, residual.strides, order_of(is_last))


def region_of(settings: RegionSettings, named: Specs, backend: str | None = None) -> Region | Cut:
    """The forward region for these tensors, which are named as its operands.

    Without a `backend` they are what a region has saved, and so some are missing.
    """
    steps, x, is_forward = settings.steps, named["x"], backend is not None
    is_cast = any(name.startswith(("kernel", "leak")) for name in named)
    if is_cast and settings.autocast and x.dtype not in (settings.autocast, torch.float64):
        return Cut(0, 1, "autocast changes the dtype of its input or its result")
    if x.dtype not in operands.FLOATS or not 2 <= len(x.shape) <= 5 or 0 in x.shape:
        return Cut(0, len(steps), "its input has an unusual shape or dtype")
    numbers, links, link, channels = link_numbers(steps), [], Link(), x.shape[1]
    residual_norm = None
    for i, (step, number) in enumerate(zip(steps, numbers, strict=True)):
        try:
            if isinstance(step, NormStep):
                rule = _norm(step.norm, named, number, channels, is_forward)
                link = _link(step, rule, named, number, channels, settings.autocast)
                residual_norm = _norm(step.residual_norm, named, number + 1, channels, is_forward)
                continue
            if isinstance(step, GateStep):
                gate, link = named[f"factor{number}"], Link(has_factor=True)
                is_usual = (gate.shape[:2], gate.dtype) == (x.shape[:2], x.dtype)
                _require(is_usual and lies_as(gate, False), "its gate has gaps")
                continue
            convolution = _convolution(step, named, number, channels, settings.autocast)
        except _ApartError as error:
            return Cut(i, i + 1, str(error))
        links.append(link._replace(convolution=convolution))
        link, channels = Link(), named[f"kernel{number}"].shape[0]
    links += [link] * isinstance(steps[-1], NormStep)
    shape = as_images(x.shape)
    dtypes = {n: calls.DTYPES.get(t.dtype, INT64) for n, t in named.items() if n != "residual"}
    layouts = settings.layouts or _layouts(named, links[0].norm is not None)
    keeping = settings.has_gradients, settings.reads_y
    region = Region("forward", shape, tuple(links), dtypes, *layouts, *keeping, residual_norm)

    is_settled = settings.layouts is not None or backend is None
    if obstacle := region.misfit() if is_settled else backends.obstacle(region, str(backend)):
        kind = ConvolutionStep if obstacle.is_convolution else NormStep
        places = enumerate(zip(steps, numbers, strict=True))
        i = next(i for i, (step, n) in places if n == obstacle.link and type(step) is kind)
        return Cut(i, i + 1, obstacle.reason)
    if not (is_settled or region.has_convolutions or lies_as(x, region.y_is_channels_last)):
        return Cut(0, 1, "its input has gaps, or an unusual layout")
    if is_forward and _is_a_slice(region, named):
        return replace(region, residual_strides=named["residual"].strides)
    if "residual" in named and not _fits_the_residual(region, named):
        return Cut(len(steps) - 1, len(steps), "its residual has another shape, dtype or layout")
    return region
