"""Checking, planning and caching each use of the kernels: forward, backward, output and moments.

Nothing here knows of autograd's graph.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, get_num_threads

from bnorm import backends
from bnorm.core import call, checks, dtypes
from bnorm.core.call import ArraySpec
from bnorm.core.layout import is_dense, memory_order
from bnorm.core.plan import RUNNING
from bnorm.torch import tensors as torch_tensors
from bnorm.torch.dispatch import calls, devices, facts, gates, operands
from bnorm.torch.dispatch.calls import DTYPES, Placement, TensorCall, TensorCalls
from bnorm.torch.dispatch.facts import TensorSpec
from bnorm.torch.dispatch.keeping import Keeping
from bnorm.torch.options import RESIDUAL, Settings, X
from bnorm.utilities.cache import REMEMBERED

T = TypeVar("T")

_VECTORS = ("mean", "var", "weight", "bias", "count")
FORWARD_INPUTS = ("x", "mask", "residual", *_VECTORS)
_FORWARD_RESULTS = ("y", "z", "gate", "statistics")
_BACKWARD_INPUTS = ("x", "mask", "residual", "z", "gate", "dy", "statistics")
_GRADIENTS = ("dx", "dresidual", "dweight", "dbias")
_OUTPUT_INPUTS = ("x", "mask", "residual", "statistics")
_LABELS = {"x": "input", **RUNNING}


def check_storage(named: dict[str, Any]) -> None:
    """Raise for the first of the tensors whose storage is smaller than its shape claims."""
    for name, t in named.items():
        if found := facts.storage(t):
            checks.storage(_LABELS.get(name, name), *found)


def _find_or_decide(
    table: TensorCalls[T],
    key: Hashable,
    named: dict[str, Any],
    settings: Settings,
    decide: Callable[..., T],
    *numbers: int,
) -> T | None:
    """Find the call in `table`, or else make it with `decide(placement, specs, *numbers)`.

    The result is None if standard operators have to serve instead.
    """
    device = named["x"].device
    if (backend := devices.backend_for(device, settings.backend, settings.ranks)) is None:
        return None
    check_storage(named)

    def with_specs(threads: int, *rest: Any) -> T:
        specs = dict(zip(named, rest[len(numbers) :], strict=True))
        return decide(Placement(device, backend, threads), specs, *rest[: len(numbers)])

    try:
        return table.decide(
            key, (get_num_threads(), *numbers, *named.values()), backend, with_specs
        )
    except backends.Unavailable as error:
        devices.give_up(device, settings.backend, settings.ranks, error)
        return None


def run_or_give_up(
    prepared: TensorCall | None, settings: Settings, inputs: tuple[Any, ...], *scalars: Any
) -> list[Any] | None:
    """The call's results, or None if there is no call or its kernels prove to be wrong."""
    try:
        return prepared and prepared.run(inputs, *scalars)
    except backends.Miscompiled as error:
        devices.give_up(inputs[X].device, settings.backend, settings.ranks, error)
        return None


def _as_vector(name: str, spec: ArraySpec, shape: tuple[int, ...]) -> ArraySpec:
    """PyTorch takes a parameter of any shape that has one value for each channel."""
    if len(shape) > 1 or len(spec.shape) == 1:
        return spec
    checks.same_shape(name, (math.prod(spec.shape),), "the channel axis", shape)
    is_vector = is_dense(spec.shape, spec.strides)
    return ArraySpec(shape, (1,), spec.dtype, None if is_vector else "it is not contiguous")


def _add_one_in_place(counter: Tensor) -> None:
    """Write to memory directly: with cold caches, `add_` takes as long as a small norm."""
    ctypes.c_int64.from_address(counter.data_ptr()).value += 1


def _add_one(counter: Tensor) -> None:
    counter.add_(1)


def _is_plain_counter(counter: Any, device: torch.device) -> bool:
    return (
        type(counter) is Tensor
        and (counter.dtype, counter.dim(), counter.device) == (torch.int64, 0, device)
        and not counter.is_inference()
    )


def counter_increment(counter: Any) -> Callable[[Tensor], None]:
    """The fastest function that can add 1 to a batch counter like this one."""
    return _add_one_in_place if _is_plain_counter(counter, torch.device("cpu")) else _add_one


class PreparedForward(NamedTuple):
    call: TensorCall
    """Its `run(tensors, eps, momentum, *limits)` gives y, z, the gate and the statistics."""
    in_place: TensorCall | None
    """A call that writes y over x, if they are laid out alike and no backward pass will read x."""
    keeping: Keeping | None
    """What to keep for the backward pass, or None if there will be none."""
    add_one: Callable[[Tensor], None] | None
    """Adds 1 to the layer's counter. Where it is None, `run` does, and takes the counter last."""
    on_gpu: bool

    def momentum(self, given: Any, x: Tensor) -> Any:
        """The momentum as `run` takes it. One on a GPU stays there, so the host need not wait."""
        if self.on_gpu and isinstance(given, Tensor) and given.device == x.device:
            return given.detach().double() if given.numel() == 1 else float(given)
        return float(given)


