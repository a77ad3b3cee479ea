"""Whether a call runs on the kernels or on plain operators, and why.

Some reasons are known while JAX traces the call, and the others only once it lowers it for devices.
"""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from bnorm.jax import kernels
from bnorm.jax.settings import Operands
from bnorm.utilities import system

BACKENDS = ("auto", "plain")
_FOR_ONNX = "an ONNX model has to run without bnorm"


def mesh_with_explicit_axes(operands: Operands) -> Any:
    """The first of the operands' meshes that has explicit axes, or None if none has. Such a mesh
    makes the sharding part of an array's type."""
    meshes = (jax.typeof(array).sharding.mesh for array in operands.values())
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _is_traced_for_onnx() -> bool:
    """Whether jax2onnx is tracing, which translates a jaxpr and never lowers it. Its flag is part
    of the key of `jit`'s cache, so such a trace serves no other call."""
    plugins = sys.modules.get("jax2onnx.plugins.plugin_system")
    flag = getattr(plugins, "_PLUGIN_JIT_CONTEXT", None)
    return flag is not None and bool(flag.value)


def reason_when_traced(operands: Operands) -> str | None:
    """Why the kernels cannot take these arrays, or None if tracing shows nothing against it."""
    x = operands["x"]
    reasons = {
        f"{system.DISABLING_VARIABLE} is set": system.IS_DISABLED,
        "x has a symbolic shape": any(map(jax.export.is_symbolic_dim, x.shape)),
        _FOR_ONNX: _is_traced_for_onnx(),
        "x is empty": 0 in x.shape,
        "the mesh has explicit axes": mesh_with_explicit_axes(operands) is not None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def reason_against_fusing() -> str | None:
    """Why `fuse` leaves every function as it is, or None if it does not."""
    if system.IS_DISABLED:
        return f"{system.DISABLING_VARIABLE} is set"
    if _is_traced_for_onnx():
        return _FOR_ONNX
    if jax.config.jax_disable_jit:
        return "jit is disabled"
    platform = jax.default_backend()
    return None if platform == "cpu" else f"the platform is {platform}"


class Destination(NamedTuple):
    """Where a call is going to run."""

    platforms: Sequence[str]
    devices: int
    """The number of devices over which XLA may spread one array."""
    is_export: bool = False

    @staticmethod
    def of_lowering(module_context: Any) -> "Destination":
        context = module_context.axis_context
        devices = getattr(context, "num_devices", 1)
        if hasattr(context, "manual_axes"):  # Inside `shard_map`, a call sees only its own shard.
            devices = context.mesh.size
            for axis in context.manual_axes:
                devices //= context.mesh.shape[axis]
        is_export = module_context.lowering_parameters.for_export
        return Destination(module_context.platforms, devices, is_export)


def reason_when_lowered(destination: Destination) -> str | None:
    """Why the kernels cannot run at this destination, or None if they can."""
    if destination.is_export:
        return "an exported function has to run without bnorm"
    if [*destination.platforms] != ["cpu"]:
        return f"the platform is {' and '.join(destination.platforms)}"
    if destination.devices > 1:
        # A rule for partitioning a foreign call is a Python callback, which JAX cannot cache.
        return f"the arrays may be sharded over {destination.devices} devices"
    if reason := kernels.register_handler():
        warnings.warn(f"bnorm.jax runs on plain operators: {reason}", stacklevel=1)
    return reason
