"""A depthwise convolution with its neighbours as one call on CPU tensors, and its backward pass."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads, is_autocast_enabled, is_grad_enabled

from bnorm.backends.cpu import stencil
from bnorm.core import depthwise, sizes
from bnorm.core.call import Spec
from bnorm.core.depthwise import Plan, Window
from bnorm.core.formulas import Statistics
from bnorm.core.layout import is_dense
from bnorm.core.plan import Host
from bnorm.torch import compat, context, switch
from bnorm.torch.dispatch import calls, engine, facts, functional, operands, standard, threads
from bnorm.torch.dispatch.calls import DTYPES, Call, Calls
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.options import Act, NormCall, Settings
from bnorm.torch.tensors import is_plain, suggested_order

_BEFORE = (*depthwise.VECTORS, "count")
_AFTER = tuple(f"after_{name}" for name in depthwise.VECTORS)
_INPUTS = ("x", "kernel", "kernel_bias", *_BEFORE, *_AFTER)
_DIFFERENTIATED = ("x", "kernel", "kernel_bias", "weight", "bias")
_differentiated = operator.itemgetter(*map(_INPUTS.index, _DIFFERENTIATED))
_ABSENT = NormCall((None,) * len(_BEFORE), None, 0.0, 0.0, None)  # type: ignore[arg-type]
_CPU = torch.device("cpu")


class Geometry(NamedTuple):
    """Each has one entry for every axis that is convolved."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """The zeros before and after."""


class Convolution(NamedTuple):
    kernel: Tensor
    bias: Tensor | None
    geometry: Geometry
    pads_a_copy: bool = False
    """Whether the original code keeps a padded copy for backward, and not its input."""


class _Setup(NamedTuple):
    """All that a call depends on, but for its tensors and scalars."""

    geometry: Geometry
    before: Settings | None
    activation: Act | None
    after: Settings | None
    after_activation: Act | None
    has_gradients: bool
    autocast: torch.dtype | None


@dataclass(eq=False)
class _Kind:
    """What a backward pass knows of its forward pass. It holds no size."""

    setup: _Setup
    memory_format: torch.memory_format
    plan: Plan
    """Without a shape."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)


class _Prepared(NamedTuple):
    call: Call | None
    """None if the kernels do not take these tensors, or would not be faster."""
    kind: Any = None
    needs_copy: bool = False
    """Whether x first has to be made dense, in the order that the result will have."""
    add_one: Any = None


_REFUSED = _Prepared(None)
_forwards: Calls[_Prepared] = Calls(2 + len(_INPUTS))
_backwards: Calls[Call] = Calls(4)


def forget() -> None:
    _forwards.clear()
    _backwards.clear()


def convolve(x: Tensor, convolution: Convolution) -> Tensor:
    """In PyTorch's own operators."""
    kernel, bias, (stride, dilation, padding), _ = convolution
    even = [min(pair) for pair in padding]
    rest = [side - min(pair) for pair in reversed(padding) for side in pair]
    function = torch.conv1d if len(stride) == 1 else torch.conv2d
    return function(
        F.pad(x, rest) if any(rest) else x, kernel, bias, stride, even, dilation, len(kernel)
    )


def _constants(activation: Act | None) -> Any:
    return activation and activation.resolved().constants


def _function(activation: Act | None) -> Any:
    return activation and activation.resolved().function


def _call(
    plan: Plan,
    host_threads: int,
    given: Sequence[str],
    results: Mapping[str, Callable[[], Any]],
    setup: _Setup,
) -> Call:
    fixed = {"absent": None, "constants": _constants(setup.activation)}
    fixed["after_constants"] = _constants(setup.after_activation)
    lined_up = [*given, *results, *fixed, "eps", "momentum", "after_eps"]
    wanted = (name if name in lined_up else "absent" for name in depthwise.OPERANDS[plan.step])
    parts = ["norm"] * bool(setup.before) + ["depthwise"] + ["norm"] * bool(setup.after)
    return Call(
        stencil.bind(plan, Host(host_threads, threads.executor)),
        tuple(results.values()),
        operator.itemgetter(*map(lined_up.index, wanted)),
        tuple(fixed.values()),
        f"bnorm::{'_'.join(parts)}_{plan.step}",
    )


