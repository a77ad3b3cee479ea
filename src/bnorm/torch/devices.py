"""Which back end serves a device."""

import importlib.util
from typing import Any

import torch

from bnorm import backends
from bnorm.torch import context

# Triton supports NVIDIA's GPUs from Ampere on.
_OLDEST_CAPABILITY = (8, 0)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def check_backend(backend: Any) -> str:
    name = backends.check(backend, backends.FOR_TENSORS)
    if name == "triton" and not _HAS_TRITON:
        raise ValueError("backend is 'triton', but Triton is not installed; the `gpu` extra has it")
    return name


def obstacle(device: torch.device, backend: str) -> str | None:
    """Why no kernel runs on a device."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"there are no kernels for the device {device.type}"
    if backend not in ("cpu", "triton"):
        return f"backend={backend!r} takes only CPU tensors"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return "Triton needs a GPU of compute capability 8.0 or later"
    return None


def _interprets() -> bool:
    from bnorm.backends.triton.kernel import is_interpreted

    return is_interpreted()


@context.constant_under_compile
def backend_for(device: torch.device, backend: str, ranks: int = 1) -> str | None:
    """None if standard operators have to serve. The default, "cpu", means Triton on a GPU."""
    why = obstacle(device, backend)
    if backend == "triton" and device.type == "cpu" and not (_HAS_TRITON and _interprets()):
        why = "it takes CPU tensors only if TRITON_INTERPRET=1 is set before Triton is imported"
    if why and backend == "triton" and device.type != "meta":
        raise ValueError(f"backend is 'triton', but {why}")
    if ranks > 1 and backend in backends.WHOLE_PASSES_ONLY:
        return None
    return None if why else "triton" if device.type == "cuda" else backend
