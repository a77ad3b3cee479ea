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

from bnorm.backends.cpu import xla_jobs
from bnorm.backends.cpu.runtime import xla
from bnorm.backends.cpu.runtime.xla import Operand, OperandOrigin
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.plan import Plan
from bnorm.core.region import Region
from bnorm.jax.settings import NUMBERS, Operands

TARGET = "bnorm"
_UNSCALED = Operand(OperandOrigin.WORD, int(np.float64(1).view(np.int64)))


class Pass(NamedTuple):
    """What `run` needs to know of a pass, apart from its arrays."""

    plan: Plan | Region
    constants: Mapping[str, Array]
    """The constants of the activations, by their operands' names."""
    read: Collection[str]
    """The names of the operands that the kernels take. Any others are not passed."""


def _ffi_version() -> tuple[int, ...]:
    """The version of XLA's FFI in the installed jaxlib, or () if its header does not say."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


@functools.cache
def register_handler() -> str | None:
    """Gives the handler to XLA. Returns why XLA cannot have it, or None once it has."""
    found, oldest, newest = _ffi_version(), xla.OLDEST_VERSION, xla.NEWEST_VERSION
    if found < oldest or found[0] != newest[0]:
        shown = [".".join(map(str, version)) or "unknown" for version in (found, oldest, newest)]
        return "XLA's FFI has version {}, and bnorm knows {} to {}".format(*shown)
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(xla_jobs.handler(min(found, newest))))
    try:
        jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return f"XLA's FFI has refused bnorm's handler ({error})"
    return None


def unmapped(arrays: Operands, mapped: int) -> dict[str, Any]:
    """The arrays' shapes and dtypes, without the `mapped` axes that `vmap` has put in front."""
    return {name: jax.ShapeDtypeStruct(a.shape[mapped:], a.dtype) for name, a in arrays.items()}


def _located(source: OperandOrigin, types: Operands) -> dict[str, Operand]:
    """Tells the handler each array's position among the call's arguments or results, and how many
    bytes lie between two repeats of the pass under `vmap`."""
    return {
        name: Operand(source, position, stride=array.size * array.dtype.itemsize)
        for position, (name, array) in enumerate(types.items())
    }


def run(decided: Pass, operands: Operands, results: Operands, mapped: int) -> Any:
    """Calls the kernels, and returns an array for each of the shapes and dtypes in `results`. The
    handler repeats the pass along the first `mapped` axes."""
    register_handler()
    plan, constants, read = decided
    arguments = {name: array for name, array in operands.items() if name in read}
    located = _located(OperandOrigin.ARGUMENT, unmapped(arguments, mapped))
    located |= _located(OperandOrigin.RESULT, unmapped(results, mapped)) | {"scale": _UNSCALED}
    located["kept"] = located["statistics"]
    # In a region, the number of a link follows the name.
    for own in (name for name in arguments if name.startswith("numbers")):
        numbers, link, is_wide = (
            located.pop(own),
            own.removeprefix("numbers"),
            arguments[own].dtype == FLOAT64,
        )
        pair = numbers._replace(
            source=OperandOrigin.FLOAT64_PAIR if is_wide else OperandOrigin.FLOAT32_PAIR
        )
        for row, name in enumerate(NUMBERS):
            located[name + link] = pair._replace(offset=row * numbers.stride // len(NUMBERS))
    key = xla_jobs.register(plan, located, constants, math.prod(arguments["x"].shape[:mapped]))
    in_place = {i: [*results].index(name) for i, name in enumerate(arguments) if name in results}
    types = [*unmapped(results, 0).values()]
    foreign_call = jax.ffi.ffi_call(TARGET, types, input_output_aliases=in_place)
    return foreign_call(*arguments.values(), job=np.int64(key))