def _suit_kernels(named: Mapping[str, Any], setup: _Setup) -> bool:
    """What can be told without sizes. PyTorch refuses most of the rest, in its own words."""
    x, kernel, bias = named["x"], named["kernel"], named["kernel_bias"]
    dtypes = {t.dtype for t in (kernel, bias) if t is not None}
    takes = {torch.float32, *standard.NARROW} if x.dtype == setup.autocast else {x.dtype}
    norms = (setup.before, _BEFORE), (setup.after, (*_AFTER, "count of the second norm"))
    return (
        x.dtype in operands.FLOATS
        and dtypes <= takes
        and (setup.autocast is None or x.dtype in (setup.autocast, torch.float64))
        and x.dim() == kernel.dim() == 2 + len(setup.geometry.stride)
        and all(t is None or t.is_cpu for t in named.values())
        and all(
            operands.suit_kernels((x, None, None, *map(named.get, names)), settings)
            for settings, names in norms
            if settings is not None
        )
    )


def _as_planes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (*shape, 1)


def _tensor_allocator(shape: tuple[int, ...], rank: int, plan: Plan) -> Callable[[], Tensor]:
    return calls.allocator(Spec.dense(shape[:rank], plan.dtypes["x"], plan.order[:rank]), _CPU)


def _decide(setup: _Setup, counter: Any, host_threads: int, *given: Any) -> _Prepared:
    named: dict[str, TensorSpec] = {n: t for n, t in zip(_INPUTS, given, strict=False) if t}
    x, kernel = named["x"], named["kernel"]
    channels, rank = x.shape[1], len(x.shape)
    vectors = [t for name, t in named.items() if name not in ("x", "kernel")]
    if (
        0 in x.shape
        or 0 in kernel.shape
        or kernel.shape[:2] != (channels, 1)
        or not is_dense(kernel.shape, kernel.strides)
        or any(t.shape != (channels,) or not is_dense(t.shape, t.strides) for t in vectors)
    ):
        return _REFUSED
    per_axis = zip(kernel.shape[2:], *setup.geometry, strict=True)
    windows = [Window(int(size), step, gap, *pair) for size, step, gap, pair in per_axis]
    is_last = rank == 4 and any(suggested_order(t.shape, t.strides)[1] != 1 for t in (x, kernel))
    before = setup.before
    plan = Plan(
        "forward",
        _as_planes(x.shape),
        (windows[0], windows[1] if rank == 4 else Window()),
        is_last,
        {name: DTYPES[t.dtype] for name, t in named.items()} | {"y": DTYPES[x.dtype]},
        before and before.mode,
        _function(setup.activation),
        after_activation=_function(setup.after_activation),
    )
    if before is not None:
        plan = replace(plan, options=before.options.in_effect(before.mode, "mean" in named))
    if not (plan.fits() and plan.is_worthwhile(setup.has_gradients)):
        return _REFUSED
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    dtypes = {name: named[name].dtype for name in _DIFFERENTIATED if name in named}
    kind = _Kind(setup, memory_format, replace(plan, shape=()), dtypes)
    results = {
        "y": _tensor_allocator(plan.output_shape, rank, plan),
        "statistics": sizes.later(functools.partial, np.empty, plan.statistics_shape)
        if before
        else NoneType,
    }
    call = _call(plan, host_threads, _INPUTS, results, setup)
    needs_copy = not is_dense(x.shape, x.strides, plan.order[:rank])
    return _Prepared(call, kind, needs_copy, engine.counting(counter))


def _decide_backward(
    kind: _Kind, needed: tuple[bool, ...], host_threads: int, *given: TensorSpec
) -> Call:
    x, kernel, _ = given
    forward, rank = kind.plan, len(x.shape)
    shapes = dict.fromkeys(_DIFFERENTIATED, x.shape[1:2]) | {"kernel": kernel.shape}
    wanted = {
        f"d{name}": Spec.dense(shapes[name], DTYPES[kind.dtypes[name]])
        for name, need in zip(_DIFFERENTIATED[1:], needed[1:], strict=False)
        if need
    }
    dtypes = dict.fromkeys(("x", "dy", "dx"), forward.dtypes["x"])
    dtypes |= {"kernel": forward.dtypes["kernel"]} | {n: spec.dtype for n, spec in wanted.items()}
    plan = replace(forward, step="backward", shape=_as_planes(x.shape), dtypes=dtypes)
    results: dict[str, Any] = {"dx": _tensor_allocator(plan.shape, rank, plan)}
    for name in (f"d{name}" for name in _DIFFERENTIATED[1:]):
        results[name] = calls.allocator(wanted[name], _CPU) if name in wanted else NoneType
    return _call(plan, host_threads, ("x", "kernel", "dy", "statistics"), results, kind.setup)


