"""Which back end serves a device."""

import importlib.util
import time
import warnings
from typing import Any

import torch
from torch import Tensor

from bnorm import backends
from bnorm.torch import compat, context, replays, tensors

# The default has no other name, since it is Triton for some tensors and the CPU kernels for others.
_NAMES = (backends.AUTO, "reference", "gl", "triton")
_CPU = torch.device("cpu")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_ONLY_THE_INTERPRETER = "TRITON_INTERPRET=1 has put Triton's interpreter in place of its compiler"

# Why Triton cannot serve each GPU that has been tried, or None where it can.
_triton_obstacles: dict[torch.device, str | None] = {}
# Why a kernel failed on a GPU that had passed that trial.
_later_failures: dict[torch.device, str] = {}
_failed_at: dict[torch.device, float] = {}
_warned_of: set[str] = set()
unserved: set[torch.device] = set()
"""The devices on which a call has found no kernels. While there is none, no call `falls_back`."""


def check_backend(backend: Any) -> str:
    name = backends.check(backend, _NAMES)
    if name == "triton" and not _HAS_TRITON:
        raise ValueError("backend is 'triton', but Triton is not installed; the `gpu` extra has it")
    return name


def _is_gpu(device: torch.device) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return device != _CPU and device.type == "cuda"  # Making the name takes longer.


def is_host(device: torch.device) -> bool:
    """Whether Python can read a value there without waiting for a queue of work."""
    return device == _CPU and not _is_gpu(device)


@compat.constant_under_compile
def widest(device: torch.device) -> torch.dtype:
    """float64, or float32 on the GPUs that lack it: Apple's, and some of Intel's."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def _interprets() -> bool:
    return bool(backends.gpu_availability().is_interpreted())


def _try_triton(device: torch.device) -> str | None:
    if not _HAS_TRITON:
        return "Triton is not installed"
    try:
        availability = backends.gpu_availability()
    except Exception as error:  # An installation that is broken can raise anything.
        return f"importing Triton failed with {type(error).__name__}: {error}"
    if availability.is_interpreted():
        return _ONLY_THE_INTERPRETER
    try:
        availability.check(-1 if device.index is None else device.index)
    except backends.Unavailable as error:
        return str(error)
    return None


def obstacle(device: torch.device, backend: str, ranks: int = 1) -> str | None:
    """Why no kernel can run on the device, or None if one can."""
    if not _is_gpu(device):
        kind = device.type
        return None if kind == "cpu" else f"there are no kernels for the device {kind}"
    if backend not in (backends.AUTO, "triton"):
        return f"backend={backend!r} takes only CPU tensors"
    if device not in _triton_obstacles:
        _triton_obstacles[device] = _try_triton(device)
    # A rank that left the kernels on its own would join other collectives than the rest.
    may_leave = ranks == 1 and backend != "triton"
    why = _triton_obstacles[device] or (_later_failures.get(device) if may_leave else None)
    return None if (backend, why) == ("triton", _ONLY_THE_INTERPRETER) else why


def serving(device: torch.device, backend: str) -> str:
    """The name of the back end whose kernels `backend` stands for on this device."""
    return "triton" if _is_gpu(device) else "cpu" if backend == backends.AUTO else backend


def abilities(device: torch.device, backend: str) -> backends.Abilities:
    return backends.ABILITIES[serving(device, backend)]


@compat.constant_under_compile
def backend_for(device: torch.device, backend: str, ranks: int = 1) -> str | None:
    """The back end that will run a call, or None if standard operators have to.

    It warns once for each reason why the default back end cannot serve a GPU.
    """
    why = obstacle(device, backend, ranks)
    if why and backend == backends.AUTO:
        unserved.add(device)
    if backend == "triton" and is_host(device) and not (_HAS_TRITON and _interprets()):
        why = "it takes CPU tensors only if TRITON_INTERPRET=1 is set before Triton is imported"
    if why and backend == "triton" and device.type != "meta":
        raise ValueError(f"backend is 'triton', but {why}")
    if why and backend == backends.AUTO and _is_gpu(device) and why not in _warned_of:
        _warned_of.add(why)
        warnings.warn(f"bnorm runs PyTorch's own operators on the GPU: {why}", stacklevel=2)
    if why or (ranks > 1 and not abilities(device, backend).is_generated):
        return None
    return serving(device, backend)


def never_has_kernels(x: Tensor) -> bool:
    """Whether the default back end cannot serve the device of `x` at all.

    It finds that out before the first norm does, so both runs of a checkpoint get the same answer.
    """
    if not _is_gpu(device := x.device):
        return device != _CPU
    if device not in _triton_obstacles:
        is_real = tensors.is_plain(x) or tensors.only_carries_metadata(x)
        if not is_real or context.needs_standard_operators() or context.is_transforming():
            return False
        _triton_obstacles[device] = _try_triton(device)
    return _triton_obstacles[device] is not None


def falls_back(device: torch.device, backend: str, ranks: int = 1) -> bool:
    """Whether an eager call goes to standard operators without looking for a kernel."""
    if device not in unserved or backend == "triton" or is_host(device):
        return False
    if device not in _later_failures:
        return True
    # Both runs of a checkpoint must save the same tensors, so one that has begun keeps its kernels.
    has_begun = any(notes.made_at < _failed_at[device] for notes in replays.locate().checkpoints)
    return ranks == 1 and not has_begun


def give_up(device: torch.device, backend: str, ranks: int, error: backends.Unavailable) -> None:
    """After a kernel has failed, send the calls on its device to standard operators.

    It raises instead if Triton was asked for by name, or if the norm is synchronized.
    """
    if backend == "triton":
        raise ValueError(f"backend is 'triton', but {error}") from error
    if ranks > 1:
        raise error
    _failed_at[device], _later_failures[device] = time.perf_counter(), str(error)
    backend_for(device, backend)
