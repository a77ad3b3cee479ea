"""`explain`, which says whether `batch_norm` would run the kernels or plain operators, and why."""

from typing import Any

import jax
import jax.numpy as jnp

from bnorm import backends
from bnorm.core import checks
from bnorm.jax import functional, paths
from bnorm.jax.norm import NormOperation
from bnorm.jax.settings import Operands, Settings


def _destination(operands: Operands) -> paths.Destination:
    """Where a call on these arrays would run. A tracer is on no device yet, so without any concrete
    array the call is taken to go to the default one."""
    devices = {
        device
        for array in operands.values()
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


def explain(x: Any, *arrays: Any, training: bool = True, **keywords: Any) -> str:
    """The path that `batch_norm` takes with these arguments, and why. Nothing is computed.

    Statistics may be left out. The devices are those of the arrays, so call it outside `jit`.
    """
    operands, settings = functional.checked_call(x, *arrays, training=training, **keywords)
    destination, lines = _destination(operands), {}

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
