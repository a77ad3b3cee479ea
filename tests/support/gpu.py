"""The Triton back end behind the NumPy API, so that the contract suite can run on it.

It runs on the GPU if there is one, and otherwise in Triton's interpreter. With a compute capability
such as `BNORM_TESTS_EXECUTOR=90` it runs the compiled PTX in `executor` instead.
"""

import functools
import importlib.util
import os
import sys
import traceback

import numpy as np
import torch

from bnorm import backends
from bnorm.core import sizes
from bnorm.core.plan import OPERANDS
from bnorm.torch.dispatch import calls, devices

HAS_TRITON = importlib.util.find_spec("triton") is not None
_CAPABILITY = os.getenv("BNORM_TESTS_EXECUTOR")
_HAS_GPU = torch.cuda.is_available() and os.getenv("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if _HAS_GPU and not _CAPABILITY else "cpu"
INTERPRETED = DEVICE == "cpu" and not _CAPABILITY
os.environ["TRITON_INTERPRET"] = str(int(INTERPRETED))

# Triton reads that when it is imported.
tiling = HAS_TRITON and importlib.import_module("bnorm.backends.triton.tiling")
EXECUTOR = _CAPABILITY and importlib.import_module("executor.device").install(int(_CAPABILITY))
if EXECUTOR:
    devices._interprets = lambda: True
if INTERPRETED and HAS_TRITON:
    importlib.import_module("support.interpreter").hasten()

_prepare = backends.prepare
_READ = {"x", "mask", "residual", "dy"}


class Mirror:
    """All the memory from an array's first byte to its last, as a tensor at its first element."""

    def __init__(self, array):
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
        corner = array[..., *(slice(None, None, -1 if s < 0 else 1) for s in array.strides)]
        first_byte = np.atleast_1d(corner)[(slice(1),) * array.ndim].reshape(-1).view(np.uint8)
        self.host = np.lib.stride_tricks.as_strided(first_byte, (high - low,), (1,))
        start = array.ctypes.data - low if array.size else 0
        # Where it can, a kernel on the host works on the array itself, and meets its guard pages.
        shares = DEVICE == "cpu" and array.flags.writeable and array.ctypes.data % 16 == 0
        if shares and array.size:
            self.memory = torch.from_numpy(self.host)
        else:
            pad = -start % 16
            self.memory = torch.empty(pad + high - low, dtype=torch.uint8, device=DEVICE)[pad:]
            self.memory.copy_(torch.from_numpy(self.host.copy()))
        self.shares = shares
        self.tensor = self.memory[start:].view(getattr(torch, array.dtype.name))
        # With negative strides a kernel reaches back, and the executor has to allow that.
        self.tensor.memory = self.memory

    def copy_back(self):
        if not self.shares and self.host.flags.writeable:
            self.host[...] = self.memory.cpu().numpy()


class OnTriton:
    def __init__(self, plan):
        self._names = OPERANDS[plan.step]
        self._program = _prepare(plan, "triton")
        self.describe = self._program.describe

    def bind(self, host):
        runner = self._program.bind(calls.host_on(torch.empty(0, device=DEVICE).device))
        return sizes.later(functools.partial, self._run, runner)

    def _run(self, runner, *operands):
        named = dict(zip(self._names, operands, strict=False))
        mirrors, by_place = {}, {}
        for name, a in named.items():
            if isinstance(a, np.ndarray) and name != "constants":
                # Work in place stays so on the device, where it could race.
                place = a.ctypes.data, a.shape, a.strides, a.dtype
                mirrors[name] = by_place[place] = by_place.get(place) or Mirror(a)
        runner(*[mirrors[n].tensor if n in mirrors else named[n] for n in named])
        for name in mirrors.keys() - _READ:
            mirrors[name].copy_back()


def prepare(plan, backend):
    """In place of `backends.prepare`: the default back end becomes Triton, except where the CPU
    has to check a result of Triton's."""
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    is_taken = backend == "cpu" and "bnorm.backends.triton.trial" not in callers
    return OnTriton(plan) if is_taken else _prepare(plan, backend)