def _on_standard_operators(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> list[Any]:
    """Differentiates the steps one by one, for higher derivatives and for any `dy`."""
    kind, statistics, eps = ctx.kept
    setup, needed = kind.setup, ctx.needs_input_grad
    is_differentiated_again = is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # An alias is reached only from here, also if one of these was computed from another.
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
            z = functional.normalize((x, None, None, *vectors, None), None, 0.0, eps, settings)
        y = convolve(z, Convolution(kernel.to(x.dtype), None, setup.geometry))
    asked = [t for t, need in zip(aliases, needed[:2] + needed[3:], strict=False) if need]
    found = (
        [*torch.autograd.grad(y, asked, dy, create_graph=is_differentiated_again)] if asked else []
    )
    gradients = [found.pop(0) if need else None for need in needed[:2] + needed[3:5]]
    others = [axis for axis in range(dy.dim()) if axis != 1]
    gradients.insert(2, dy.sum(others, dtype=kind.dtypes["kernel_bias"]) if needed[2] else None)
    return gradients


def _on_kernels(ctx: Any, dy: Tensor, x: Tensor, kernel: Tensor) -> list[Any] | None:
    kind, statistics, _ = ctx.kept
    if not (is_plain(dy) and is_plain(x) and is_plain(kernel)):
        return None
    # Hooks on saved tensors can hand back anything.
    if (x.shape, kernel.shape, x.dtype, kernel.dtype, x.is_cpu and kernel.is_cpu) != ctx.expected:
        raise RuntimeError("a hook on saved tensors has returned something else than it was given")
    x, dy = (t.contiguous(memory_format=kind.memory_format) for t in (x, dy))
    tensors, key = (x, kernel.contiguous(), dy), (kind, ctx.needs_input_grad)
    if (call := _backwards.recall(key, get_num_threads(), *tensors)) is None:
        engine.check_storage(dict(zip(("x", "weight", "dy"), tensors, strict=True)))
        decide = functools.partial(_decide_backward, *key)
        call = _backwards.decide(key, (get_num_threads(), *tensors), "cpu", decide)
    return call and call.run((*tensors, statistics))


class DepthwiseChain(torch.autograd.Function):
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
        saved, gradients = ctx.saved_tensors, None
        if not (is_grad_enabled() or switch.reasons or context.is_transforming()):
            gradients = _on_kernels(ctx, dy, *saved[:2])
        return *(gradients or _on_standard_operators(ctx, dy, saved)), None


_apply = compat.direct_apply(DepthwiseChain)


def forward(
    x: Tensor,
    before: NormCall | None,
    activation: Act | None,
    convolution: Convolution,
    after: NormCall | None,
    after_activation: Act | None,
) -> Tensor | None:
    """None, with nothing changed, if the kernels cannot take all of it at once.

    What follows the convolution, or an activation alone before it, they take without gradients.
    """
    kernel, kernel_bias, geometry, _ = convolution
    first, second, has_gradients = before or _ABSENT, after or _ABSENT, is_grad_enabled()
    if has_gradients and (after or after_activation or (activation and not before)):
        return None
    autocast = torch.get_autocast_dtype("cpu") if is_autocast_enabled("cpu") else None
    if autocast is not None and x.dtype == torch.float32 and not (before or activation):
        x = x.to(autocast)
    steps = first.settings, activation, second.settings, after_activation
    setup = _Setup(geometry, *steps, has_gradients, autocast)
    tensors = x, kernel, kernel_bias, *first.vectors, *second.vectors[: len(_AFTER)]
    arguments = get_num_threads(), *tensors, first.counter
    if (prepared := _forwards.recall(setup, *arguments)) is None:
        named = dict(zip(_INPUTS, tensors, strict=True))
        if facts.read(*arguments) is None or not _suit_kernels(named, setup):
            return None
        if has_gradients and any(t is not None and t.requires_grad for t in first.vectors[:2]):
            return None
        decide = functools.partial(_decide, setup, first.counter)
        prepared = _forwards.decide(setup, arguments, "cpu", decide)
    if prepared is None or prepared.call is None:
        return None
    if prepared.needs_copy:
        tensors = x.contiguous(memory_format=prepared.kind.memory_format), *tensors[1:]
    scalars = float(first.eps), float(first.momentum), float(second.eps)
    if has_gradients:
        y: Tensor = _apply(*_differentiated(tensors), (prepared, tensors, scalars))
    else:
        y = prepared.call.run(tensors, *scalars)[0]
    if first.counter is not None:
        prepared.add_one(first.counter)
    return y
