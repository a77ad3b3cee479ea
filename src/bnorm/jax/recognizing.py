"""Recognizes the activations of `jax.nn`, PReLUs and the formula of swish in a jaxpr.

A name proves nothing. Equations are an activation only if they, and their derivative, are what
tracing the real function gives.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from bnorm import activations, ops
from bnorm.activations import Activation
from bnorm.core.activation import CUSTOM, Function
from bnorm.core.graph import record

# No known function takes more.
_MAX_EQUATIONS = 12


class _Known(NamedTuple):
    name: str
    theirs: Callable[..., Any]
    ours: Callable[..., Activation]
    takes_a_number: bool = False
    leak_sign: int = 0
    """If it takes an array, 1 means that this has the slopes, and -1 their negatives."""


# At a kink, bnorm's own versions of these two have PyTorch's slope, which is not JAX's.
def _leaky_relu(slope: float = 0.01) -> Activation:
    return activations.trace(lambda v: ops.where(v >= 0, v, slope * v))


def _hard_tanh() -> Activation:
    return activations.trace(lambda v: ops.where(v > 1, 1, ops.where(v < -1, -1, v)))


def _swish(beta: float = 1.0) -> Activation:
    return activations.trace(lambda v: v * ops.sigmoid(beta * v))


def _prelu(where: Callable[..., Any], v: Any, slopes: Any) -> Any:
    return where(v >= 0, v, slopes * v)


def _prelu_of_keras(relu: Callable[..., Any], v: Any, negated_slopes: Any) -> Any:
    """Its slope at the kink is 0."""
    return relu(v) + negated_slopes * relu(-v)


def _with_leak(formula: Callable[[Any, Any], Any]) -> Callable[[], Activation]:
    return lambda: Activation(Function(CUSTOM, record(formula, 2)[0]))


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
    _Known("silu", lambda v: v * jax.nn.sigmoid(v), activations.silu),
    _Known("swish", lambda v, beta=1.0: v * jax.nn.sigmoid(beta * v), _swish, takes_a_number=True),
    _Known(
        "prelu",
        functools.partial(_prelu, jax.numpy.where),
        _with_leak(functools.partial(_prelu, ops.where)),
        leak_sign=1,
    ),
    _Known(
        "prelu",
        functools.partial(_prelu_of_keras, jax.nn.relu),
        _with_leak(lambda v, slopes: _prelu_of_keras(activations.relu(), v, -slopes)),
        leak_sign=-1,
    ),
)


class Recognized(NamedTuple):
    name: str
    activation: Activation
    equations: tuple[JaxprEqn, ...]
    leak: Var | None
    leak_sign: int


def name_of(equation: JaxprEqn) -> str:
    """The name of the function that the equation calls, or else that of its primitive."""
    if body := equation.params.get("call_jaxpr"):
        return str(getattr(body, "jaxpr", body).debug_info.func_name)
    return str(equation.params["name"] if equation.primitive.name == "jit" else equation.primitive)


@functools.cache
def _first_name(known: _Known) -> str:
    """The name of the function's first equation, which spares tracing most functions again."""
    arguments = [jax.ShapeDtypeStruct((1,), np.float32)] * (2 if known.leak_sign else 1)
    return name_of(jax.make_jaxpr(known.theirs)(*arguments).eqns[0])


def _commuted(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with the operands of each product in the order in which they are made."""
    made = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]

    def in_order(equation: JaxprEqn) -> JaxprEqn:
        operands = sorted(equation.invars, key=lambda a: made.index(a) if a in made else -1)
        return equation.replace(invars=operands) if equation.primitive.name == "mul" else equation

    return jaxpr.replace(eqns=[*map(in_order, jaxpr.eqns)])


def _derivative(jaxpr: Jaxpr) -> str:
    """The text of the derivative, in which the rule of a `custom_jvp` shows."""
    function = functools.partial(jax.core.eval_jaxpr, jaxpr, [])
    avals = [v.aval for v in jaxpr.invars]
    return str(jax.make_jaxpr(functools.partial(jax.jvp, function))(avals, avals))


def is_number(atom: Any) -> bool:
    is_real = isinstance(atom, Literal) and np.ndim(atom.val) == 0 and np.isrealobj(atom.val)
    return bool(is_real and np.isfinite(atom.val))


def _variables(equations: Sequence[JaxprEqn]) -> list[Var]:
    return [atom for equation in equations for atom in equation.invars if isinstance(atom, Var)]


def _depending_on(value: Var, equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    reached = {value}
    for equation in equations:
        if not reached.isdisjoint(_variables([equation])):
            reached.update(equation.outvars)
            yield equation


def _match(known: _Known, value: Var, after: list[JaxprEqn], mapped: int) -> Recognized | None:
    numbers = [float(a.val) for a in after[0].invars if known.takes_a_number and is_number(a)]
    made = {value, *(v for equation in after for v in equation.outvars)}
    leaks = [v for v in _variables(after) if v not in made][: abs(known.leak_sign)]
    if known.leak_sign and not (leaks and _may_be_slopes(leaks[0], value)):
        return None

    def function(*arrays: Any) -> Any:
        return known.theirs(*arrays, *numbers)

    for _ in range(1 if leaks else mapped + 1):
        real = _commuted(jax.make_jaxpr(function)(value.aval, *(v.aval for v in leaks)).jaxpr)
        own = after[: len(real.eqns)]
        found = _commuted(real.replace(invars=[value, *leaks], eqns=own, outvars=own[-1].outvars))
        if str(found) == str(real) and _derivative(found) == _derivative(real):
            leak = leaks[0] if leaks else None
            return Recognized(known.name, known.ours(*numbers), tuple(own), leak, known.leak_sign)
        function = jax.vmap(function)
    return None


def _may_be_slopes(array: Var, value: Var) -> bool:
    """Whether the product of the two has the value's shape and dtype."""
    own, full = array.aval, value.aval
    fits = all(n in (1, size) for n, size in zip(own.shape, full.shape, strict=False))
    return own.dtype == full.dtype and own.ndim in (0, full.ndim) and fits


def activations_of(value: Var, equations: Sequence[JaxprEqn], mapped: int) -> Iterator[Recognized]:
    """The activations of `value` with which the equations that depend on it start. One may have
    been under as many as `mapped` calls of `vmap`, each of which changes its jaxpr."""
    after = [*itertools.islice(_depending_on(value, equations), _MAX_EQUATIONS)]
    for known in _KNOWN:
        is_candidate = after and _first_name(known) == name_of(after[0])
        if is_candidate and (found := _match(known, value, after, mapped)):
            yield found
