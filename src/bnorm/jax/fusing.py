"""`fuse`, which traces a function, puts the steps that `joining` gives on the kernels, and
evaluates the jaxpr again."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from bnorm.jax import joining, paths

P = ParamSpec("P")
R = TypeVar("R")

# The primitives whose bodies are rewritten too. A function with a derivative of its own is not
# among them, since its rule would go on running the original. Nor is `shard_map`, whose types
# cannot be traced from outside it.
WITH_BODIES = ("jit", "scan", "remat2", "cond", "while")
# JAX compiles a body once for each object, so the same body has to give the same rewritten one.
# None stands for a body that stays as it is.
_BODIES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _with_new_bodies(parameter: Any) -> Any:
    """An equation's parameter, which is the same object unless a body in it has changed."""
    if type(parameter) is tuple:
        items = tuple(map(_with_new_bodies, parameter))
        return parameter if all(map(operator.is_, items, parameter)) else items
    if not isinstance(parameter, Jaxpr | ClosedJaxpr):
        return parameter
    if parameter not in _BODIES:
        is_closed = isinstance(parameter, ClosedJaxpr)
        new = _rewritten(parameter.jaxpr if is_closed else parameter)
        _BODIES[parameter] = parameter.replace(jaxpr=new) if new and is_closed else new
    return _BODIES[parameter] or parameter


def _rewritten(jaxpr: Jaxpr) -> Jaxpr | None:
    """The jaxpr with its steps, and those of its bodies, on the kernels. None if it has none."""
    equations = [*joining.joined(jaxpr.eqns, jaxpr.outvars)[0]]
    for index, equation in enumerate(equations):
        if equation.primitive.name in WITH_BODIES:
            params = {name: _with_new_bodies(value) for name, value in equation.params.items()}
            if any(params[name] is not value for name, value in equation.params.items()):
                equations[index] = equation.replace(params=params)
    is_same = len(equations) == len(jaxpr.eqns) and all(map(operator.is_, equations, jaxpr.eqns))
    return None if is_same else jaxpr.replace(eqns=equations)


def trace(call: Callable[[], R]) -> tuple[ClosedJaxpr, Callable[[list[Any]], R]]:
    """The jaxpr of a call, and a function that makes the call's result from the jaxpr's.

    The arguments stay in the closure, where JAX finds the arrays and nothing else is touched.
    """
    structure: Any = None
    untraced: dict[int, Any] = {}

    def traced_leaves() -> list[Any]:
        nonlocal structure
        leaves, structure = jax.tree.flatten(call())
        untraced.update((i, a) for i, a in enumerate(leaves) if not isinstance(a, jax.core.Tracer))
        return [leaf for i, leaf in enumerate(leaves) if i not in untraced]

    def result(arrays: list[Any]) -> Any:
        rest, indices = iter(arrays), range(structure.num_leaves)
        return structure.unflatten(untraced[i] if i in untraced else next(rest) for i in indices)

    return jax.make_jaxpr(traced_leaves)(), result


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """The same function, in which the convolutions, adds and activations next to bnorm's
    norms run as regions. Any other depthwise convolution runs on bnorm's kernels too.

    Whatever it does not recognize runs unchanged, and `explain` says what was joined. It composes
    with `jit`, `grad`, `vmap`, `scan` and `remat`, and gains most inside `grad`. Where the default
    device is not a CPU, it only calls the function.

    Args:
        function: A pure function that `jit` could trace, such as a loss or a Flax model's `apply`.
            Arguments and results that are not arrays are passed as they are.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}, but must be callable")

    @functools.wraps(function, updated=())
    def fused(*arguments: P.args, **keywords: P.kwargs) -> R:
        if paths.reason_against_fusing():
            return function(*arguments, **keywords)
        closed, result = trace(lambda: function(*arguments, **keywords))
        return result(jax.core.eval_jaxpr(_rewritten(closed.jaxpr) or closed.jaxpr, closed.consts))

    fused.unfused = function  # type: ignore[attr-defined]
    return fused
