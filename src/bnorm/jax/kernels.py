"""A forward or backward pass as one call of the CPU's kernels, through XLA's FFI."""

import ctypes
import functools
import math
from typing import Any

import jax
import numpy as np

from bnorm.backends.cpu import foreign
from bnorm.backends.cpu.runtime.xla import Operand, Source
from bnorm.core import call
from bnorm.core.dtypes import FLOAT64, Shape
from bnorm.core.plan import OPERANDS, Plan, Step
from bnorm.jax.settings import NUMBERS, Operands, Settings, label

TARGET = "bnorm"
_UNSCALED = Operand(Source.WORD, int(np.float64(1).view(np.int64)))


def statistics_shape(operands: Operands, settings: Settings) -> Shape:
    """They are float64, and travel as pairs of uint32 because JAX may be without 64-bit types."""
    return *settings.arrange(operands).statistics_shape, 2


def plan(step: Step, operands: Operands, results: Operands, settings: Settings) -> Plan:
    """Both have types without any axes of `vmap`."""
    arranged = settings.arrange(operands)
    if step == "backward":
        arranged = arranged._replace(options=arranged.options.for_backward())
    specs = {
        name: call.Spec.dense(array.shape, array.dtype)
        for name, array in operands.items()
        if name in OPERANDS[step] and name != "statistics"
    }
    dtypes = {name: FLOAT64 if name == "statistics" else a.dtype for name, a in results.items()}
    decided, _, copies = call.decide(
        step,
        specs,
        {name: dtype for name, dtype in dtypes.items() if name not in specs},
        arranged,
        activation=settings.activation.function if settings.activation else None,
        label=label,
        is_whole_batch=not settings.is_for_a_layer,
    )
    assert not copies, "the front end has broadcast the parameters, and all arrays are dense"
    return decided


@functools.cache
def _register_handler() -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(foreign.handler()))
    jax.ffi.register_ffi_target(TARGET, capsule, platform="cpu")


def unmapped(arrays: Operands, mapped: int) -> dict[str, Any]:
    """Their types without the leading axes of `vmap`."""
    return {name: jax.ShapeDtypeStruct(a.shape[mapped:], a.dtype) for name, a in arrays.items()}


def _located(source: Source, types: Operands) -> dict[str, Operand]:
    return {
        name: Operand(source, position, stride=array.size * array.dtype.itemsize)
        for position, (name, array) in enumerate(types.items())
    }


def run(step: Step, operands: Operands, results: Operands, settings: Settings, mapped: int) -> Any:
    """`results` are types. The handler repeats the pass along the first `mapped` axes."""
    _register_handler()
    decided = plan(step, unmapped(operands, mapped), unmapped(results, mapped), settings)
    used = (*OPERANDS[step], *["numbers"] * (step == "forward"))
    arguments = {name: array for name, array in operands.items() if name in used}
    located = _located(Source.ARGUMENT, unmapped(arguments, mapped))
    located |= _located(Source.RESULT, unmapped(results, mapped)) | {"scale": _UNSCALED}
    if numbers := located.pop("numbers", None):
        is_wide = arguments["numbers"].dtype == FLOAT64
        pair = numbers._replace(source=Source.FLOAT64_PAIR if is_wide else Source.FLOAT32_PAIR)
        for row, name in enumerate(NUMBERS):
            located[name] = pair._replace(offset=row * numbers.stride // len(NUMBERS))
    constants = settings.activation.constants if settings.activation else None
    key = foreign.register(decided, located, constants, math.prod(operands["x"].shape[:mapped]))
    in_place = {i: [*results].index(name) for i, name in enumerate(arguments) if name in results}
    types = [*unmapped(results, 0).values()]
    foreign_call = jax.ffi.ffi_call(TARGET, types, input_output_aliases=in_place)
    return foreign_call(*arguments.values(), job=np.int64(key))
