"""What PyTorch is doing around a call, which decides whether and how the kernels can run it."""

import threading
from typing import Any

import torch
from torch.nn import Module

from bnorm.torch import compat, switch
from bnorm.torch.compat import (
    MODULE_CALL,
    graph_task,
    has_dispatch_modes,
    has_dual_level,
    has_function_modes,
    has_transforms,
    is_tracing,
)

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_any_thread_compiling = torch.compiler.is_compiling
_TRACES_HINTS = torch.__version__ >= "2.13"


def is_compiling() -> bool:
    """Whether this code is being compiled or exported. Another thread's code does not count."""
    if not _is_any_thread_compiling():
        return False
    return is_dynamo_compiling() or compat.is_exporting() or compat.tracing_context() is not None


def traced_shape(x: torch.Tensor) -> tuple[int, ...]:
    """The shape that x has in the call which the compiler traces. Asking for it adds no guard.

    It is all zeros if it is dynamic and PyTorch cannot tell it.
    """
    # This module takes a while to import, and the compiler has done so already.
    from torch.fx.experimental import symbolic_shapes as shapes

    if _TRACES_HINTS and hasattr(shapes, "optimization_hint"):
        return tuple([shapes.optimization_hint(size, 0) for size in x.shape])
    is_static = all([shapes.has_static_value(size) for size in x.shape])  # noqa: C419
    return tuple([int(shapes.guard_scalar(size)) if is_static else 0 for size in x.shape])


class _Saving(threading.local):
    untouched: set[Any] | None = None
    """Inside `recompute`, the nodes of norms whose results are known to be as they were made."""


saving = _Saving()


def is_disabled() -> bool:
    """Whether bnorm is off. A recomputed forward pass gets the answer of its first run."""
    return bool(switch.reasons) if is_compiling() else switch.is_off()


def is_exporting() -> bool:
    """Whether a graph is being recorded that has to run without bnorm."""
    return compat.is_exporting() if is_compiling() else is_tracing() or compat.is_fx_tracing()


def needs_standard_operators() -> bool:
    """Whether bnorm is off, a graph is being recorded for export, or a function mode watches."""
    if is_disabled() or is_exporting():
        return True
    # A default device is a mode too, but changes nothing here.
    return not is_compiling() and bool(has_function_modes()) and not compat.has_only_device_modes()


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return has_transforms() or has_dual_level()


def is_recording() -> bool:
    """Whether tensors may be stand-ins, because a graph is being made or transformed."""
    return is_compiling() or is_tracing() or compat.is_fx_tracing() or is_transforming()


def is_eager() -> bool:
    """Whether operations simply run: nothing traces, transforms or intercepts them."""
    return not (
        is_compiling()
        or is_tracing()
        or has_transforms()
        or has_dual_level()
        or has_dispatch_modes()
        or has_function_modes()
        or is_disabled()
    )


def is_ordinary() -> bool:
    """Whether this is eager code that nothing records or intercepts, and bnorm is surely on."""
    return not (
        is_dynamo_compiling()
        or switch.reasons
        or is_tracing()
        or has_transforms()
        or has_dispatch_modes()
        or has_function_modes()
        or has_dual_level()
        or (switch.has_been_used and graph_task() != -1)  # It may have been off in a first run.
        or Module.__call__ is not MODULE_CALL  # `torch.fx` replaces it.
    )


def is_undisturbed() -> bool:
    """Whether the code is ordinary, and nothing watches the calls of its modules."""
    return is_ordinary() and not compat.are_modules_watched()
