"""The public `backward`, which computes the gradients of a `forward` pass on NumPy's arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bnorm.arrays.call import ArrayCall, ArrayCalls, CallMetadata, Roles
from bnorm.arrays.saved import Kind, Saved, check_saved
from bnorm.core import call, checks
from bnorm.core.activation import Function
from bnorm.core.dtypes import Array, DType
from bnorm.core.plan import OPERANDS, PARAMETERS

# What a pass can have gradients by, in the order that those have among the operands.
_NAMES = ("x", "residual", *PARAMETERS)
_BY_DEFAULT = ("x", "residual", "weight", "bias")
_FIRST_GRADIENT = OPERANDS["backward"].index("dx")
_ROLES = Roles(
    "backward",
    frozenset(f"d{name}" for name in _NAMES),
    {f"d{name}": f"out[{name!r}]" for name in _NAMES} | {"statistics": "saved"},
    frozenset({("dx", "dy")}),
)


@dataclass(slots=True)
class Gradients:
    """The gradients by a pass's inputs. Each has its input's shape, or is None if not computed."""

    x: Array | None = None
    residual: Array | None = None
    mean: Array | None = None
    var: Array | None = None
    inv_std: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


def _new_call(
    request: CallMetadata,
    forward: Kind,
    activation: Function | None,
    wrt: tuple[str, ...] | None,
    accumulate: tuple[str, ...],
) -> ArrayCall:
    (mode, axes, order, parameters, chosen), (shape, *shapes) = forward, request.shapes
    arrays = request.specs()
    if "dy" not in arrays:
        raise TypeError("dy is None, but must be an array")
    checks.same_shape("x", arrays["x"].shape, "the x of the forward pass", shape)
    available: dict[str, DType] = {n: arrays[n].dtype for n in ("x", "residual") if n in arrays}
    available |= {n: dtype for n, dtype in parameters if n in _BY_DEFAULT or mode == "given"}
    wanted = [name for name in _BY_DEFAULT if name in available] if wrt is None else wrt
    for name in wanted:
        if name not in available:
            raise ValueError(
                f"wrt names {name!r}, but this forward pass has gradients by {', '.join(available)}"
            )
    for name in _NAMES:
        if f"d{name}" in arrays and name not in wanted:
            raise ValueError(f"out has {name!r}, but the gradients asked for are {tuple(wanted)}")
    for name in accumulate:
        if f"d{name}" not in _ROLES.written or f"d{name}" not in arrays:
            raise ValueError(f"accumulate names {name!r}, but out has no such buffer to add to")

    given = dict(zip(dict(parameters), shapes, strict=True))
    arranged = call.arrange(mode, shape, axes, order, given, chosen)
    decision = call.decide(
        "backward",
        arrays,
        {f"d{name}": available[name] for name in wanted},
        arranged,
        activation=activation,
        accumulate=frozenset(f"d{name}" for name in accumulate),
        label=_ROLES.label,
    )
    return request.call(arranged, decision)


_calls = ArrayCalls(_new_call)


def _buffers(out: Any) -> list[Any]:
    """The caller's buffers from `out`, in the order of `_NAMES`, with None for any absent."""
    if isinstance(out, Gradients):
        return [getattr(out, name) for name in _NAMES]
    if not isinstance(out, Mapping):
        raise TypeError(f"out is a {type(out).__name__}, but must map names such as 'x' to arrays")
    for name in out:
        if name not in _NAMES:
            raise ValueError(f"out has {name!r}, but the gradients are {', '.join(_NAMES)}")
    return [out.get(name) for name in _NAMES]


def backward(
    dy: Any,
    saved: Saved,
    *,
    wrt: str | Iterable[str] | None = None,
    out: Mapping[str, Any] | Gradients | None = None,
    accumulate: str | Iterable[str] = (),
    param_grad_scale: float = 1.0,
) -> Gradients:
    """The gradients of a `forward` pass, on the back end that ran it.

    Args:
        dy: The gradient by the output.
        saved: What `forward` returned.
        wrt: The gradients to compute: by default those of `"x"`, `"residual"`, `"weight"` and
            `"bias"` that were given. Given statistics also have `"mean"`, and `"var"` or
            `"inv_std"`.
        out: Buffers for the gradients, by name, or an earlier result. The one for `"x"` may be
            exactly `dy`.
        accumulate: The names in `out` that are added to instead of overwritten.
        param_grad_scale: Multiplies the gradients of weight and bias.
    """
    check_saved(saved)
    for loan in saved._loans:
        loan.check()
    buffers = [None] * len(_NAMES) if out is None else _buffers(out)
    operands = [*saved._borrowed, dy, *buffers, saved._statistics]
    activation = saved._activation
    function = activation.function if activation else None
    _, backend, kind, shapes = saved._setup
    wanted = None if wrt is None else checks.names("wrt", wrt)
    choices = kind, function, wanted, checks.names("accumulate", accumulate)
    prepared = _calls.find(operands, _ROLES, backend, choices, shapes)
    constants = activation.constants if activation else None
    operands += constants, checks.number("param_grad_scale", param_grad_scale)
    prepared.run(operands)
    results = operands[_FIRST_GRADIENT : _FIRST_GRADIENT + len(_NAMES)]
    if out is not None:
        results = [r if b is None else b for b, r in zip(buffers, results, strict=True)]
    return Gradients(*results)
