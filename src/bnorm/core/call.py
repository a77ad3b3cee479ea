"""Turns what is known of a call's operands into its plan, its results and the copies it needs.

Every front end describes its arrays as `ArraySpec`s and leaves these decisions to this module. The
sizes may be those of `bnorm.core.sizes`, so that one decision serves a whole kind of call.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from bnorm.core import checks, options
from bnorm.core.activation import Function
from bnorm.core.channels import Channels
from bnorm.core.dtypes import FLOAT64, DType, Shape, in_plan
from bnorm.core.formulas import Correction, Moments, Statistics
from bnorm.core.layout import (
    BROADCAST,
    Runs,
    classify,
    dense_strides,
    follows,
    is_dense,
    samples_first,
)
from bnorm.core.options import Mode, Options
from bnorm.core.plan import OPERANDS, PARAMETER_GRADIENTS, TENSORS, Plan, Step

# The operands that hold several float64 values for each channel, and how many.
RECORDS = {"statistics": len(Statistics._fields), "moments": len(Moments._fields)}

# A function from an operand's name to the name by which the caller knows it, for error messages.
Label = Callable[[str], str]


class ArraySpec(NamedTuple):
    """All that a decision needs to know of an array, whichever library it comes from."""

    shape: Shape
    strides: tuple[int, ...]
    """They count elements, not bytes."""
    dtype: DType
    unreadable: str | None = None
    """Why its memory does not hold values of that dtype at those strides, if it does not."""

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: tuple[int, ...] | None = None) -> "ArraySpec":
        return ArraySpec(shape, dense_strides(shape, order or tuple(range(len(shape)))), dtype)


class Arrangement(NamedTuple):
    """How the parameters line up with x. A backward pass has the same one as its forward pass."""

    mode: Mode
    shape: Shape
    """The shape of x."""
    axes: tuple[int, ...]
    """The axes that the caller has named as the channels."""
    channels: Channels
    given: dict[str, Shape]
    """The shape of each parameter, as the caller gave it."""
    lined_up: dict[str, Shape]
    """The shape of each parameter, padded with ones to x's rank."""
    options: Options
    """An option that has no effect on this call has its default here."""

    @property
    def runs(self) -> Runs | None:
        return Runs.of(self.shape, self.options.ghost)

    @property
    def statistics_shape(self) -> Shape:
        runs = self.runs
        return saved_fields(self.options), self.channels.number * (runs.number if runs else 1)


def saved_fields(in_effect: Options) -> int:
    """How many vectors a forward pass leaves in `statistics`."""
    return RECORDS["statistics"] + (0 if in_effect.renorm is None else len(Correction._fields))


def arrange(
    mode: Mode,
    shape: Shape,
    axis: object,
    order: tuple[int, ...],
    parameters: Mapping[str, Shape],
    chosen: Options = options.DEFAULT,
    label: Label = str,
) -> Arrangement:
    """Checks `axis` and the parameters' shapes against x's `shape`, and lines them up with x.

    `order` lists the axes as the results should have them in memory, outermost first.
    """
    axes = checks.channel_axes(axis, shape)
    in_effect = chosen.in_effect(mode, "mean" in parameters)
    if in_effect.ghost is not None:
        checks.samples_on_axis_0(axes)
        order = samples_first(order)
    lined_up = {
        name: checks.parameter_shape(label(name), given, shape, axes, broadcast=mode == "given")
        for name, given in parameters.items()
    }
    # Given statistics that are the same along an axis need no channel for each place on it.
    along = () if mode == "given" and "mean" in parameters else axes
    channels = Channels.of(shape, along, order, lined_up)
    return Arrangement(mode, shape, axes, channels, dict(parameters), lined_up, in_effect)


class Copy(NamedTuple):
    """A stand-in for an operand that a back end cannot take as it is."""

    reason: str
    spec: ArraySpec


class Decision(NamedTuple):
    plan: Plan
    results: dict[str, ArraySpec]
    """The results that the front end has to allocate."""
    copies: dict[str, Copy]


def _result_spec(name: str, dtype: DType, arranged: Arrangement) -> ArraySpec:
    channels = arranged.channels
    if name in TENSORS:
        return ArraySpec.dense(arranged.shape, dtype, channels.order)
    if name == "statistics":
        return ArraySpec.dense(arranged.statistics_shape, dtype)
    if name in RECORDS:
        return ArraySpec.dense((RECORDS[name], channels.number), dtype)
    return ArraySpec.dense(arranged.given[name.removeprefix("d")], dtype)