forwards: TensorCalls[PreparedForward] = TensorCalls(2 + len(FORWARD_INPUTS))


def forward(
    key: Hashable,
    tensors: tuple[Any, ...],
    counter: Any,
    settings: Settings,
    keep: Callable[[tuple[int, ...], str], Keeping | None],
    extras: tuple[bool, bool] | None = None,
) -> PreparedForward | None:
    """The prepared forward call for these tensors, or None if no kernel suits them.

    `keep(order, backend)` says what a backward pass will need. `extras` say whether z and the gate
    are stored, where that is not left to the `Keeping`.
    """
    if found := forwards.recall(key, get_num_threads(), *tensors, counter):
        return found
    operands.check(tensors, settings)
    if not operands.kernels_accept(tensors, settings):
        return None
    y_dtype = DTYPES[operands.output_dtype(tensors[X], tensors[RESIDUAL])]

    def decide(place: Placement, named: dict[str, TensorSpec | None]) -> PreparedForward:
        specs = calls.specs({name: named[name] for name in FORWARD_INPUTS})
        shape, strides, *_ = specs["x"]
        if 0 in shape and settings.ranks == 1:
            raise ValueError("an empty input takes standard operators")
        channels = tuple(shape[a] for a in checks.channel_axes(settings.axis, shape))
        vectors = {n: _as_vector(n, specs[n], channels) for n in _VECTORS if n in specs}
        for name, vector in vectors.items():
            checks.same_shape(name, vector.shape, "the channel axis", channels)
        order = operands.output_order(shape, strides, settings)
        shapes = dict.fromkeys(vectors, channels)
        keeping = keep(order, place.backend)
        has_z, has_gate = extras or (
            (keeping.has_z, keeping.has_gate) if keeping else (False, False)
        )
        results = {"y": y_dtype, "statistics": dtypes.FLOAT64}
        results |= {"z": y_dtype} if has_z else {"gate": dtypes.BOOL} if has_gate else {}
        decision = call.decide(
            "forward",
            specs | vectors,
            results,
            call.arrange(settings.mode, shape, settings.axis, order, shapes, settings.options),
            activation=calls.function_of(settings.activation),
            is_whole_batch=settings.ranks == 1,
        )
        on_gpu = place.can.is_for_gpus
        counts = on_gpu and settings.ranks == 1 and _is_plain_counter(counter, place.device)
        if counts:
            with_counter = {**decision.plan.dtypes, "counter": dtypes.INT64}
            decision = decision._replace(plan=replace(decision.plan, dtypes=with_counter))
        prepared = place.call(decision, FORWARD_INPUTS, _FORWARD_RESULTS, settings)
        in_place = None
        if keeping is None and place.can.is_for_cpus and not decision.copies:
            y = decision.results["y"]
            if y.dtype == specs["x"].dtype and y.strides == strides:
                in_place = prepared.in_place(FORWARD_INPUTS, decision)
        add_one = None if counts else counter_increment(counter)
        return PreparedForward(prepared, in_place, keeping, add_one, on_gpu)

    named = dict(zip(FORWARD_INPUTS, tensors, strict=True)) | {"num_batches_tracked": counter}
    return _find_or_decide(forwards, key, named, settings, decide)


@dataclass(frozen=True, eq=False)
class BackwardRequest:
    """What backward asks of the kernels. `request` interns these, so they are quick to look up."""

    dtypes: tuple[torch.dtype | None, ...]
    """The dtypes of the gradients by x, residual, weight and bias, or None for unwanted ones."""
    order: tuple[int, ...]
    settings: Settings
    may_overwrite_dy: bool = False


request = functools.lru_cache(REMEMBERED)(BackwardRequest)
_backwards: TensorCalls[TensorCall] = TensorCalls(2 + len(_BACKWARD_INPUTS))
_outputs: TensorCalls[TensorCall] = TensorCalls(2 + len(_OUTPUT_INPUTS))
_moments: TensorCalls[TensorCall] = TensorCalls(3)


def _decide_with_statistics(
    table: TensorCalls[TensorCall],
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    asked: BackwardRequest,
    decide: Any,
) -> TensorCall | None:
    """Check and decide a call whose last input is the statistics, of which only the shape matters.

    Hooks on saved tensors, and callers of the operators, can hand back anything. The result is None
    if no kernel suits the inputs.
    """
    named = dict(zip(names[:-1], inputs, strict=False))
    present = {name: t for name, t in named.items() if t is not None}
    if not all(map(torch_tensors.is_plain, present.values())):
        return None
    device = named["x"].device
    if any(str(t.device) != str(device) for t in (*present.values(), inputs[-1])):
        raise RuntimeError(f"expected all tensors to be on the same device as x, {device}")
    for name, t in present.items():
        if t.dtype not in {"mask": (torch.bool,), "gate": (torch.uint8,)}.get(
            name, operands.FLOATS
        ):
            raise TypeError(f"{name} has dtype {t.dtype}, which the forward pass did not leave")
    return _find_or_decide(table, asked, named, asked.settings, decide, *inputs[-1].shape)


