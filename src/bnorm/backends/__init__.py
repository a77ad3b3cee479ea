"""Finds a back end by name, and says what each can do.

Each offers `prepare(plan) -> Program`; see `bnorm.core.plan`. Those in `WITH_REGIONS` also take a
`bnorm.core.region.Region` in the place of a plan.
"""

import importlib
from typing import Any

from bnorm.core.plan import Host, Plan, Program, Runner
from bnorm.core.region import Obstacle, Region
from bnorm.utilities import forks  # noqa: F401  (It has to be watching before the first fork.)

# The back ends that take NumPy's arrays, and those that a tape can run on.
NAMES = ("cpu", "reference", "gl")
FOR_TAPES = (*NAMES, "triton")
# The default back end, which means "cpu" for arrays and CPU tensors, and "triton" for GPU tensors.
AUTO = "auto"
# These cannot stop between the stages of a pass, as a synchronized norm has to.
WHOLE_PASSES_ONLY = ("reference", "gl")
WITH_REGIONS = ("cpu", "reference", "triton")
# On any other, a region is cut at its convolutions.
WITH_CONVOLUTIONS = ("cpu", "reference")


class Unavailable(RuntimeError):
    """A back end cannot build its code on this machine. The message is the cause."""


class Miscompiled(Unavailable):
    """Code that a back end has built gave a wrong result, and so none of it can be trusted."""


def check(backend: Any, names: tuple[str, ...] = NAMES) -> str:
    """The name that a `backend=` argument stands for, where the operands are on the CPU."""
    if backend is None or (isinstance(backend, str) and backend == AUTO):
        return names[0]
    if not isinstance(backend, str) or backend not in names:
        hint = "; it runs through bnorm.torch" * (isinstance(backend, str) and backend == "triton")
        choices = " or ".join(map(repr, dict.fromkeys((AUTO, *names))))
        raise ValueError(f"backend is {backend!r}, but must be {choices}{hint}")
    return backend


def _package(backend: str) -> Any:
    return importlib.import_module(f"{__name__}.{backend}")


def obstacle(region: Region, backend: str) -> Obstacle | None:
    """The first step that the back end lacks, or that a framework runs faster than it."""
    if backend not in WITH_REGIONS or (
        region.has_convolutions and backend not in WITH_CONVOLUTIONS
    ):
        return Obstacle(0, region.has_convolutions, f"the back end {backend!r} lacks that step")
    if not region.has_convolutions:
        return region.misfit()
    return region.obstacle(_package("cpu").most_intensity(region.dtypes["x"]))


def executor(threads: int, parallel_for: int = 0) -> int:
    """The address of a `Host.executor`: over a framework's threads, if the address of its parallel
    loop is given, and otherwise over bnorm's own."""
    address: int = _package("cpu").executor(threads, parallel_for)
    return address


def xla_jobs() -> Any:
    """The module through which XLA's compiled programs run the CPU's kernels."""
    return _package("cpu.xla_jobs")


def prepare(plan: Plan | Region, backend: str) -> Program:
    program: Program = _package(backend).prepare(plan)
    return program


def bind(plan: Plan | Region, backend: str, host: Host) -> Runner:
    return prepare(plan, backend).bind(host)
