"""`normalize` and `forward`."""

from collections.abc import Hashable
from typing import Any

from bnorm import backends
from bnorm.activations import ActivationLike, resolve
from bnorm.arrays.call import Call, Roles, by_name, fingerprint
from bnorm.arrays.channels import Channels
from bnorm.arrays.convert import as_mask
from bnorm.arrays.saved import Parameter, Saved, Setup, check_saved
from bnorm.core import checks
from bnorm.core.activation import Activation, Function
from bnorm.core.cache import REMEMBERED, Cache
from bnorm.core.dtypes import FLOAT64, Array, native_float
from bnorm.core.formulas import Statistics
from bnorm.core.layout import memory_order
from bnorm.core.plan import OPERANDS, PARAMETERS, Mode

Axis = int | tuple[int, ...]

_LABELS = {"y": "out", "statistics": "saved"}
_RUNNING = {"mean": "running_mean", "var": "running_var", "count": "running_count"}
NORMALIZE = Roles("forward", frozenset({"y"}), _LABELS, frozenset({("y", "x"), ("y", "residual")}))
EVALUATE = Roles("forward", frozenset(_LABELS), _LABELS | _RUNNING)
TRAIN = Roles("forward", frozenset(_LABELS | _RUNNING), _LABELS | _RUNNING)

_MASK, _Y, _STATISTICS = map(OPERANDS["forward"].index, ("mask", "y", "statistics"))
_calls: Cache[Hashable, tuple[Call, Setup]] = Cache(REMEMBERED)


def _plan(
    operands: list[Any],
    roles: Roles,
    axis: Any,
    activation: Function | None,
    backend: Any,
    online: Any,
    unbiased: Any,
    skip_nonfinite: Any,
) -> tuple[Call, Setup]:
    arrays = by_name(operands, roles)
    x = arrays["x"]
    dtype = native_float("x", x.dtype)
    axes = checks.channel_axes(axis, x.shape)
    online = checks.flag("online", online)
    mode: Mode = "given" if roles is not TRAIN else "online" if online else "batch"
    dtypes = {name: array.dtype for name, array in arrays.items()}
    checks.statistics(dtypes, mode, roles.label("mean"), roles.label("var"))

    lined_up = {
        name: checks.parameter_shape(
            roles.label(name), arrays[name].shape, x.shape, axes, broadcast=mode == "given"
        )
        for name in (*PARAMETERS, "count")
        if name in arrays
    }
    parameters = {
        name: Parameter(
            arrays[name].shape, lined, native_float(roles.label(name), arrays[name].dtype)
        )
        for name, lined in lined_up.items()
    }
    channels = Channels.of(
        x.shape, () if mode == "given" else axes, memory_order(x.shape, x.strides), lined_up
    )
    if "mask" in arrays:
        lined_up["mask"] = checks.mask_shape(arrays["mask"].shape, x.shape, axes)
    elif mode == "batch":
        checks.enough_to_train(x.shape, axes)
    if "statistics" in arrays and (held := arrays["statistics"].shape[1]) != channels.count:
        raise ValueError(f"saved holds {held} channels, but this call has {channels.count}")

    unbiased, skip_nonfinite = checks.update_rule(mode, "mean" in arrays, unbiased, skip_nonfinite)
    call = Call(
        roles,
        mode,
        arrays,
        {"y": (x.shape, dtype), "statistics": ((len(Statistics._fields), channels.count), FLOAT64)},
        lined_up,
        channels,
        backend,
        activation=activation,
        unbiased=unbiased,
        skip_nonfinite=skip_nonfinite,
    )
    return call, Setup(mode, x.shape, axes, channels, parameters, backends.check(backend))


def prepare(
    operands: list[Any],
    roles: Roles,
    axis: Any,
    eps: float,
    momentum: float,
    activation: Activation | None,
    backend: Any,
    online: Any = False,
    unbiased: Any = False,
    skip_nonfinite: Any = False,
) -> tuple[Call, Setup]:
    """Check a call. `operands` comes with its arrays, and is completed for `Call.run`."""
    if operands[_MASK] is not None:
        operands[_MASK] = as_mask(operands[_MASK])
    if type(axis) is not int:
        axis = checks.integers("axis", axis)
    function, constants = (
        (activation.function, activation.constants) if activation else (None, None)
    )
    options: list[Any] = [roles, axis, function, backend, online, unbiased, skip_nonfinite]
    writes = roles is not NORMALIZE or operands[_Y] is not None
    key = fingerprint(operands, roles, options.copy(), writes)
    try:
        prepared = _calls[key]
    except (KeyError, TypeError):  # Planning names an option that cannot be hashed.
        prepared = None
    prepared = prepared or _calls.keep(key, _plan(operands, *options))
    operands += constants, checks.eps(eps), momentum
    return prepared


