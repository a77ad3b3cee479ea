"""The one foreign call of a pass: a `METH_FASTCALL` function, some 40 times cheaper than ctypes."""

import ctypes
from collections.abc import Callable

from bnorm.backends.cpu.vector import INT, INT32, WORD, Builder, Module, Pointer, Value
from bnorm.core.dtypes import FLOAT64
from bnorm.core.plan import OPERANDS
from bnorm.core.system import python_api

_EXECUTOR, _TABLE, _SCRATCH, _OPERANDS = range(4)
_MAX_ARGUMENTS = _OPERANDS + max(map(len, OPERANDS.values()))

# From CPython's stable ABI.
_METH_FASTCALL = 0x80
_PYBUF_STRIDES = 0x18
_BUFFER_WORDS = 10  # A Py_buffer, which starts with its address.
_TYPE_AT = object.__basicsize__ // WORD - 1


def _launch(b: Builder, run: Value) -> None:
    _, arguments, count = b.arguments
    words = b.stack(_MAX_ARGUMENTS)
    buffers = b.stack(_MAX_ARGUMENTS * _BUFFER_WORDS)
    held = b.variable(0)

    def release_buffers() -> None:
        with b.loop(0, held.value) as i:
            b.call(python_api("PyBuffer_Release"), (buffers + i * _BUFFER_WORDS).address)

    with b.loop(0, count) as i:
        argument = Pointer.at(arguments, INT)[i]
        kind = Pointer.at(argument, INT)[_TYPE_AT]
        words[i] = 0
        with b.when(kind == id(int)):
            words[i] = b.call(python_api("PyLong_AsVoidPtr"), argument)
        with b.when(kind == id(float)):
            number = b.call(python_api("PyFloat_AsDouble"), argument, returns=FLOAT64)
            words[i] = number.view(INT)
        with b.when((kind != id(int)) & (kind != id(float)) & (argument != id(None))):
            buffer = buffers + held.value * _BUFFER_WORDS
            get = python_api("PyObject_GetBuffer")
            with b.when(b.call(get, argument, buffer.address, _PYBUF_STRIDES, returns=INT32) != 0):
                release_buffers()
                b.leave(0)
            held.value += 1
            words[i] = buffer[0]

    words[_SCRATCH] = scratch = b.call(python_api("PyMem_RawMalloc"), words[_SCRATCH])
    with b.when(scratch == 0):
        release_buffers()
        b.leave(b.call(python_api("PyErr_NoMemory")))
    state = b.call(python_api("PyEval_SaveThread"))
    b.call(run, (words + _TABLE).address, words[_EXECUTOR])
    b.call(python_api("PyEval_RestoreThread"), state)
    b.call(python_api("PyMem_RawFree"), scratch)
    release_buffers()
    b.call(python_api("Py_IncRef"), id(None))
    b.leave(id(None))


def _replay(b: Builder, run: Value) -> None:
    arguments = Pointer.at(b.arguments[1], INT)
    executor, address = (b.call(python_api("PyLong_AsVoidPtr"), arguments[i]) for i in range(2))
    jobs, at = Pointer.at(address, INT), b.variable(1)
    state = b.call(python_api("PyEval_SaveThread"))
    with b.loop(0, jobs[0]):
        b.call(run, (jobs + (at.value + 1)).address, executor)
        at.value += jobs[at.value] + 1
    b.call(python_api("PyEval_RestoreThread"), state)
    b.call(python_api("Py_IncRef"), id(None))
    b.leave(id(None))


def define(module: Module) -> None:
    """Defines `launch(executor, table, scratch_bytes, *operands)`, to run a job without the GIL.

    Each argument becomes one word: an array's address, an int, a float's bits, or 0 for None.
    `replay(executor, address)` runs many jobs, from words that are ready: their number, and for
    each the number of its own, its table, its scratch and its operands.
    """
    with module.function("replay", 3) as b:
        _replay(b, module.address(b, "run"))
    with module.function("launch", 3) as b:
        _launch(b, module.address(b, "run"))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def as_builtin(address: int) -> Callable[..., None]:
    definition = _MethodDef(b"launch", address, _METH_FASTCALL, None)
    # The function keeps a bare pointer to its definition, and reads it even while being freed.
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(python_api("Py_IncRef"))(definition)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new = signature(python_api("PyCFunction_NewEx"))
    builtin: Callable[..., None] = new(ctypes.addressof(definition), None, None)
    return builtin
