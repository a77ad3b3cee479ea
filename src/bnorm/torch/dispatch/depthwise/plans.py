"""Deciding whether and how the kernels take a convolution's tensors, once for each kind."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, get_num_threads

from bnorm.backends.cpu import stencil
from bnorm.core import depthwise, sizes
from bnorm.core.call import ArraySpec
from bnorm.core.depthwise import DepthwisePlan, Window
from bnorm.core.layout import is_dense
from bnorm.core.plan import Host
from bnorm.torch.dispatch import calls, engine, facts, operands, standard, threads
from bnorm.torch.dispatch.calls import DTYPES, TensorCall, TensorCalls
from bnorm.torch.dispatch.depthwise.convolution import ConvolutionGeometry
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.options import Act, Settings
from bnorm.torch.tensors import suggested_order

BEFORE = (*depthwise.VECTORS, "count")
AFTER = tuple(f"after_{name}" for name in depthwise.VECTORS)
INPUTS = ("x", "kernel", "kernel_bias", *BEFORE, *AFTER)
DIFFERENTIATED = ("x", "kernel", "kernel_bias", "weight", "bias")
_CPU = torch.device("cpu")


class ChainSettings(NamedTuple):
    """All that a call depends on, but for its tensors and scalars."""

    geometry: ConvolutionGeometry
    before: Settings | None
    activation: Act | None
    after: Settings | None
    after_activation: Act | None
    has_gradients: bool
    autocast: torch.dtype | None


@dataclass(eq=False)
class ForwardKind:
    """What a backward pass knows of its forward pass. It holds no size."""

    setup: ChainSettings
    memory_format: torch.memory_format
    plan: DepthwisePlan
    """The forward plan, with its shape left empty."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)


class Prepared(NamedTuple):
    call: TensorCall | None
    """The forward call, or None if the kernels do not take these tensors or would not be faster."""
    kind: Any = None
    needs_copy: bool = False
    """Whether x first has to be made dense, in the order that the result will have."""
    add_one: Any = None


_REFUSED = Prepared(None)
_forwards: TensorCalls[Prepared] = TensorCalls(2 + len(INPUTS))
_backwards: TensorCalls[TensorCall] = TensorCalls(4)


def forget() -> None:
    _forwards.clear()
    _backwards.clear()


def name_in_profiles(step: str, has_first_norm: bool, has_second_norm: bool) -> str:
    return f"bnorm::{'norm_' * has_first_norm}depthwise{'_norm' * has_second_norm}_{step}"


def _call(
    plan: DepthwisePlan,
    host_threads: int,
    given: Sequence[str],
    results: Mapping[str, Callable[[], Any]],
    setup: ChainSettings,
) -> TensorCall:
    fixed = {"absent": None, "constants": calls.constants_of(setup.activation)}
    fixed["after_constants"] = calls.constants_of(setup.after_activation)
    lined_up = [*given, *results, *fixed, "eps", "momentum", "after_eps"]
    return TensorCall(
        stencil.bind(plan, Host(host_threads, threads.executor)),
        tuple(results.values()),
        calls.picker(lined_up, depthwise.OPERANDS[plan.step]),
        tuple(fixed.values()),
        name_in_profiles(plan.step, bool(setup.before), bool(setup.after)),
    )


def _kernels_accept(named: Mapping[str, Any], setup: ChainSettings) -> bool:
    """Whether the kernels accept these tensors, as far as that can be told without their sizes.

    PyTorch refuses most of the others, in its own words.
    """
    x, kernel, bias = named["x"], named["kernel"], named["kernel_bias"]
    dtypes = {t.dtype for t in (kernel, bias) if t is not None}
    takes = {torch.float32, *standard.HALF_DTYPES} if x.dtype == setup.autocast else {x.dtype}
    first, second = [*map(named.get, BEFORE)], [*map(named.get, AFTER), None]
    trains_statistics = any(t is not None and t.requires_grad for t in first[:2])
    return (
        x.dtype in operands.FLOATS
        and dtypes <= takes
        and not (setup.has_gradients and trains_statistics)
        and (setup.autocast is None or x.dtype in (setup.autocast, torch.float64))
        and x.dim() == kernel.dim() == 2 + len(setup.geometry.stride)
        and all(t is None or t.is_cpu for t in named.values())
        and all(
            operands.kernels_accept((x, None, None, *vectors), settings)
            for settings, vectors in ((setup.before, first), (setup.after, second))
            if settings is not None
        )
    )


