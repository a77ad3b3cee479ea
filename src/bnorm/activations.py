"""The built-in activations, as PyTorch defines them.

Wherever an activation is expected, pass a name (`"relu"`), an object from this module
(`leaky_relu(0.2)`), or your own function of one value (see `bnorm.ops`).
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from bnorm.core import checks
from bnorm.core.activation import CUSTOM, Activation, Function, check_traced, from_callable
from bnorm.core.derivative import clamped
from bnorm.core.graph import Graph, record
from bnorm.core.term import apply, where

__all__ = [
    "NAMES",
    "Activation",
    "ActivationLike",
    "elu",
    "gelu",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "mish",
    "relu",
    "relu6",
    "resolve",
    "selu",
    "sigmoid",
    "silu",
    "tanh",
    "trace",
]

ActivationLike: TypeAlias = str | Activation | Callable[..., Any] | None

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


def _builtin(name: str, definition: Callable[..., Any], **constants: float) -> Activation:
    graph, _ = record(definition, 1 + len(constants))
    values = tuple(checks.number(key, value) for key, value in constants.items())
    return Activation(Function(name, graph), values)


# NaN fails every comparison, so each definition has `v` in the branch that is taken otherwise. That
# is also the branch whose slope PyTorch gives NaN.


def _elu(v: Any, alpha: Any) -> Any:
    return where(v > 0, v, alpha * apply("expm1", v))


def _gelu_tanh(v: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which has long been 0 or 1 when |v| reaches 30.
    near = clamped(v, -30, 30)
    return v * apply("sigmoid", math.sqrt(8 / math.pi) * near * (1 + 0.044715 * near * near))


def _mish(v: Any) -> Any:
    # tanh(softplus(v)) is (1 - q**2) / (1 + q**2), and both sigmoids come from one exponential.
    p, q = apply("sigmoid", v), apply("sigmoid", -v)
    return v * (apply("fma", p, q, p) / apply("fma", q, q, 1))


def relu() -> Activation:
    """`max(v, 0)`."""
    return _builtin("relu", lambda v: where(v <= 0, 0, v))


def relu6() -> Activation:
    """`v` limited to [0, 6]."""
    return _builtin("relu6", lambda v: clamped(v, 0, 6))


def leaky_relu(negative_slope: float = 0.01) -> Activation:
    """`v` if positive, else `negative_slope * v`."""
    return _builtin(
        "leaky_relu", lambda v, slope: where(v > 0, v, v * slope), negative_slope=negative_slope
    )


def elu(alpha: float = 1.0) -> Activation:
    """`v` if positive, else `alpha * (exp(v) - 1)`."""
    return _builtin("elu", _elu, alpha=alpha)


def selu() -> Activation:
    """ELU with the scale and alpha that keep unit variance."""
    return _builtin("selu", lambda v: SELU_SCALE * _elu(v, SELU_ALPHA))


def tanh() -> Activation:
    """The hyperbolic tangent."""
    return _builtin("tanh", lambda v: apply("tanh", v))


def hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> Activation:
    """`v` limited to [min_val, max_val]."""
    activation = _builtin("hardtanh", clamped, min_val=min_val, max_val=max_val)
    if min_val > max_val:
        raise ValueError(f"min_val is {min_val}, but must be at most max_val, {max_val}")
    return activation


def sigmoid() -> Activation:
    """`1 / (1 + exp(-v))`."""
    return _builtin("sigmoid", lambda v: apply("sigmoid", v))


def silu() -> Activation:
    """`v * sigmoid(v)`."""
    return _builtin("silu", lambda v: v * apply("sigmoid", v))


def gelu(approximate: str = "none") -> Activation:
    """`v` times the normal distribution function of `v`, or its `"tanh"` approximation."""
    if approximate == "tanh":
        return _builtin("gelu_tanh", _gelu_tanh)
    if approximate != "none":
        raise ValueError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return _builtin("gelu", lambda v: v * apply("fma", apply("erf", v * 0.5**0.5), 0.5, 0.5))


def hardswish() -> Activation:
    """`v * relu6(v + 3) / 6`."""
    return _builtin(
        "hardswish", lambda v: where(v <= -3, 0, where(v >= 3, v, v * (v + 3) * (1 / 6)))
    )


def mish() -> Activation:
    """`v * tanh(softplus(v))`."""
    return _builtin("mish", _mish)


_FACTORIES: tuple[Callable[[], Activation], ...] = (
    relu,
    relu6,
    leaky_relu,
    elu,
    selu,
    tanh,
    hardtanh,
    sigmoid,
    silu,
    gelu,
    hardswish,
    mish,
)
_BY_NAME = {factory.__name__: factory() for factory in _FACTORIES}

# Every built-in activation with its default constants, by the name of its `Function`.
BUILT_IN = _BY_NAME | {"gelu_tanh": gelu("tanh")}

NAMES = tuple(_BY_NAME)
"""The names that stand for an activation with its default constants."""


def trace(function: Callable[[Any], Any]) -> Activation:
    """Record your own function once, with the values that its variables have now.

    A function passed as `activation=` is recorded anew by every call; this spares that time.
    """
    return from_callable(function)


def restore(name: str, constants: tuple[float, ...], graph: Graph) -> Activation:
    """Rebuilds an activation from what a file holds, in which only a custom one has a graph."""
    if name == CUSTOM:
        function = Function(name, check_traced(graph))
    elif name in BUILT_IN and not graph:
        function = BUILT_IN[name].function
    else:
        raise ValueError(f"{name[:50]!r} is not a built-in activation")
    if len(constants) != function.constants:
        raise ValueError(f"{name} has {len(constants)} constants, but needs {function.constants}")
    if constants and name != CUSTOM:
        globals()[name](*constants)  # The factory checks the constants.
    return Activation(function, constants)


def resolve(activation: ActivationLike) -> Activation | None:
    """The object that an `activation=` argument stands for."""
    if isinstance(activation, str):
        if activation not in _BY_NAME:
            raise ValueError(f"activation is {activation!r}, but the names are {', '.join(NAMES)}")
        return _BY_NAME[activation]
    if activation is None or isinstance(activation, Activation):
        return activation
    if not callable(activation):
        raise TypeError(
            f"activation is of type {type(activation).__name__}, "
            "but must be a name, an object from bnorm.activations or a function"
        )
    if any(activation is factory for factory in _FACTORIES):
        return activation()  # type: ignore[no-any-return]
    return from_callable(activation)
