"""Launches all kernels of a pass in one call of generated code, straight through NVIDIA's driver.

Triton's own launcher takes one kernel at a time and asks the driver about every pointer, which
takes several times as long as the launch. This relies only on the driver's C interface, and on the
order of a kernel's arguments.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bnorm.backends.vector import INT, INT32, Builder, Module, Pointer, Value, load_forever, python
from bnorm.backends.vector.target import Target
from bnorm.core import sizes
from bnorm.core.dtypes import FLOAT32, FLOAT64
from bnorm.utilities import system

# What a launch returns, before anything has run, if an address lacks the alignment that it needs.
MISALIGNED = -1

_FUNCTIONS = (
    *("cuLaunchKernelEx", "cuStreamIsCapturing", "cuGetErrorString"),
    *("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"),
)
_ERROR = ctypes.create_string_buffer(b"CUDA error in a kernel of bnorm: %s")
# How a value becomes an argument, by the argument's type.
_INTEGER, _FLOAT32, _FLOAT64, _POINTER = range(4)
_CONVERSIONS = {"i32": _INTEGER, "fp32": _FLOAT32, "fp64": _FLOAT64}
# Triton gives a kernel two more pointers than its source has, for scratch that ours never use.
_ADDED_BY_TRITON = 2
_MOST_VALUES = 256
# A CUlaunchConfig starts with the grid, the block and the shared bytes, as 32-bit numbers.
_CONFIG_WORDS, _STREAM_IN_CONFIG = 7, 4


class Use(NamedTuple):
    """How the kernels take one of a pass's values."""

    slot: int
    type: str
    alignment: int


class Launch(NamedTuple):
    compiled: Any
    """Triton's `CompiledKernel`, which has been loaded."""
    places: list[int]
    """Where the number of programs is, and then each argument: `i` for the value in that slot, and
    `~i` for the i-th of the numbers."""


class _Reader:
    """Reads the words of a table one after the other."""

    def __init__(self, b: Builder, table: Value) -> None:
        self._words, self._at = python.words_of(table), b.variable(0)

    def __call__(self) -> Value:
        self._at.value += 1
        return self._words[self._at.value - 1]


def _convert(b: Builder, value: Value, conversion: Value) -> Value:
    """Emits code that makes a word of a Python object, or else passes its exception on."""
    word = b.variable(0)
    for kind in b.cases(conversion, (_POINTER, _INTEGER, _FLOAT32, _FLOAT64)):
        if kind == _POINTER:
            place = b.stack(1)
            place[0] = value
            address = b.call("PyObject_VectorcallMethod", b.symbol("data_ptr"), place.address, 1, 0)
            with b.when(address == 0):
                b.leave(0)
            word.value = b.call("PyLong_AsVoidPtr", address)
            b.call("Py_DecRef", address)
        elif kind == _INTEGER:
            word.value = b.call("PyLong_AsSsize_t", value)
        else:
            number = b.call("PyFloat_AsDouble", value, returns=FLOAT64)
            narrow = number.to(FLOAT32).view(INT32).to(INT)
            word.value = number.view(INT) if kind == _FLOAT64 else narrow
    return word.value


def _launch_all(
    b: Builder, read: _Reader, words: Pointer, numbers: Pointer, stream: Value
) -> Value:
    """Emits the launches, which stop at the first error, and returns the driver's status."""
    status, zero = b.variable(b.value(0, INT32)), b.stack(1)
    config, addresses = b.stack(_CONFIG_WORDS), b.stack(_MOST_VALUES)
    zero[0], one = 0, b.value(1)

    def next_address() -> Value:
        place, address = read(), b.variable(0)
        for is_value in b.either(place >= 0):
            address.value = (words + place if is_value else numbers + (-1 - place)).address
        return address.value

    with b.loop(0, read()):
        function, threads, shared_bytes, count = read(), read(), read(), read()
        programs = Pointer.at(next_address(), INT)[0]
        with b.loop(0, count) as i:
            addresses[i] = next_address()
        for added in range(_ADDED_BY_TRITON):
            addresses[count + added] = zero.address
        for word in range(_CONFIG_WORDS):
            config[word] = stream if word == _STREAM_IN_CONFIG else 0
        for field, number in enumerate((programs, one, one, threads, one, one, shared_bytes)):
            config.view(INT32)[field] = number.to(INT32)
        with b.when(status.value == 0):
            given = config.address, function, addresses.address, 0
            status.value = b.call("cuLaunchKernelEx", *given, returns=INT32)
    return status.value


