"""The public `normalize` and `forward`, which run a forward pass on NumPy's arrays."""

from typing import Any

from bnorm.activations import ActivationLike, resolve
from bnorm.arrays import dlpack
from bnorm.arrays.call import ArrayCall, ArrayCalls, CallMetadata, Roles
from bnorm.arrays.convert import as_mask
from bnorm.arrays.saved import ForwardSetup, Saved, check_saved
from bnorm.core import call, checks, options
from bnorm.core.activation import Activation, Function
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.layout import memory_order
from bnorm.core.plan import OPERANDS, PARAMETERS, RUNNING

Axis = int | tuple[int, ...]

_LABELS = {"y": "out", "statistics": "saved"}
NORMALIZE = Roles("forward", frozenset({"y"}), _LABELS, frozenset({("y", "x"), ("y", "residual")}))
EVALUATE = Roles("forward", frozenset(_LABELS), _LABELS | RUNNING)
TRAIN = Roles("forward", frozenset(_LABELS | RUNNING), _LABELS | RUNNING)

_X, _MASK, _RESIDUAL, _Y, _STATISTICS = map(
    OPERANDS["forward"].index, ("x", "mask", "residual", "y", "statistics")
)


def decide(
    request: CallMetadata, axis: Any, activation: Function | None, keywords: Any = ()
) -> tuple[call.Arrangement, call.Decision]:
    """Checks a forward call and plans it. `keywords` has the caller's options as (name, value)."""
    roles, specs = request.roles, request.specs()
    chosen = options.checked(dict(keywords), "forward")
    x, dtypes = request.arrays["x"], {name: a.dtype for name, a in request.arrays.items()}
    mode = chosen.mode_for(roles is TRAIN, x.shape, checks.channel_axes(axis, x.shape))
    checks.statistics(dtypes, chosen.mode(roles is TRAIN), roles.label("mean"), roles.label("var"))
    if roles is TRAIN:
        chosen.check_running_statistics("mean" in dtypes)
    parameters = {name: specs[name].shape for name in (*PARAMETERS, "count") if name in specs}
    order = memory_order(x.shape, x.strides)
    arranged = call.arrange(mode, x.shape, axis, order, parameters, chosen, roles.label)
    results = {"y": specs["x"].dtype, "statistics": FLOAT64}
    return arranged, call.decide(
        "forward", specs, results, arranged, activation=activation, label=roles.label
    )


def _new_call(request: CallMetadata, *choices: Any) -> tuple[ArrayCall, ForwardSetup]:
    arranged, decision = decide(request, *choices)
    specs, shapes = request.specs(), arranged.given
    parameters = tuple((name, specs[name].dtype) for name in shapes)
    chosen = arranged.options.for_backward()
    kind = arranged.mode, arranged.axes, arranged.channels.order, parameters, chosen
    setup = ForwardSetup(arranged, request.backend, kind, (arranged.shape, *shapes.values()))
    return request.call(arranged, decision), setup


_calls = ArrayCalls(_new_call)


def _prepare(
    operands: list[Any],
    roles: Roles,
    axis: Any,
    eps: float,
    momentum: float,
    activation: Activation | None,
    backend: Any,
    keywords: Any = (),
) -> tuple[ArrayCall, ForwardSetup]:
    """Checks a call. `operands` comes with its arrays, and is completed for `ArrayCall.run`."""
    if operands[_MASK] is not None:
        operands[_MASK] = as_mask(operands[_MASK])
    if type(axis) is not int:
        axis = checks.integers("axis", axis)
    function = activation.function if activation else None
    writes = roles is not NORMALIZE or operands[_Y] is not None
    prepared = _calls.find(operands, roles, backend, (axis, function, keywords), (), writes)
    constants = activation.constants if activation else None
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
        residual: An array of x's shape.
        mask: Boolean or 0/1, with length 1 on the channel axis. The output is 0 where it is false.
        out: Where the result goes. It may be exactly `x` or `residual`.
        backend: `"auto"`, the default, which is `"cpu"` for arrays; `"reference"` or `"gl"`.

    Returns:
        An array with x's shape, dtype and memory order.
    """
    operands: list[Any] = [x, mask, residual, out, mean, var, inv_std, weight, bias, None, None]
    _prepare(operands, NORMALIZE, axis, eps, 0.0, resolve(activation), backend)[0].run(operands)
    y: Array = operands[_Y] if out is None else out
    return y


@options.as_keywords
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
    activation: ActivationLike = None,
    residual: Any = None,
    mask: Any = None,
    running_count: Any = None,
    out: Any = None,
    saved: Saved | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> tuple[Array, Saved]:
    """A layer's forward pass. Arguments not listed here are those of `normalize`.

    Args:
        running_mean, running_var: In training they are optional, and updated in place. Otherwise
            they are the statistics to use.
        training: Whether to normalize with the statistics of the batch.
        momentum: The weight of this batch in the running statistics.
        mask: Only true positions enter the statistics. The others may hold NaN.
        running_count: Float64 counts of each channel's batches so far, or with `online` of its
            values. The momentum is then at least this batch's share, so that the initial
            statistics leave no trace.
        out: Where the result goes. It may not overlap another argument.
        saved: The `Saved` of an earlier call with as many channels, to overwrite and return.

    Returns:
        The output, and what `backward` needs.
    """
    if training is not True and training is not False:
        training = checks.flag("training", training)
    if saved is not None:
        check_saved(saved, to_refill=True)
    operands: list[Any] = [x, mask, residual, out, running_mean, running_var, inv_std, weight, bias]
    operands += running_count if training else None, saved and saved._statistics
    fused, limits = resolve(activation), None
    if keywords and (limits := checks.limits("renorm", keywords.get("renorm"))):
        keywords["renorm"] = options.ANY_LIMITS
    prepared, setup = _prepare(
        operands,
        TRAIN if training else EVALUATE,
        axis,
        eps,
        checks.momentum(momentum),
        fused,
        backend,
        tuple(keywords.items()) if keywords else (),
    )
    if limits:
        operands += limits
    try:
        prepared.run(operands)
    except KeyboardInterrupt:
        if saved is not None and hasattr(saved, "_setup"):
            del saved._setup  # Its statistics may be this call's, and the rest the last one's.
        raise
    saved = saved or Saved()
    saved._setup, saved._activation = setup, fused
    saved._borrowed, saved._statistics = operands[:_Y], operands[_STATISTICS]
    saved._loans = ()
    if operands[_X] is not x or operands[_MASK] is not mask or operands[_RESIDUAL] is not residual:
        saved._loans = [*dlpack.loans({"x": x, "mask": mask, "residual": residual}).values()]
    return operands[_Y] if out is None else out, saved