def _as_planes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) == 4 else (*shape, 1)


def _tensor_allocator(
    shape: tuple[int, ...], rank: int, plan: DepthwisePlan
) -> Callable[[], Tensor]:
    return calls.allocator(ArraySpec.dense(shape[:rank], plan.dtypes["x"], plan.order[:rank]), _CPU)


def _decide(setup: ChainSettings, counter: Any, host_threads: int, *given: Any) -> Prepared:
    named: dict[str, TensorSpec] = {n: t for n, t in zip(INPUTS, given, strict=False) if t}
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
    plan = DepthwisePlan(
        "forward",
        _as_planes(x.shape),
        (windows[0], windows[1] if rank == 4 else Window()),
        is_last,
        {name: DTYPES[t.dtype] for name, t in named.items()} | {"y": DTYPES[x.dtype]},
        before and before.mode,
        calls.function_of(setup.activation),
        after_activation=calls.function_of(setup.after_activation),
    )
    if before is not None:
        plan = replace(plan, options=before.options.in_effect(before.mode, "mean" in named))
    if not (plan.fits() and plan.is_worthwhile(setup.has_gradients)):
        return _REFUSED
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    dtypes = {name: named[name].dtype for name in DIFFERENTIATED if name in named}
    kind = ForwardKind(setup, memory_format, replace(plan, shape=()), dtypes)
    results = {
        "y": _tensor_allocator(plan.output_shape, rank, plan),
        "statistics": sizes.later(functools.partial, np.empty, plan.statistics_shape)
        if before
        else NoneType,
    }
    call = _call(plan, host_threads, INPUTS, results, setup)
    needs_copy = not is_dense(x.shape, x.strides, plan.order[:rank])
    return Prepared(call, kind, needs_copy, engine.counter_increment(counter))


def _decide_backward(
    kind: ForwardKind, needed: tuple[bool, ...], host_threads: int, *given: TensorSpec
) -> TensorCall:
    x, kernel, _ = given
    forward, rank = kind.plan, len(x.shape)
    # DistributedDataParallel wants the weight's strides, even along its axis of length 1.
    layouts: dict[str, Any] = dict.fromkeys(DIFFERENTIATED, (x.shape[1:2], (1,))) | {
        "kernel": kernel[:2]
    }
    wanted = {
        f"d{name}": ArraySpec(layouts[name][0], layouts[name][1], DTYPES[kind.dtypes[name]])
        for name, need in zip(DIFFERENTIATED[1:], needed[1:], strict=False)
        if need
    }
    dtypes = dict.fromkeys(("x", "dy", "dx"), forward.dtypes["x"])
    dtypes |= {"kernel": forward.dtypes["kernel"]} | {n: spec.dtype for n, spec in wanted.items()}
    plan = replace(forward, step="backward", shape=_as_planes(x.shape), dtypes=dtypes)
    results: dict[str, Any] = {"dx": _tensor_allocator(plan.shape, rank, plan)}
    for name in (f"d{name}" for name in DIFFERENTIATED[1:]):
        results[name] = calls.allocator(wanted[name], _CPU) if name in wanted else NoneType
    return _call(plan, host_threads, ("x", "kernel", "dy", "statistics"), results, kind.setup)


def forward(setup: ChainSettings, tensors: tuple[Any, ...], counter: Any) -> Prepared:
    """The prepared forward call for `tensors`, which are in the order of `INPUTS`."""
    arguments = get_num_threads(), *tensors, counter
    if (prepared := _forwards.recall(setup, *arguments)) is not None:
        return prepared
    if facts.read(*arguments) is None or not _kernels_accept(
        dict(zip(INPUTS, tensors, strict=True)), setup
    ):
        return _REFUSED
    decide = functools.partial(_decide, setup, counter)
    return _forwards.decide(setup, arguments, "cpu", decide) or _REFUSED


def backward(
    kind: ForwardKind, needed: tuple[bool, ...], tensors: tuple[Any, ...]
) -> TensorCall | None:
    """The backward call for a dense x, kernel and dy, or None if one of them is not plain.

    `needed` says which gradients are wanted, in the order of `DIFFERENTIATED`.
    """
    key = kind, needed
    if (call := _backwards.recall(key, get_num_threads(), *tensors)) is not None:
        return call
    engine.check_storage(dict(zip(("x", "weight", "dy"), tensors, strict=True)))
    decide = functools.partial(_decide_backward, kind, needed)
    return _backwards.decide(key, (get_num_threads(), *tensors), "cpu", decide)
