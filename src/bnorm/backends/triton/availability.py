"""Whether Triton can build and load kernels on this machine, and if not, why."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton

from bnorm.backends import Unavailable
from bnorm.backends.triton import registers, tiling
from bnorm.backends.triton.frame import Frame, Signature
from bnorm.backends.triton.kernel import Kernel, is_interpreted
from bnorm.core.dtypes import FLOAT32

__all__ = ["building", "check", "is_interpreted"]

# Triton supports NVIDIA's GPUs from Ampere on.
_OLDEST_CAPABILITY = 80
# How many characters of an error go into a warning and into `report`.
_MOST_QUOTED = 200


def _cause(error: Exception) -> str:
    """Words an error of Triton's for the user. Triton builds its launcher in C, and if that goes
    wrong it reports no more than that the compiler failed."""
    command = error.cmd if isinstance(error, subprocess.CalledProcessError) else []
    if includes := [word[2:] for word in map(str, command) if word.startswith("-I")]:
        if not any(Path(folder, "Python.h").exists() for folder in includes):
            return "Triton needs Python's headers, which a package such as python3-dev has"
        return f"Triton needs a working C compiler, and {command[0]} failed"
    if "C compiler" in str(error):
        return "Triton needs a C compiler, and finds neither gcc, clang nor a variable CC"
    # An error of the compiler's front end only quotes the kernel, and has the reason as its cause.
    while isinstance(error, triton.CompilationError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    reason = getattr(error, "error_message", None) or str(error)
    return f"Triton failed with {type(error).__name__}: {' '.join(reason.split())[:_MOST_QUOTED]}"


@contextmanager
def building(device: int) -> Iterator[None]:
    """Makes `device` current, since Triton compiles and loads for that one. A failure in the block
    becomes `Unavailable`, unless it is a lack of memory."""
    try:
        with torch.cuda.device(device):
            yield
    except Exception as error:
        if "out of memory" in str(error):
            # A lack of memory may pass, and programs catch this error to try again with less.
            raise torch.OutOfMemoryError(str(error)) from error
        raise Unavailable(_cause(error)) from error


def _probe(frame: Frame) -> None:
    frame.pointer("x").store(frame.program, frame.program < 0, frame.k.number(0, FLOAT32))


def check(device: int) -> None:
    """Raises `Unavailable` unless Triton works on `device`. It takes the smallest of kernels
    through every tool that a real one needs, short of a launch."""
    with building(device):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch < _OLDEST_CAPABILITY:
        raise Unavailable("Triton needs a GPU of compute capability 8.0 or later")
    form = tiling.Form("planar", (1, 1), 1, 1, registers.USUAL, wide=False)
    with building(device):
        Kernel(_probe, Signature((("x", FLOAT32),), form)).load(device).load()