def backward(inputs: tuple[Any, ...], asked: BackwardRequest) -> list[Any] | None:
    """The gradients by x, residual, weight and bias, or None if no kernel suits the inputs."""
    x, mask, residual, z, gate, dy, statistics = inputs
    found = facts.read(get_num_threads(), *statistics.shape, x, mask, residual, z, gate, dy)
    prepared = _backwards.known.get((asked, found)) or _backwards.fill(asked, found)
    prepared = prepared or _decide_with_statistics(
        _backwards, _BACKWARD_INPUTS, inputs, asked, functools.partial(_decide_backward, asked)
    )
    try:  # This is `run_or_give_up` without the cost of a call.
        gradients = prepared and prepared.run(inputs, 1.0)
    except backends.Miscompiled as error:
        devices.give_up(x.device, asked.settings.backend, asked.settings.ranks, error)
        return None
    if gradients and asked.may_overwrite_dy and gradients[0] is None:
        gradients[0] = dy
    return gradients


def _decide_backward(
    asked: BackwardRequest, place: Placement, named: dict[str, Any], *rows: int
) -> TensorCall:
    settings, gate = asked.settings, named.pop("gate")
    specs = calls.specs(named) | {"statistics": ArraySpec.dense(rows, dtypes.FLOAT64)}
    shape = specs["x"].shape
    if gate is not None:
        specs["gate"] = gates.spec(gate, shape, asked.order, place.backend)
    channels = tuple(shape[a] for a in checks.channel_axes(settings.axis, shape))
    shapes = {"weight": channels, "bias": channels}
    results = {n: DTYPES[d] for n, d in zip(_GRADIENTS, asked.dtypes, strict=True) if d is not None}
    arranged = call.arrange(
        settings.mode, shape, settings.axis, asked.order, shapes, settings.in_effect.for_backward()
    )
    decision = call.decide(
        "backward", specs, results, arranged, activation=calls.function_of(settings.activation)
    )
    if asked.may_overwrite_dy and not decision.copies:
        others = dict(decision.results)
        dx, dy = others.pop("dx"), specs["dy"]
        if (dx.dtype, dx.strides) == (dy.dtype, dy.strides):
            decision = call.Decision(replace(decision.plan, is_in_place=True), others, {})
    return place.call(decision, _BACKWARD_INPUTS, _GRADIENTS, settings)


def output(inputs: tuple[Any, ...], asked: BackwardRequest) -> Tensor:
    """Compute y again from x, mask, residual and statistics, in the request's only dtype."""
    settings, (dtype,) = asked.settings, asked.dtypes
    assert dtype is not None

    def decide(place: Placement, named: dict[str, Any], *rows: int) -> TensorCall:
        specs = calls.specs(named) | {"statistics": ArraySpec.dense(rows, dtypes.FLOAT64)}
        decision = call.decide(
            "forward",
            specs,
            {"y": DTYPES[dtype]},
            call.arrange(
                settings.mode,
                specs["x"].shape,
                settings.axis,
                asked.order,
                {},
                settings.in_effect.for_backward(),
            ),
            activation=calls.function_of(settings.activation),
            is_whole_batch=False,
        )
        return place.call(decision, _OUTPUT_INPUTS, ["y"], settings, "output")

    prepared = _outputs.recall(asked, get_num_threads(), *inputs[-1].shape, *inputs[:-1])
    prepared = prepared or _decide_with_statistics(_outputs, _OUTPUT_INPUTS, inputs, asked, decide)
    if (results := run_or_give_up(prepared, settings, inputs, 0.0, 0.0)) is None:
        why = devices.obstacle(inputs[X].device, settings.backend)
        why = why or "a hook on saved tensors has returned something else than it was given"
        raise RuntimeError(f"recompute cannot rebuild a norm's output: {why}")
    y: Tensor = results[0]
    return y


def moments(x: Tensor, mask: Tensor | None, axis: int) -> Tensor | None:
    """The `formulas.Moments` of x, with a row for each field, or None if no kernel suits."""
    settings = Settings(training=True, axis=(axis,))

    def decide(place: Placement, named: dict[str, Any]) -> TensorCall:
        specs = calls.specs(named)
        shape, strides, *_ = specs["x"]
        arranged = call.arrange("batch", shape, axis, memory_order(shape, strides), {})
        decision = call.decide("moments", specs, {"moments": dtypes.FLOAT64}, arranged)
        return place.call(decision, ["x", "mask"], ["moments"], settings)

    if not torch_tensors.is_plain(x) or x.dtype not in operands.FLOATS:
        return None
    if mask is not None and mask.device != x.device:
        raise RuntimeError(f"expected all tensors to be on the same device as x, {x.device}")
    prepared = _find_or_decide(_moments, axis, {"x": x, "mask": mask}, settings, decide)
    results = run_or_give_up(prepared, settings, (x, mask))
    return None if results is None else results[0]


def forget(*, kinds: bool = True) -> None:
    """Clear the calls that are cached for each shape, and with `kinds` those for each kind too."""
    for table in (forwards, _backwards, _outputs, _moments):
        (table if kinds else table.known).clear()
