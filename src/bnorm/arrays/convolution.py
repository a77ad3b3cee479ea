"""The public `depthwise` and `depthwise_backward`: a depthwise convolution between two norms."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bnorm import backends
from bnorm.arrays import dlpack
from bnorm.arrays.allocate import allocator
from bnorm.arrays.backward import Gradients, backward
from bnorm.arrays.convert import as_array
from bnorm.arrays.layer import BatchNorm, StagedLayer
from bnorm.arrays.saved import Saved
from bnorm.arrays.windows import windows_of
from bnorm.backends import reference_depthwise
from bnorm.backends.cpu import settings, stencil
from bnorm.backends.kinds import Kinds
from bnorm.core import checks, sizes
from bnorm.core.depthwise import OPERANDS, VECTORS, DepthwisePlan
from bnorm.core.dtypes import Array, DType, Shape, in_plan, native_float
from bnorm.core.layout import memory_order
from bnorm.core.plan import Host, Runner
from bnorm.utilities import cache

_BINDERS = {"cpu": stencil.bind, "reference": reference_depthwise.bind}
_runners: cache.Cache[Any, Runner] = cache.of_runners()
_kinds: Kinds[Runner] = Kinds()


class _Axes(NamedTuple):
    """How the caller's tensors become a plan's, which have four axes with the channels second."""

    rank: int
    channels: int

    def inward(self, array: Array) -> Array:
        moved = np.moveaxis(array, self.channels, 1)
        return moved if self.rank == 4 else moved[..., None]

    def outward(self, array: Array) -> Array:
        return np.moveaxis(array if self.rank == 4 else array[..., 0], 1, self.channels)


@dataclass(frozen=True, slots=True, repr=False)
class DepthwiseSaved:
    """Returned by `depthwise`. It borrows `x`, which must stay unchanged until backward."""

    _plan: DepthwisePlan
    _axes: _Axes
    _backend: str
    _operands: dict[str, Any]
    _gradients: dict[str, tuple[Shape, DType]]
    _loans: Iterable[dlpack.Loan]
    _after: Saved | None

    def __repr__(self) -> str:
        return f"DepthwiseSaved(x of shape {self._axes.outward(self._operands['x']).shape})"


@dataclass(slots=True)
class DepthwiseGradients:
    """The gradients by a call's inputs. Each has its input's shape, or is None if it was absent."""

    x: Array
    kernel: Array
    bias: Array | None
    before: Gradients | None
    """The gradients by the first norm's `weight` and `bias`."""
    after: Gradients | None
    """The gradients by the second norm's `weight` and `bias`."""


def _runner(plan: DepthwisePlan, operands: dict[str, Any], backend: str) -> Runner:
    arrays = {
        n: a for n, a in operands.items() if isinstance(a, np.ndarray) and "constants" not in n
    }
    dtypes = tuple((n, in_plan(a.dtype)) for n, a in arrays.items() if n != "statistics")
    kind = replace(plan, shape=(), dtypes=dtypes), backend  # type: ignore[arg-type]
    numbers = sizes.pack(settings.threads, *plan.shape)

    def decide(numbers: list[int]) -> Runner:
        whole = replace(plan, shape=tuple(numbers[1:]), dtypes=dict(dtypes))
        return _BINDERS[backend](whole, Host(numbers[0]))

    if (runner := _runners.get((kind, numbers))) is None:
        runner = _kinds.fill(kind, numbers) or _kinds.decide(kind, numbers, decide, backend)
        _runners.keep((kind, numbers), runner)
    return runner


def forget() -> None:
    """Empties the caches of decided calls."""
    _runners.clear()
    _kinds.clear()


def _run(plan: DepthwisePlan, operands: dict[str, Any], backend: str) -> None:
    _runner(plan, operands, backend)(*map(operands.get, OPERANDS[plan.step]))


def _dense(tensor: Array, plan: DepthwisePlan, dtype: DType) -> Array:
    if tensor.dtype == dtype and tensor.transpose(plan.order).flags.c_contiguous:
        return tensor
    copy = allocator(tensor.shape, dtype, plan.order)()
    copy[...] = tensor
    return copy


def _dense_floats(name: str, value: Any) -> Array:
    """A dense copy of `value` as floats."""
    array = as_array(name, value)
    return np.array(array, native_float(name, array.dtype), order="C")


def _staged_layer(name: str, layer: Any, shape: Shape, axis: int) -> StagedLayer | None:
    if layer is None:
        return None
    if not isinstance(layer, BatchNorm):
        raise TypeError(
            f"{name} is a {type(layer).__name__}, but must be a bnorm.BatchNorm or None"
        )
    if type(layer).forward is not BatchNorm.forward:
        raise TypeError(f"{name} has a forward of its own, which one call cannot run")
    if checks.channel_axes(layer.axis, shape) != (axis,):
        raise ValueError(f"{name} has axis={layer.axis}, but the channels of x are on axis {axis}")
    return StagedLayer(layer, shape, name)