def _build(target: Target) -> Module:
    """Generates `launch(table, owner, stream, numbers, values)`."""
    module = Module(target)
    with module.function("launch", 3) as b:
        _, arguments, _ = python.arguments(b)
        read, owner, values = _Reader(b, arguments[0]), arguments[1], arguments[4]
        stream, numbers = b.call("PyLong_AsVoidPtr", arguments[2]), python.words_of(arguments[3])
        words, found, context = b.stack(_MOST_VALUES), b.stack(1), read()
        with b.loop(0, read()):
            slot, conversion, low_bits = read(), read(), read()
            value = b.call("PyTuple_GetItem", values, slot)
            words[slot] = word = _convert(b, value, conversion)
            with b.when((word & low_bits) != 0):
                b.leave(b.call("PyLong_FromSsize_t", MISALIGNED))
        with b.when(b.call("PyErr_Occurred") != 0):
            b.leave(0)

        # A launch blocks while the GPU's queue is full.
        state = b.call("PyEval_SaveThread")
        # The thread may have another GPU's context, or none yet.
        found[0] = 0
        b.call("cuCtxGetCurrent", found.address, returns=INT32)
        has_pushed = b.variable(0)
        with b.when(found[0] != context):
            has_pushed.value = (b.call("cuCtxPushCurrent_v2", context, returns=INT32) == 0).to(INT)
        status = _launch_all(b, read, words, numbers, stream)
        found[0] = 0
        b.call("cuStreamIsCapturing", stream, found.address, returns=INT32)
        is_captured = found[0] != 0
        with b.when(has_pushed.value != 0):
            b.call("cuCtxPopCurrent_v2", found.address, returns=INT32)
        b.call("PyEval_RestoreThread", state)
        # A CUDA graph points into the code that it has captured, so that must never be unloaded.
        with b.when(is_captured):
            b.call("Py_IncRef", owner)
        with b.when(status != 0):
            b.call("cuGetErrorString", status, found.address, returns=INT32)
            b.leave(b.call("PyErr_Format", b.symbol("RuntimeError"), b.symbol("format"), found[0]))
        python.return_none(b)
    return module


@functools.cache
def _driver() -> dict[str, int]:
    """The addresses of the driver's functions. Ask only once Triton has loaded a kernel."""
    return {name: system.symbol(system.CUDA_DRIVER, name) for name in _FUNCTIONS}


@functools.cache
def _builtin() -> Callable[..., int | None]:
    symbols = _driver() | {"data_ptr": id("data_ptr"), "RuntimeError": id(RuntimeError)}
    symbols["format"] = ctypes.addressof(_ERROR)
    return python.as_builtin("launch", load_forever("gpu launches", _build, symbols)["launch"])


def can_launch(compiled: Any) -> bool:
    """Whether a kernel needs nothing of Triton's launcher. An instrumented one needs scratch."""
    about = compiled.metadata
    needs_scratch = about.global_scratch_size or about.profile_scratch_size
    return about.target.backend == "cuda" and not needs_scratch and all(_driver().values())


def current_context() -> int:
    context = ctypes.c_void_p()
    get_context = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_driver()["cuCtxGetCurrent"])
    get_context(ctypes.byref(context))
    return context.value or 0


def launcher(
    context: int, uses: Sequence[Use], launches: Sequence[Launch]
) -> Callable[..., int | None]:
    """A function `launch(stream, numbers, values)`, for kernels that were loaded in `context`.

    `numbers` are 64-bit words, and `values` a tuple. It returns None or `MISALIGNED`, and raises
    the driver's errors.
    """
    assert all(len(each.places) + _ADDED_BY_TRITON <= _MOST_VALUES for each in launches)
    assert all(use.slot < _MOST_VALUES for use in uses)
    table = [context, len(uses)]
    for slot, kind, alignment in uses:
        table += (
            slot,
            _POINTER if kind.startswith("*") else _CONVERSIONS[kind],
            max(alignment - 1, 0),
        )
    table.append(len(launches))
    for compiled, places in launches:
        about = compiled.metadata
        threads = about.num_warps * about.target.warp_size
        table += compiled.function, threads, about.shared, len(places) - 1, *places
    return functools.partial(_builtin(), sizes.pack(*table), [each.compiled for each in launches])
