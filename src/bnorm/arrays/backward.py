"""`backward`."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bnorm.arrays.call import Call, Roles, by_name, fingerprint
from bnorm.arrays.saved import Saved, Setup, check_saved
from bnorm.core import checks
from bnorm.core.activation import Function
from bnorm.core.cache import REMEMBERED, Cache
from bnorm.core.dtypes import Array, native_float
from bnorm.core.plan import OPERANDS, PARAMETERS

# In the order of their operands.
_NAMES = ("x", "residual", *PARAMETERS)
_BY_DEFAULT = ("x", "residual", "weight", "bias")
_FIRST = OPERANDS["backward"].index("dx")
_ROLES = Roles(
    "backward",
    frozenset(f"d{name}" for name in _NAMES),
    {f"d{name}": f"out[{name!r}]" for name in _NAMES} | {"statistics": "saved"},
    frozenset({("dx", "dy")}),
)

_calls: Cache[Hashable, Call] = Cache(REMEMBERED)


@dataclass(slots=True)
class Gradients:
    """Each has the shape of what it is the gradient by, or is None if it was not computed."""

    x: Array | None = None
    residual: Array | None = None
    mean: Array | None = None
    var: Array | None = None
    inv_std: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


def _plan(
    operands: list[Any],
    setup: Setup,
    activation: Function | None,
    wrt: tuple[str, ...] | None,
    accumulate: tuple[str, ...],
) -> Call:
    arrays = by_name(operands, _ROLES)
    if "dy" not in arrays:
        raise TypeError("dy is None, but must be an array")
    checks.same_shape("x", arrays["x"].shape, "the x of the forward pass", setup.shape)
    parameters = {
        name: parameter
        for name, parameter in setup.parameters.items()
        if name in _BY_DEFAULT or setup.mode == "given"
    }
    available = {
        name: (setup.shape, native_float(name, arrays[name].dtype))
        for name in ("x", "residual")
        if name in arrays
    } | {name: (p.shape, p.dtype) for name, p in parameters.items()}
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

    lined_up = {f"d{name}": parameters[name].lined_up for name in wanted if name in parameters}
    if "mask" in arrays:
        lined_up["mask"] = checks.mask_shape(arrays["mask"].shape, setup.shape, setup.axes)
    return Call(
        _ROLES,
        setup.mode,
        arrays,
        {f"d{name}": available[name] for name in wanted},
        lined_up,
        setup.channels,
        setup.backend,
        activation=activation,
        accumulate=frozenset(f"d{name}" for name in accumulate),
    )


def _buffers(out: Any) -> list[Any]:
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
    buffers = [None] * len(_NAMES) if out is None else _buffers(out)
    operands = [*saved._borrowed, dy, *buffers, saved._statistics]
    activation = saved._activation
    function, constants = (
        (activation.function, activation.constants) if activation else (None, None)
    )
    options = (
        saved._setup,
        function,
        None if wrt is None else checks.names("wrt", wrt),
        checks.names("accumulate", accumulate),
    )
    key = fingerprint(operands, _ROLES, [*options])
    call = _calls.get(key) or _calls.keep(key, _plan(operands, *options))
    operands += constants, checks.number("param_grad_scale", param_grad_scale)
    call.run(operands)
    results = operands[_FIRST : _FIRST + len(_NAMES)]
    if out is not None:
        results = [r if b is None else b for b, r in zip(buffers, results, strict=True)]
    return Gradients(*results)
