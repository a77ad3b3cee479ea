"""A convolution between two layers as one region, which `bnorm.arrays.convolution` asks for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bnorm import activations, backends
from bnorm.arrays import dlpack
from bnorm.arrays.allocate import allocator
from bnorm.arrays.backward import Gradients
from bnorm.arrays.convert import as_array
from bnorm.arrays.layer import BatchNorm, StagedLayer
from bnorm.backends import thread_limit
from bnorm.backends.kinds import Kinds
from bnorm.core import checks, sizes
from bnorm.core.convolutions import Convolution
from bnorm.core.dtypes import Array, DType, Shape, in_plan, native_float
from bnorm.core.layout import memory_order
from bnorm.core.passes import Rule
from bnorm.core.plan import Host, Runner
from bnorm.core.region import NORM_VECTORS, PARAMETERS, Link, Region, order_of
from bnorm.utilities import cache

_BYTE = np.dtype(np.uint8)
_runners: cache.Cache[Any, tuple[Runner, list[str]]] = cache.of_runners()
_kinds: Kinds[tuple[Runner, list[str]]] = Kinds()


class Steps(NamedTuple):
    """What a call asks for around its convolution, as the caller gave it."""

    before: Any
    after: Any
    before_slopes: Any
    after_slopes: Any
    factor: Any
    residual: Any
    activate_first: Any
    gate: Any = None


class _Axes(NamedTuple):
    """How the caller's tensors become a region's, which have four axes with the channels second."""

    channels: int
    lengths: Shape
    """Those of x, beyond its samples and channels."""

    def inward(self, array: Array) -> Array:
        moved = np.moveaxis(array, self.channels, 1)
        return moved if moved.ndim == 4 else moved.reshape(*moved.shape[:2], -1, 1)

    def outward(self, array: Array) -> Array:
        lengths = array.shape[2 : 2 + len(self.lengths)] if len(self.lengths) < 3 else self.lengths
        return np.moveaxis(array.reshape(*array.shape[:2], *lengths), 1, self.channels)


@dataclass(frozen=True, slots=True, repr=False)
class ConvolutionSaved:
    """What a forward call leaves. It borrows `x` and `residual`."""

    _region: Region
    _axes: _Axes
    _backend: str
    _operands: dict[str, Any]
    _loans: Iterable[dlpack.Loan]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(x of shape {self._axes.outward(self._operands['x']).shape})"


@dataclass(slots=True)
class ConvolutionGradients:
    """The gradients by a call's inputs. Each has its input's shape, or is None if it was absent."""

    x: Array
    kernel: Array
    bias: Array | None
    before: Gradients | None
    """The gradients by the first norm's `weight` and `bias`."""
    after: Gradients | None
    """The gradients by the second norm's `weight` and `bias`."""
    before_slopes: Array | None = None
    after_slopes: Array | None = None
    residual: Array | None = None
    gate: Array | None = None


S = TypeVar("S", bound=ConvolutionSaved)
G = TypeVar("G", bound=ConvolutionGradients)


def forget() -> None:
    """Empties the caches of decided calls."""
    _runners.clear()
    _kinds.clear()


def _run(region: Region, operands: dict[str, Any], backend: str) -> None:
    kind = replace(region, shape=(), dtypes=(*region.dtypes.items(),)), backend  # type: ignore[arg-type]
    numbers = sizes.pack(thread_limit.threads, *region.shape)

    def decide(numbers: list[int]) -> tuple[Runner, list[str]]:
        sized = replace(region, shape=tuple(numbers[1:]))
        return backends.bind(sized, backend, Host(numbers[0])), region.operands

    if (found := _runners.get((kind, numbers))) is None:
        found = _kinds.fill(kind, numbers) or _kinds.decide(kind, numbers, decide, backend)
        _runners.keep((kind, numbers), found)
    runner, names = found
    runner(*map(operands.get, names))


def _dense(tensor: Array, order: tuple[int, ...], dtype: DType) -> Array:
    if tensor.dtype == dtype and tensor.transpose(order).flags.c_contiguous:
        return tensor
    copy = allocator(tensor.shape, dtype, order)()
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


def _link(layer: StagedLayer | None) -> Link:
    return Link(Rule(layer.mode, layer.options), activation=layer.function) if layer else Link()


def _check_together(steps: Steps) -> None:
    if steps.before is not None and steps.before is steps.after:
        raise ValueError(
            "before and after are the same layer, but each needs statistics of its own"
        )
    if steps.gate is not None and steps.before is not None:
        raise ValueError(
            "gate and before are both given, but a call takes only one; call before apart"
        )
    has_more = steps.factor is not None or steps.residual is not None
    if steps.after is None and (has_more or checks.flag("activate_first", steps.activate_first)):
        raise ValueError("after is None, but factor, residual and activate_first need that layer")
    for name, slopes in (("before", steps.before_slopes), ("after", steps.after_slopes)):
        if slopes is None:
            continue
        own = activations.resolve(getattr(getattr(steps, name), "activation", None))
        if own is None or own.function != activations.leaky_relu().function:
            raise ValueError(f"{name} has the activation {own}, but {name}_slopes needs leaky_relu")


def _vectors(bias: Any, steps: Steps, x: Array, outputs: int) -> dict[str, Array]:
    """Checked copies of the small arrays that are present, by their names in a region."""
    found = {}
    for operand, name, value, part, shape in (
        ("kernel_bias0", "bias", bias, "the channel axis of the output", (outputs,)),
        ("leak0", "before_slopes", steps.before_slopes, "the channel axis of x", x.shape[1:2]),
        ("leak1", "after_slopes", steps.after_slopes, "the channel axis of the output", (outputs,)),
        ("factor0", "gate", steps.gate, "one position of x", x.shape[:2]),
        ("factor1", "factor", steps.factor, "the first axis of x", x.shape[:1]),
    ):
        if value is not None:
            array = _dense_floats(name, value)
            checks.same_shape(name, array.shape, part, shape)
            found[operand] = array.astype(x.dtype) if operand.startswith("factor") else array
    return found