def _check_shapes(
    operands: Mapping[str, ArraySpec],
    results: Mapping[str, DType],
    arranged: Arrangement,
    label: Label,
) -> None:
    for name, spec in operands.items():
        if name in TENSORS and name not in BROADCAST:
            checks.same_shape(label(name), spec.shape, "x", arranged.shape)
        elif name == "statistics" and spec.shape != arranged.statistics_shape:
            fields, channels = arranged.statistics_shape
            if spec.shape[:-1] != (fields,):
                raise ValueError(
                    f"{label(name)} has shape {spec.shape}, but its first axis has shape "
                    f"{(fields,)} in a call with{'' if arranged.options.renorm else 'out'} renorm"
                )
            raise ValueError(
                f"{label(name)} holds {spec.shape[-1]} channels, but this call has {channels}"
                + " in all its runs" * (arranged.runs is not None)
            )
        elif name in results:
            expected = _result_spec(name, results[name], arranged).shape
            checks.same_shape(label(name), spec.shape, "the result", expected)
        # A parameter's gradient is computed in float64, so any buffer can take it.
        if name in TENSORS and results.get(name, spec.dtype) != spec.dtype:
            raise TypeError(
                f"{label(name)} has dtype {spec.dtype}, but the result is {results[name]}"
            )


def _strides_and_copy(
    spec: ArraySpec, shape: Shape, order: tuple[int, ...]
) -> tuple[Shape, Copy | None]:
    """The strides that the back end will see for a tensor, and the copy that it needs, if any.

    `shape` is the tensor's own shape, padded to x's rank.
    """
    strides, reason = (0,) * (len(shape) - len(spec.shape)) + spec.strides, spec.unreadable
    if not reason and not follows(shape, strides, order):
        reason = "its strides do not form contiguous rows in x's order"
    copy = Copy(reason, ArraySpec.dense(shape, spec.dtype, order)) if reason else None
    strides = copy.spec.strides if copy else strides
    return tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True)), copy


def _vector_copy(name: str, spec: ArraySpec, arranged: Arrangement) -> Copy | None:
    """The copy that makes a parameter or its gradient a dense vector, or None if it is one."""
    is_gradient, channels = name in PARAMETER_GRADIENTS, arranged.channels
    lined_up, reason = arranged.lined_up[name.removeprefix("d")], spec.unreadable
    if lined_up != channels.kept:
        reason = "it is broadcast over the channels"
    elif not channels.is_vector(lined_up) or not is_dense(spec.shape, spec.strides):
        reason = "it is not contiguous in x's order"
    # A gradient's stand-in is summed over the axes that were broadcast, and so must not be rounded.
    dtype = FLOAT64 if is_gradient else spec.dtype
    return Copy(reason, ArraySpec.dense((channels.number,), dtype)) if reason else None


def decide(
    step: Step,
    operands: Mapping[str, ArraySpec],
    results: Mapping[str, DType],
    arranged: Arrangement,
    *,
    activation: Function | None = None,
    accumulate: frozenset[str] = frozenset(),
    label: Label = str,
    is_whole_batch: bool = True,
) -> Decision:
    """Checks all that kernels take for granted of the shapes, and plans the call.

    `results` has the dtype of each result. A result that is among the `operands` is the caller's
    own buffer. Without `is_whole_batch`, the statistics also come from other tensors than x.
    """
    mode, shape, axes, channels, *_ = arranged
    _check_shapes(operands, results, arranged, label)
    shapes = {"factor": operands["factor"].shape} if "factor" in operands else {}
    if "mask" in operands:
        shapes["mask"] = checks.mask_shape(operands["mask"].shape, shape, axes)
    elif (step, mode) == ("forward", "batch") and is_whole_batch:
        checks.enough_to_train(shape, axes, arranged.options.ghost)

    fresh = {
        n: _result_spec(n, dtype, arranged) for n, dtype in results.items() if n not in operands
    }
    dtypes, strides, copies = {}, {}, {}
    for name in OPERANDS[step]:
        spec = operands.get(name) or fresh.get(name)
        if spec is None or name in RECORDS:
            continue
        if name in TENSORS:
            strides[name], copy = _strides_and_copy(spec, shapes.get(name, shape), channels.order)
        else:
            copy = _vector_copy(name, spec, arranged)
        dtypes[name] = in_plan((copy.spec if copy else spec).dtype)
        if copy:
            copies[name] = copy
    layout = classify(shape, channels.axes, channels.order, strides, arranged.runs)
    plan = Plan(step, mode, layout, dtypes, activation, arranged.options, accumulate)
    return Decision(plan, fresh, copies)
