"""`explain`, which says whether `batch_norm` would run the kernels or plain operators, and why,
and what `fuse` does to a function."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from bnorm import backends
from bnorm.core import checks
from bnorm.jax import finding, functional, fusing, joining, paths, recognizing
from bnorm.jax.norm import NormOperation
from bnorm.jax.settings import Operands, Settings
from bnorm.jax.steps import Step


def _destination(arrays: Iterable[Any]) -> paths.Destination:
    """Where a call on these arrays would run. A tracer is on no device yet, so without any concrete
    array the call is taken to go to the default one."""
    devices = {
        device
        for array in arrays
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        for device in array.devices()
    }
    platforms = {device.platform for device in devices} or {jax.default_backend()}
    return paths.Destination(sorted(platforms), max(len(devices), 1))


def _lines(given: Operands, settings: Settings, destination: paths.Destination) -> dict[str, str]:
    operands, settings = functional.prepared(given, settings)
    x, norm = operands["x"], NormOperation(settings)
    call = f"{'training' if settings.training else 'inference'} on {x.dtype} {x.shape}"
    reason = norm.reason_against_kernels(operands) or paths.reason_when_lowered(destination)
    if reason:
        return {"call": call, "path": f"plain JAX operators, because {reason}"}
    program = backends.prepare(norm.plan("forward", operands, norm.results(operands)), "cpu")
    return {"call": call, "path": "bnorm's CPU kernels, through XLA's FFI", **program.describe()}


def _of_a_norm(*arrays: Any, training: bool = True, **keywords: Any) -> str:
    operands, settings = functional.checked_call(*arrays, training=training, **keywords)
    destination, lines = _destination(operands.values()), {}

    def trace(given: Operands) -> None:
        if "mean" not in given and "var" not in given:
            shape = given["x"].shape
            ones = jnp.ones([shape[a] for a in checks.channel_axes(settings.axes, shape)])
            given = {**given, "mean": ones, "var": ones}
        lines.update(_lines(given, settings, destination))

    # Any axis that is named is taken to join several batches.
    names = jax.tree.leaves(settings.axis_name)
    jax.make_jaxpr(trace, axis_env=[(name, 2) for name in names])(operands)
    return "\n".join(f"{heading + ':':9}{text}" for heading, text in lines.items())


def _reason_left(equation: JaxprEqn, found: Step | finding.Left, flow: finding.Flow) -> str:
    if isinstance(found, finding.Left):
        return found.reason
    if found.convolution:
        return "no norm is next to it"
    if found.joined:
        return "what would join it reads its new running statistics"
    if None in (readers := flow.readers[equation.outvars[0]]):
        return "its output is returned"
    names = [recognizing.name_of(reader) for reader in readers if reader]
    return f"its output is read by {' and '.join(names) or 'nothing'}"


def _joined_by(equation: JaxprEqn, *found: str) -> list[str]:
    """The clause for any steps: those that a norm was called with, and those that `fuse` found."""
    if site := equation.params.get("site"):
        activation = site.operation.settings.activation
        given = ["add"] * ("residual" in site.primals) + ([repr(activation)] if activation else [])
        found = *given, *found
    return [f"joined by {' and '.join(found)}"] if found else []


def _outcomes(jaxpr: Jaxpr) -> dict[JaxprEqn, str]:
    """What becomes of each norm and convolution."""
    flow = finding.Flow(jaxpr.eqns, jaxpr.outvars)
    found = joining.found_in(jaxpr.eqns, flow).items()
    outcomes = {e: f"left, because {_reason_left(e, step, flow)}" for e, step in found}
    outcomes |= {e: own for e, step in found if isinstance(step, Step) for own in _joined_by(e)}
    numbers = itertools.count(1)
    for steps in joining.joined(jaxpr.eqns, jaxpr.outvars)[1]:
        place = [f"in region {next(numbers)}"] if joining.is_region(steps) else []
        for step in (*steps, *filter(None, [steps[-1].residual_norm])):
            own = step.equations[0]
            outcomes[own] = ", ".join(_joined_by(own, *step.joined) + place)
    return outcomes


def _lines_of_steps(jaxpr: Jaxpr, scope: str = "", closed_by: str | None = None) -> Iterator[str]:
    """`closed_by` names an enclosing primitive whose body `fuse` does not rewrite."""
    outcomes = {} if closed_by else _outcomes(jaxpr)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        place = f"{scope}/{equation.source_info.name_stack}".strip("/")
        if kind := finding.kind_of(equation):
            outcome = outcomes.get(equation, f"left, because it is inside {closed_by}")
            subject = f"{'product' if name == 'dot_general' else kind} {place}"
            y = equation.outvars[0].aval
            if name != "dot_general" or not outcome.startswith("left"):
                yield f"{subject.strip()} to {y.dtype} {y.shape}: {outcome}"
        for body in jaxprs_in_params(equation.params):
            closing = None if name in fusing.WITH_BODIES else name
            yield from _lines_of_steps(body, place, closed_by or closing)


def _of_a_function(fused: Any, /, *arguments: Any, **keywords: Any) -> str:
    if not hasattr(fused, "unfused"):
        raise TypeError(f"{fused!r} is a function, but not one that bnorm.jax.fuse has returned")
    if reason := paths.reason_against_fusing():
        return f"nothing is fused, because {reason}"
    destination = _destination(jax.tree.leaves((arguments, keywords)))
    closed, _ = fusing.trace(lambda: fused.unfused(*arguments, **keywords))
    lines = [*_lines_of_steps(closed.jaxpr)] or ["there is no convolution or norm for the kernels"]
    if reason := paths.reason_when_lowered(destination):
        lines.append(f"all of it runs on plain JAX operators, because {reason}")
    return "\n".join(lines)


def explain(*arguments: Any, **keywords: Any) -> str:
    """What bnorm does with a call, and why. Nothing is computed.

    Given the arguments of `batch_norm`, it says which path they take. Statistics may be left out,
    and `training` is True by default. Given a function from `fuse` and then its arguments, it has a
    line for each norm and convolution, which says what joined it or why it was left.

    The devices are those of the arrays, so call it outside `jit`.
    """
    is_function = bool(arguments) and callable(arguments[0])
    return (_of_a_function if is_function else _of_a_norm)(*arguments, **keywords)