def forward(
    x: Any,
    kernel: Any,
    bias: Any,
    describe: Callable[[Shape, Shape], Convolution],
    steps: Steps,
    axis: Any,
    for_backward: Any,
    backend: Any,
    saved_type: type[S],
) -> tuple[Array, S | None]:
    """Checks and runs a call. `describe` takes the shapes of x, with the channels second, and of
    the kernel. It checks them, and returns the convolution."""
    backend, array = backends.check(backend, backends.WITH_CONVOLUTIONS), as_array("x", x)
    for_backward, dtype = checks.flag("for_backward", for_backward), native_float("x", array.dtype)
    if array.ndim < 2 or 0 in array.shape:
        raise ValueError(
            f"x has shape {array.shape}, but must have at least 2 axes, none of them empty"
        )
    (channel_axis,) = checks.channel_axes(checks.integer("axis", axis), array.shape)
    if channel_axis == 0:
        raise ValueError(f"axis is {axis}, but the first axis of x holds its samples")
    inner = np.moveaxis(array, channel_axis, 1)
    operands = {"kernel0": _dense_floats("kernel", kernel)}
    convolution = describe(inner.shape, operands["kernel0"].shape)
    axes = _Axes(channel_axis, inner.shape[2:])
    is_last = memory_order(inner.shape, inner.strides)[-1] == 1
    operands["x"] = _dense(axes.inward(array), order_of(is_last), dtype)
    shape = convolution.output_shape(operands["x"].shape)
    operands |= _vectors(bias, steps, operands["x"], shape[1])
    y = allocator(shape, dtype, order_of(is_last))()
    if steps.residual is not None:
        residual = as_array("residual", steps.residual)
        native_float("residual", residual.dtype)
        checks.same_shape("residual", residual.shape, "the output", axes.outward(y).shape)
        operands["residual"] = _dense(axes.inward(residual), order_of(is_last), dtype)

    before = _staged_layer("before", steps.before, array.shape, channel_axis)
    after = _staged_layer("after", steps.after, axes.outward(y).shape, channel_axis)
    _check_together(steps)
    first = _link(before)._replace(convolution=convolution, has_factor="factor0" in operands)
    last = _link(after)._replace(
        has_factor="factor1" in operands,
        has_residual="residual" in operands,
        activates_first=checks.flag("activate_first", steps.activate_first),
    )
    links = (first, last) if after else (first,)
    for number, layer in enumerate((before, after)):
        operands |= {f"{n}{number}": v for n, v in (layer.operands if layer else {}).items()}
    typed = ["x", *(f"{n}{i}" for i in range(2) for n in (*NORM_VECTORS, *PARAMETERS))]
    dtypes = {name: in_plan(operands[name].dtype) for name in typed if name in operands}
    region = Region("forward", operands["x"].shape, links, dtypes, is_last, is_last, for_backward)
    if for_backward:
        operands["kept"] = allocator((region.kept_bytes,), _BYTE)()
    _run(region, operands | {"y": y}, backend)
    for layer in filter(None, (before, after)):
        layer.commit()
    loans = [*dlpack.loans({"x": x, "residual": steps.residual}).values()] if for_backward else []
    saved = saved_type(region, axes, backend, operands, loans)
    return axes.outward(y), saved if for_backward else None


def backward(dy: Any, saved: Any, kind: str, saved_type: type[S], result_type: type[G]) -> G:
    """Checks and runs the backward pass of a call of the function that is named `kind`."""
    if not isinstance(saved, saved_type):
        given = "None" if saved is None else f"a {type(saved).__name__}"
        raise TypeError(f"saved is {given}, but must come from bnorm.{kind} with for_backward=True")
    for loan in saved._loans:
        loan.check()
    region, axes, operands = saved._region, saved._axes, saved._operands
    dy, x, order = as_array("dy", dy), operands["x"], order_of(region.x_is_channels_last)
    native_float("dy", dy.dtype)
    expected = axes.outward(np.broadcast_to(0, region.shapes[-1])).shape
    checks.same_shape("dy", dy.shape, "the output", expected)
    learned = (f"{name}{number}" for number in range(2) for name in PARAMETERS)
    found = {f"d{name}": np.empty_like(operands[name]) for name in learned if name in operands}
    found.pop("dfactor1", None)
    found["dx"] = allocator(x.shape, x.dtype, order)()
    dy, last = _dense(axes.inward(dy), order, x.dtype), region.links[-1]
    if last.activates_the_sum:
        found["dresidual"] = allocator(dy.shape, x.dtype, order)()
    backward = region.for_backward({name: in_plan(array.dtype) for name, array in found.items()})
    _run(backward, operands | found | {"dy": dy}, saved._backend)
    if last.has_residual and not last.activates_the_sum:
        found["dresidual"] = dy.copy("K")
    before, after, *_ = (
        *(
            link.norm and Gradients(weight=found.get(f"dweight{i}"), bias=found.get(f"dbias{i}"))
            for i, link in enumerate(region.links)
        ),
        None,
    )
    return result_type(
        x=axes.outward(found["dx"]),
        kernel=found["dkernel0"],
        bias=found.get("dkernel_bias0"),
        before=before,
        after=after,
        before_slopes=found.get("dleak0"),
        after_slopes=found.get("dleak1"),
        residual=axes.outward(found["dresidual"]) if last.has_residual else None,
        gate=found.get("dfactor0"),
    )
