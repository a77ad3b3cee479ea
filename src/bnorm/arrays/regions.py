"""A convolution between two layers as one region, which `bnorm.arrays.convolution` asks for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bnorm import backends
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
from bnorm.core.region import CONVOLUTION_INPUTS, NORM_VECTORS, PARAMETERS, Link, Region, order_of
from bnorm.utilities import cache

_BYTE = np.dtype(np.uint8)
_runners: cache.Cache[Any, tuple[Runner, list[str]]] = cache.of_runners()
_kinds: Kinds[tuple[Runner, list[str]]] = Kinds()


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
    """What a forward call leaves. It borrows `x`, which must stay unchanged until backward."""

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


def _link(layer: StagedLayer | None, convolution: Convolution | None) -> Link:
    if layer is None:
        return Link(convolution=convolution)
    return Link(Rule(layer.mode, layer.options), False, layer.function, convolution)


def forward(
    x: Any,
    kernel: Any,
    bias: Any,
    describe: Callable[[Shape, Shape], Convolution],
    norms: tuple[Any, Any],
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
    if bias is not None:
        operands["kernel_bias0"] = given = _dense_floats("bias", bias)
        checks.same_shape("bias", given.shape, "the channel axis of the output", shape[1:2])
    y = allocator(shape, dtype, order_of(is_last))()

    if norms[0] is not None and norms[0] is norms[1]:
        raise ValueError(
            "before and after are the same layer, but each needs statistics of its own"
        )
    before = _staged_layer("before", norms[0], array.shape, channel_axis)
    after = _staged_layer("after", norms[1], axes.outward(y).shape, channel_axis)
    links = _link(before, convolution), *([_link(after, None)] if after else [])
    for number, layer in enumerate((before, after)):
        operands |= {f"{n}{number}": v for n, v in (layer.operands if layer else {}).items()}
    typed = ["x", *(f"{n}{i}" for i in range(2) for n in (*NORM_VECTORS, *CONVOLUTION_INPUTS))]
    dtypes = {name: in_plan(operands[name].dtype) for name in typed if name in operands}
    region = Region("forward", operands["x"].shape, links, dtypes, is_last, is_last, for_backward)
    if for_backward:
        operands["kept"] = allocator((region.kept_bytes,), _BYTE)()
    _run(region, operands | {"y": y}, backend)
    for layer in filter(None, (before, after)):
        layer.commit()
    loans = [*dlpack.loans({"x": x}).values()] if for_backward else []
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
    found["dx"] = allocator(x.shape, x.dtype, order)()
    backward = region.for_backward({name: in_plan(array.dtype) for name, array in found.items()})
    _run(
        backward, operands | found | {"dy": _dense(axes.inward(dy), order, x.dtype)}, saved._backend
    )
    before, after, *_ = (
        *(
            link.norm and Gradients(weight=found.get(f"dweight{i}"), bias=found.get(f"dbias{i}"))
            for i, link in enumerate(region.links)
        ),
        None,
    )
    dx = axes.outward(found["dx"])
    return result_type(dx, found["dkernel0"], found.get("dkernel_bias0"), before, after)
