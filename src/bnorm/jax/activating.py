"""Turns JAX's activations into bnorm's, and computes bnorm's formulas in JAX's operators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bnorm import activations
from bnorm.activations import Activation, ActivationLike
from bnorm.core.derivative import chain, for_slope
from bnorm.core.graph import replay
from bnorm.core.term import ArrayTerm, primitives_of

# From a function's name in `jax.nn` to its name in `bnorm.activations`.
_BNORM_NAMES = {
    **{name: name for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "tanh", "sigmoid")},
    "silu": "silu",
    "mish": "mish",
    "hard_tanh": "hardtanh",
    "hard_silu": "hardswish",
    "gelu": "gelu",
}


class JaxTerm(ArrayTerm):
    __slots__ = ()
    functions = primitives_of(
        jnp, sigmoid=jax.nn.sigmoid, softplus=jax.nn.softplus, erf=jax.lax.erf
    )


def resolve(activation: ActivationLike) -> Activation | None:
    """As `activations.resolve`, and also for the functions of `jax.nn` that bnorm has."""
    function, given = activation, {}
    if isinstance(activation, functools.partial) and not activation.args:
        function, given = activation.func, activation.keywords
    for theirs, ours in _BNORM_NAMES.items():
        if function is getattr(jax.nn, theirs) and theirs == "gelu":
            return activations.gelu("tanh" if given.get("approximate", True) else "none")
        if function is getattr(jax.nn, theirs):
            factory: Callable[..., Activation] = getattr(activations, ours)
            return factory(**given)
    try:
        return activations.resolve(activation)
    except TypeError as error:
        raise TypeError(
            f"activation is {getattr(function, '__name__', function)!r}, but must be one of "
            f"jax.nn's {', '.join(_BNORM_NAMES)}, or a function written with bnorm.ops; "
            "apply any other after the norm"
        ) from error


def _own_slope(function: Callable[[Any], Any], z: Any) -> Any:
    """JAX's own derivative of an elementwise function at z."""
    return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def _with_slope(function: Callable[[Any], Any], slope: Callable[[Any], Any]) -> Any:
    """`function` with `slope` as its derivative. Those of every order are taken in forward mode. In
    reverse mode, an overflow in the branch that a `where` does not choose would make them NaN."""
    wrapped = jax.custom_jvp(function)

    def tangent(dot: Any, _: Any, z: Any) -> Any:
        return dot * _with_slope(slope, functools.partial(_own_slope, slope))(z)

    wrapped.defjvps(tangent)
    return wrapped


def activate(z: Any, activation: Activation | None) -> Any:
    """Applies the activation to z. Its derivatives are those of the kernels, also at a kink."""
    if activation is None:
        return z
    graph = activation.function.graph

    def inputs(v: Any) -> list[JaxTerm]:
        return [JaxTerm(v), *(JaxTerm(jnp.asarray(c, v.dtype)) for c in activation.values)]

    def value(v: Any) -> Any:
        return replay(graph, inputs(v)).array

    def slope(v: Any) -> Any:
        return chain(graph, inputs(v), JaxTerm(jnp.ones_like(v))).array

    if not activation.function.only_selects:
        return _with_slope(value, slope)(z)
    # Selecting a gradient stops an infinite one, which multiplying it by 0 would not.
    if (differentiated := for_slope(graph)) == graph:
        return value(z)
    passed, y = replay(differentiated, inputs(z)).array, jax.lax.stop_gradient(value(z))
    return jnp.where(passed == y, passed, y)
