"""The builtins through which Python starts jobs, so that a whole pass is one foreign call."""

from bnorm.backends.cpu.runtime import job
from bnorm.backends.vector import INT, INT32, Builder, Module, Pointer, Value, python
from bnorm.core.dtypes import FLOAT64

_EXECUTOR, _TABLE, _SCRATCH, _OPERANDS = range(4)
_MAX_ARGUMENTS = _OPERANDS + job.MAX_OPERANDS
# So many of them may be arrays. The frame must stay under a page, since Windows would probe it.
_MAX_BUFFERS = 28

# From CPython's stable ABI.
_PYBUF_STRIDES = 0x18
_BUFFER_WORDS = 10  # The size of a Py_buffer, whose first word is the data's address.


def _launch(b: Builder) -> None:
    method, arguments, count = python.arguments(b)
    words = b.stack(_MAX_ARGUMENTS)
    buffers = b.stack(_MAX_BUFFERS * _BUFFER_WORDS)
    held = b.variable(0)

    def release_buffers() -> None:
        with b.loop(0, held.value) as i:
            b.call("PyBuffer_Release", (buffers + i * _BUFFER_WORDS).address)

    def leave_if(has_raised: Value) -> None:
        with b.when(has_raised):
            release_buffers()
            b.leave(0)

    with b.loop(0, count) as i:
        with b.when((i == _MAX_ARGUMENTS) | (held.value == _MAX_BUFFERS)):
            b.call("PyErr_BadArgument")
            release_buffers()
            b.leave(0)
        argument = arguments[i]
        kind = python.type_of(argument)
        is_int, is_float = kind == b.symbol("PyLong_Type"), kind == b.symbol("PyFloat_Type")
        words[i] = 0
        with b.when(is_int):
            words[i] = b.call("PyLong_AsVoidPtr", argument)
        with b.when(is_float):
            words[i] = b.call("PyFloat_AsDouble", argument, returns=FLOAT64).view(INT)
        with b.when(~is_int & ~is_float & (argument != b.symbol("_Py_NoneStruct"))):
            for has_buffer in b.either(
                b.call("PyObject_CheckBuffer", argument, returns=INT32) != 0
            ):
                if has_buffer:
                    buffer = buffers + held.value * _BUFFER_WORDS
                    given = argument, buffer.address, _PYBUF_STRIDES
                    leave_if(b.call("PyObject_GetBuffer", *given, returns=INT32) != 0)
                    held.value += 1
                    words[i] = buffer[0]
                else:
                    address = b.call(
                        "PyObject_VectorcallMethod", method, (arguments + i).address, 1, 0
                    )
                    leave_if(address == 0)
                    words[i] = b.call("PyLong_AsVoidPtr", address)
                    b.call("Py_DecRef", address)

    scratch = b.variable(0)
    with b.when(python.type_of(arguments[_SCRATCH]) == b.symbol("PyLong_Type")):
        words[_SCRATCH] = scratch.value = b.call("PyMem_RawMalloc", words[_SCRATCH])
        with b.when(scratch.value == 0):
            release_buffers()
            b.leave(b.call("PyErr_NoMemory"))
    state = b.call("PyEval_SaveThread")
    b.call("run", (words + _TABLE).address, words[_EXECUTOR])
    b.call("PyEval_RestoreThread", state)
    b.call("PyMem_RawFree", scratch.value)
    release_buffers()
    python.return_none(b)


def _replay(b: Builder) -> None:
    _, arguments, _ = python.arguments(b)
    executor, address = (b.call("PyLong_AsVoidPtr", arguments[i]) for i in range(2))
    jobs, at = Pointer.at(address, INT), b.variable(1)
    state = b.call("PyEval_SaveThread")
    with b.loop(0, jobs[0]):
        b.call("run", (jobs + (at.value + 1)).address, executor)
        at.value += jobs[at.value] + 1
    b.call("PyEval_RestoreThread", state)
    python.return_none(b)


def define(module: Module) -> None:
    """Defines `launch(executor, table, scratch, *operands)`, to run a job without the GIL.

    The scratch is an array, or a number of bytes to allocate. Each argument becomes one word: an
    array's address, an int, a float's bits, or 0 for None. An array without a buffer is asked for
    its address by the method whose name the builtin is bound to.

    Also defines `replay(executor, address)`, which runs many jobs from prepared words: the number
    of jobs, and then for each job the number of its words, its table, its scratch and its operands.
    """
    job.define(module)
    with module.function("replay", 3) as b:
        _replay(b)
    with module.function("launch", 3) as b:
        _launch(b)
