"""Forcing each path of each back end."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

from bnorm import backends
from bnorm.backends import thread_limit
from bnorm.backends.cpu import kernels
from bnorm.backends.vector.jit import host_targets
from bnorm.core import sizes
from bnorm.core.plan import Host
from bnorm.graph import steps
from bnorm.torch.dispatch import engine as torch_engine
from bnorm.torch.dispatch.regions import plans as torch_regions
from support import gl, gpu, promise, shrinking


class Engine(NamedTuple):
    isa: str = ""
    threads: int = 1
    shrunk: bool = False
    """Whether small tensors get what large ones do: tiles, threads, streaming, and so on."""
    backend: str = "cpu"

    def __str__(self):
        name = f"{self.isa}-{self.threads}" if self.isa else self.backend
        return name + "-shrunk" * self.shrunk

    @property
    def argument(self):
        """What to pass as `backend=`. All but the reference stand in for the default."""
        return "reference" if self.backend == "reference" else "cpu"


WIDEST, *_NARROWER = host_targets()
REFERENCE = Engine(backend="reference")
SHIPPED = Engine(WIDEST, 2)
SHRUNK = Engine(WIDEST, 3, shrunk=True)
CPU = [SHIPPED, SHRUNK, *(Engine(isa, 1 + i, i % 2 == 0) for i, isa in enumerate(_NARROWER))]
TRITON = [Engine(backend="triton"), Engine(shrunk=True, backend="triton")]
GL = Engine(backend="gl")

_SHRUNK = [*shrinking.CPU]
if gpu.HAS_TRITON:
    _SHRUNK += [
        (gpu.tiling.slabs, "MAX_VALUES_IN_ONE_LAUNCH", 0),
        (gpu.tiling, "MIN_VALUES_WITH_SUMS", 32),
        (gpu.tiling, "MAX_INT32_OFFSET", 0),
    ]


def forget_plans():
    shrinking.forget_plans()
    torch_engine.forget()
    torch_regions.forget()
    steps._programs.clear()


class _Concrete:
    """A program of a back end that takes only plain sizes, where the CPU's would take any."""

    def __init__(self, prepare, plan):
        self._prepare, self._plan = prepare, plan

    def bind(self, host):
        return sizes.later(lambda plan: self._prepare(plan).bind(Host(1)), self._plan)

    def describe(self):
        return self._prepare(self._plan).describe()


def _in_place_of_the_cpu(name, routed, original=backends.prepare):
    """Lists the plans that go to that back end in `routed`. The shaders only take inference."""

    def prepare(plan, backend):
        suits = name != "gl" or (plan.step, plan.mode) == ("forward", "given")
        if backend != "cpu" or not suits:
            return original(plan, backend)
        routed.append(plan)
        return _Concrete(lambda plan: original(plan, name), plan)

    return prepare


@contextmanager
def forced(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BNORM_ISA", engine.isa)
        patch.setattr(thread_limit, "threads", engine.threads)
        for module, name, value in _SHRUNK if engine.shrunk else ():
            patch.setattr(module, name, value)
        if engine == GL:
            gl.need_driver()
        routed = []
        if engine.backend == "triton":
            patch.setattr(backends, "prepare", gpu.prepare)
        elif engine.backend not in ("cpu", "reference"):
            patch.setattr(backends, "prepare", _in_place_of_the_cpu(engine.backend, routed))
        if not engine.isa and engine != REFERENCE:
            patch.setattr(promise, "FLOAT32_TOLERANCE", 1e-5)
        forget_plans()
        try:
            yield
            assert engine != GL or routed, "no call reached the shaders"
        finally:
            forget_plans()


def _do_nothing(frame):
    pass


def kernels_of(calls):
    """The kernels that the calls ask for. None is compiled, so their results mean nothing."""
    used, original = set(), kernels.Kernel.compile
    idle = kernels.Kernel(_do_nothing, None, frame=lambda builder, signature: None)
    with forced(SHRUNK), pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(kernels.Kernel, "compile", lambda k, t: used.add(k) or original(idle, t))
        calls()
    return used


def run_python(code, **options):
    """What the code prints in a fresh process, which must end cleanly."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
