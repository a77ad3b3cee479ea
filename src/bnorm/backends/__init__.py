"""Finds a back end by name, and says what each can do.

Each offers `prepare(plan) -> Program`; see `bnorm.core.plan`. Front ends reach them only through
this module, and name one only to choose it for a device.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from bnorm.core.plan import Host, Plan, Program, Runner
from bnorm.core.region import Obstacle, Region
from bnorm.utilities import forks  # noqa: F401  (It has to be watching before the first fork.)

# The back ends that take NumPy's arrays, and those that a tape can run on.
NAMES = ("cpu", "reference", "gl")
FOR_TAPES = (*NAMES, "triton")
# The default back end, which means "cpu" for arrays and CPU tensors, and "triton" for GPU tensors.
AUTO = "auto"


class Abilities(NamedTuple):
    is_generated: bool = False
    """Whether it runs generated code, which takes a framework's tensors as they are and sizes from
    a recipe, has gates, and can stop between the stages of a pass. Any other takes arrays."""
    is_for_gpus: bool = False
    """Whether its records are tensors on x's device too, as are any counter and momentum."""
    has_regions: bool = False
    """Whether `prepare` also takes a `bnorm.core.region.Region`."""
    has_convolutions: bool = False
    is_for_cpus: bool = False
    """Whether it gains by writing over an input, and has `sequence` and `sampled_seconds`."""


ABILITIES = {
    "cpu": Abilities(is_generated=True, has_regions=True, has_convolutions=True, is_for_cpus=True),
    "triton": Abilities(is_generated=True, is_for_gpus=True, has_regions=True),
    "reference": Abilities(has_regions=True, has_convolutions=True),
    "gl": Abilities(),
}
WITH_CONVOLUTIONS = tuple(name for name, can in ABILITIES.items() if can.has_convolutions)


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
    can = ABILITIES[backend]
    if not (can.has_convolutions if region.has_convolutions else can.has_regions):
        return Obstacle(0, region.has_convolutions, f"the back end {backend!r} lacks that step")
    if not (region.has_convolutions and can.is_for_cpus):
        return region.misfit()
    return region.obstacle(_package(backend).most_intensity(region.dtypes["x"]))


def executor(threads: int, parallel_for: int = 0) -> int:
    """The address of a `Host.executor`: over a framework's threads, if the address of its parallel
    loop is given, and otherwise over bnorm's own."""
    address: int = _package("cpu").executor(threads, parallel_for)
    return address


def sequence(calls: list[tuple[Program, list[Any]]]) -> Callable[[], None]:
    """One foreign call that runs the CPU's programs in turn, on these operands."""
    run: Callable[[], None] = _package("cpu.sequence").Sequence(calls).run
    return run


def sampled_seconds(program: Program, operands: list[Any], written: Any, sample: float) -> float:
    """An estimate of a CPU program's time, from that share of its tiles."""
    seconds: float = _package("cpu.sampling").seconds(program, operands, written, sample)
    return seconds


def gpu_availability() -> Any:
    """The module that says whether Triton can build kernels for a device. This imports Triton."""
    return _package("triton.availability")


def xla_jobs() -> Any:
    """The module through which XLA's compiled programs run the CPU's kernels."""
    return _package("cpu.xla_jobs")


def prepare(plan: Plan | Region, backend: str) -> Program:
    program: Program = _package(backend).prepare(plan)
    return program


def bind(plan: Plan | Region, backend: str, host: Host) -> Runner:
    return prepare(plan, backend).bind(host)
