"""Recognizes the activations of `jax.nn` in a jaxpr.

A name proves nothing. Equations are an activation only if they, and their derivative, are what
tracing the real function gives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from bnorm import activations, ops
from bnorm.activations import Activation


class _Known(NamedTuple):
    name: str
    theirs: Callable[..., Any]
    ours: Callable[..., Activation]
    takes_a_number: bool = False


# At a kink, bnorm's own versions of these two have PyTorch's slope, which is not JAX's.
def _leaky_relu(slope: float = 0.01) -> Activation:
    return activations.trace(lambda v: ops.where(v >= 0, v, slope * v))


def _hard_tanh() -> Activation:
    return activations.trace(lambda v: ops.where(v > 1, 1, ops.where(v < -1, -1, v)))


_KNOWN = (
    *(
        _Known(name, getattr(jax.nn, name), getattr(activations, name))
        for name in ("relu", "relu6", "selu", "tanh", "sigmoid", "silu", "mish")
    ),
    _Known("leaky_relu", jax.nn.leaky_relu, _leaky_relu, takes_a_number=True),
    _Known("elu", jax.nn.elu, activations.elu, takes_a_number=True),
    _Known("hard_tanh", jax.nn.hard_tanh, _hard_tanh),
    _Known("hard_swish", jax.nn.hard_swish, activations.hardswish),
    _Known("gelu", jax.nn.gelu, functools.partial(activations.gelu, "tanh")),
    _Known("gelu", functools.partial(jax.nn.gelu, approximate=False), activations.gelu),
)


class Recognized(NamedTuple):
    name: str
    activation: Activation
    length: int
    """How many equations compute it."""


def name_of(equation: JaxprEqn) -> str:
    """The name of the function that the equation calls, or else that of its primitive."""
    if body := equation.params.get("call_jaxpr"):
        return str(getattr(body, "jaxpr", body).debug_info.func_name)
    return str(equation.params["name"] if equation.primitive.name == "jit" else equation.primitive)


@functools.cache
def _by_first_equation() -> dict[str, _Known]:
    """The one function that equations may be, which spares tracing all the others."""
    v = jax.ShapeDtypeStruct((1,), np.float32)
    return {name_of(jax.make_jaxpr(known.theirs)(v).eqns[0]): known for known in _KNOWN}


def _derivative(jaxpr: Jaxpr) -> str:
    """The text of the derivative, in which the rule of a `custom_jvp` shows."""
    function, aval = functools.partial(jax.core.eval_jaxpr, jaxpr, []), jaxpr.invars[0].aval
    return str(jax.make_jaxpr(lambda v, dot: jax.jvp(function, [v], [dot]))(aval, aval))


def _is_number(atom: Any) -> bool:
    is_real = isinstance(atom, Literal) and np.ndim(atom.val) == 0 and np.isrealobj(atom.val)
    return bool(is_real and np.isfinite(atom.val))


def activation_of(value: Var, equations: Sequence[JaxprEqn], mapped: int) -> Recognized | None:
    """The activation of `value` with which the equations start, or None if there is none. It may
    have been under as many as `mapped` calls of `vmap`, each of which changes its jaxpr."""
    first = equations[0]
    if (known := _by_first_equation().get(name_of(first))) is None:
        return None
    numbers = [float(a.val) for a in first.invars[1:2] if known.takes_a_number and _is_number(a)]

    def function(v: Any) -> Any:
        return known.theirs(v, *numbers)

    for _ in range(mapped + 1):
        real = jax.make_jaxpr(function)(value.aval).jaxpr
        own = equations[: len(real.eqns)]
        found = real.replace(invars=[value], eqns=own, outvars=own[-1].outvars)
        if str(found) == str(real) and _derivative(found) == _derivative(real):
            return Recognized(known.name, known.ours(*numbers), len(own))
        function = jax.vmap(function)
    return None
