"""A forward or backward pass as one call of the CPU's kernels, through XLA's FFI."""

import ctypes
import functools
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bnorm import backends
from bnorm.core.dtypes import Array
from bnorm.core.plan import Plan
from bnorm.core.region import Region
from bnorm.jax.settings import NUMBERS, Operands

TARGET = "bnorm"


class Pass(NamedTuple):
    """What `run` needs to know of a pass, apart from its arrays."""

    plan: Plan | Region
    constants: Mapping[str, Array]
    """The constants of the activations, by their operands' names."""
    read: Collection[str]
    """The names of the operands that the kernels take. Any others are not passed."""
    unasked: Collection[str] = ()
    """The operands whose gradients the kernels write on their way, though nobody wants them."""


def _ffi_version() -> tuple[int, ...]:
    """The version of XLA's FFI in the installed jaxlib, or () if its header does not say."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


@functools.cache
def register_handler() -> str | None:
    """Gives the handler to XLA. Returns why XLA cannot have it, or None once it has."""
    jobs = backends.xla_jobs()
    found, (oldest, newest) = _ffi_version(), jobs.VERSIONS
    if found < oldest or found[0] != newest[0]:
        shown = [".".join(map(str, version)) or "unknown" for version in (found, oldest, newest)]
        return "XLA's FFI has version {}, and bnorm knows {} to {}".format(*shown)
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(jobs.handler(min(found, newest))))
    try:
        jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return f"XLA's FFI has refused bnorm's handler ({error})"
    return None


def unmapped(arrays: Operands, mapped: int) -> dict[str, Any]:
    """The arrays' shapes and dtypes, without the `mapped` axes that `vmap` has put in front."""
    return {name: jax.ShapeDtypeStruct(a.shape[mapped:], a.dtype) for name, a in arrays.items()}


def run(decided: Pass, operands: Operands, results: Operands, mapped: int) -> Any:
    """Calls the kernels, and returns an array for each of the shapes and dtypes in `results`. The
    handler repeats the pass along the first `mapped` axes."""
    register_handler()
    (plan, constants, read, unasked), wanted = decided, len(results)
    results = {**results, **{f"d{name}": operands[name] for name in unasked}}
    arguments = {name: array for name, array in operands.items() if name in read}
    jobs = backends.xla_jobs()
    located = jobs.locate(unmapped(arguments, mapped), unmapped(results, mapped), NUMBERS)
    key = jobs.register(plan, located, constants, math.prod(arguments["x"].shape[:mapped]))
    in_place = {i: [*results].index(name) for i, name in enumerate(arguments) if name in results}
    types = [*unmapped(results, 0).values()]
    foreign_call = jax.ffi.ffi_call(TARGET, types, input_output_aliases=in_place)
    return foreign_call(*arguments.values(), job=np.int64(key))[:wanted]