def normalize(
    x: Any,
    mean: Any,
    var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    inv_std: Any = None,
    axis: Axis = 1,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    residual: Any = None,
    mask: Any = None,
    out: Any = None,
    backend: str | None = None,
) -> Array:
    """`activation((x - mean) * inv_std * weight + bias + residual)`, in one pass over `x`.

    Args:
        x: Floats or integers, with 1 to 8 axes and any strides.
        mean, var, weight, bias: A 1-D parameter lies along `axis`; one of another rank broadcasts
            against `x`. `weight` and `bias` are optional.
        inv_std: In place of `var`, for which it is `1 / sqrt(var + eps)`.
        axis: The channel axis, or an ascending tuple of them.
        activation: A name, an object from `bnorm.activations`, or a function of one value.
        residual: Of x's shape.
        mask: Boolean or 0/1, with length 1 on the channel axis. The output is 0 where it is false.
        out: Where the result goes. It may be exactly `x` or `residual`.
        backend: `"auto"`, the default, which is `"cpu"` for arrays; `"reference"` or `"gl"`.

    Returns:
        An array with x's shape, dtype and memory order.
    """
    operands: list[Any] = [x, mask, residual, out, mean, var, inv_std, weight, bias, None, None]
    prepare(operands, NORMALIZE, axis, eps, 0.0, resolve(activation), backend)[0].run(operands)
    y: Array = operands[_Y] if out is None else out
    return y


def forward(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool,
    inv_std: Any = None,
    axis: Axis = 1,
    momentum: float = 0.1,
    eps: float = 1e-5,
    unbiased: bool = True,
    activation: ActivationLike = None,
    residual: Any = None,
    mask: Any = None,
    online: bool = False,
    running_count: Any = None,
    skip_nonfinite: bool = False,
    out: Any = None,
    saved: Saved | None = None,
    backend: str | None = None,
) -> tuple[Array, Saved]:
    """A layer's forward pass. Arguments not listed here are those of `normalize`.

    Args:
        running_mean, running_var: In training they are optional, and updated in place. Otherwise
            they are the statistics to use.
        training: Whether to normalize with the statistics of the batch.
        momentum: The weight of this batch in the running statistics.
        unbiased: Whether the variance that enters `running_var` divides by `n - 1`.
        mask: Only true positions enter the statistics. The others may hold NaN.
        online: Update the running statistics first, and normalize with them. This serves batches
            as small as one sample.
        running_count: Float64 counts of each channel's batches so far, or with `online` of its
            values. The momentum is then at least this batch's share, so that the initial
            statistics leave no trace.
        skip_nonfinite: Leave a channel's running statistics alone if they would not be finite.
        out: Where the result goes. It may not overlap another argument.
        saved: From an earlier call with as many channels, to be overwritten and returned.

    Returns:
        The output, and what `backward` needs.
    """
    if training is not True and training is not False:
        training = checks.flag("training", training)
    if saved is not None:
        check_saved(saved, to_refill=True)
    operands: list[Any] = [x, mask, residual, out, running_mean, running_var, inv_std, weight, bias]
    operands += running_count if training else None, saved and saved._statistics
    fused = resolve(activation)
    call, setup = prepare(
        operands,
        TRAIN if training else EVALUATE,
        axis,
        eps,
        checks.momentum(momentum),
        fused,
        backend,
        online,
        unbiased,
        skip_nonfinite,
    )
    try:
        call.run(operands)
    except KeyboardInterrupt:
        if saved is not None and hasattr(saved, "_setup"):
            del saved._setup  # Its statistics may be this call's, and the rest the last one's.
        raise
    saved = saved or Saved()
    saved._setup, saved._activation = setup, fused
    saved._borrowed, saved._statistics = operands[:_Y], operands[_STATISTICS]
    return operands[_Y] if out is None else out, saved