def depthwise(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    stride: int | tuple[int, ...] = 1,
    padding: Any = 0,
    dilation: int | tuple[int, ...] = 1,
    before: BatchNorm | None = None,
    after: BatchNorm | None = None,
    axis: int = 1,
    for_backward: bool = True,
    backend: str | None = None,
) -> tuple[Array, DepthwiseSaved | None]:
    """`after(convolve(before(x)))`, where each channel is convolved with a filter of its own.

    What `before` and its activation compute is never stored. Each layer runs in the mode that it
    is in, and in training updates its running statistics.

    Args:
        x: Samples, channels and one or two more axes.
        kernel: `(channels, length)` or `(channels, rows, columns)`, or PyTorch's shape with a 1
            after the channels. As in the frameworks, it is not flipped.
        bias: One value for each channel.
        stride, dilation: One number, or one for each axis that is convolved.
        padding: The zeros around the output of `before`: one number, one for each axis, a pair
            `(before, after)` for each axis, `"valid"` for none, or `"same"` for an output at
            every `stride` positions.
        before, after: Layers with their activations, or None.
        axis: The axis of the channels, in x and in the layers.
        for_backward: With False nothing is saved, and an `after` in eval mode takes no pass of
            its own.
        backend: `"auto"`, the default, which is `"cpu"`; or `"reference"`.

    Returns:
        The output, with x's dtype and its channels where x has them in memory; and what
        `depthwise_backward` needs, or None.
    """
    backend, array = backends.check(backend, tuple(_BINDERS)), as_array("x", x)
    for_backward, dtype = checks.flag("for_backward", for_backward), native_float("x", array.dtype)
    if array.ndim not in (3, 4) or 0 in array.shape:
        raise ValueError(
            f"x has shape {array.shape}, but must have 3 or 4 axes, none of them empty"
        )
    (channel_axis,) = checks.channel_axes(checks.integer("axis", axis), array.shape)
    if channel_axis == 0:
        raise ValueError(f"axis is {axis}, but the first axis of x holds its samples")
    axes = _Axes(array.ndim, channel_axis)
    planes, filters = axes.inward(array), _dense_floats("kernel", kernel)
    inner = np.moveaxis(array, channel_axis, 1)
    windows = windows_of(inner.shape, filters.shape, stride, padding, dilation)
    is_last = memory_order(inner.shape, inner.strides)[-1] == 1
    plan = DepthwisePlan("forward", planes.shape, windows, is_last, {})
    operands: dict[str, Any] = {"x": _dense(planes, plan, dtype), "kernel": filters}
    if bias is not None:
        operands["kernel_bias"] = _dense_floats("bias", bias)
        checks.parameter_shape(
            "bias", operands["kernel_bias"].shape, inner.shape, (1,), broadcast=False
        )
    operands["y"] = allocator(plan.output_shape, dtype, plan.order)()
    y = axes.outward(operands["y"])

    if before is not None and before is after:
        raise ValueError(
            "before and after are the same layer, but each needs statistics of its own"
        )
    first, second = (
        _staged_layer("before", before, array.shape, channel_axis),
        _staged_layer("after", after, y.shape, channel_axis),
    )
    if first is not None:
        plan = replace(plan, mode=first.mode, activation=first.function, options=first.options)
        operands |= first.operands | {"statistics": np.empty(plan.statistics_shape)}
    is_one_pass = second is not None and second.mode == "given" and not for_backward
    if second is not None and is_one_pass:
        plan = replace(plan, after_activation=second.function)
        operands |= {f"after_{n}": second.operands.get(n) for n in (*VECTORS, "constants", "eps")}
    _run(plan, operands, backend)
    kept = None
    if after is not None and not is_one_pass:
        y, kept = after.forward(y)
    if first is not None:
        first.commit()
    if not for_backward:
        return y, None
    names = ("kernel", "kernel_bias", "weight", "bias")
    gradients = {f"d{n}": (a.shape, a.dtype) for n in names if (a := operands.get(n)) is not None}
    needed = {name: operands.get(name) for name in ("x", "kernel", "statistics", "constants")}
    loans = [*dlpack.loans({"x": x}).values()]
    return y, DepthwiseSaved(plan, axes, backend, needed, gradients, loans, kept)


def depthwise_backward(dy: Any, saved: DepthwiseSaved) -> DepthwiseGradients:
    """The gradients of a `depthwise` call, from the gradient `dy` by its output."""
    if not isinstance(saved, DepthwiseSaved):
        kind = "None" if saved is None else f"a {type(saved).__name__}"
        raise TypeError(
            f"saved is {kind}, but must come from bnorm.depthwise with for_backward=True"
        )
    for loan in saved._loans:
        loan.check()
    plan, axes, dtype = (
        replace(saved._plan, step="backward"),
        saved._axes,
        saved._operands["x"].dtype,
    )
    dy = as_array("dy", dy)
    native_float("dy", dy.dtype)
    checks.same_shape(
        "dy", dy.shape, "the output", axes.outward(np.broadcast_to(0, plan.output_shape)).shape
    )
    after = None
    if saved._after is not None:
        of_norm = backward(dy, saved._after)
        dy, after = of_norm.x, replace(of_norm, x=None)
    results = {name: np.empty(*spec) for name, spec in saved._gradients.items()}
    results["dx"] = allocator(plan.shape, dtype, plan.order)()
    _run(
        plan,
        saved._operands | results | {"dy": _dense(axes.inward(dy), plan, dtype)},
        saved._backend,
    )
    before = plan.mode and Gradients(weight=results.get("dweight"), bias=results.get("dbias"))
    dx = axes.outward(results["dx"])
    return DepthwiseGradients(dx, results["dkernel"], results.get("dkernel_bias"), before, after)
