"""Makes generated functions into Python builtins, which are some 40 times cheaper to call than
through ctypes, and lets them read their arguments."""

import ctypes
from collections.abc import Callable
from typing import Any

from bnorm.backends.vector import INT, WORD, Builder, Pointer, Value
from bnorm.utilities.system import python_api

# From CPython's stable ABI.
_METH_FASTCALL = 0x80
_TYPE_AT = object.__basicsize__ // WORD - 1


def arguments(b: Builder) -> tuple[Value, Pointer, Value]:
    """Inside a builtin, returns the object that it is bound to, its arguments, and their number."""
    bound, first, count = b.arguments
    return bound, Pointer.at(first, INT), count


def type_of(value: Value) -> Value:
    return Pointer.at(value, INT)[_TYPE_AT]


def words_of(value: Value) -> Pointer:
    """The content of a `bytes` object."""
    return Pointer.at(value.b.call("PyBytes_AsString", value), INT)


def return_none(b: Builder) -> None:
    none = b.symbol("_Py_NoneStruct")
    b.call("Py_IncRef", none)
    b.leave(none)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def as_builtin(name: str, address: int, bound: object = None) -> Callable[..., Any]:
    """Wraps the generated function at `address` as a Python builtin that is bound to `bound`.

    The function must be defined with three arguments, and read them with `arguments`.
    """
    definition = _MethodDef(name.encode(), address, _METH_FASTCALL, None)
    # The function keeps a bare pointer to its definition, and reads it even while being freed.
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(python_api("Py_IncRef"))(definition)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new = signature(python_api("PyCFunction_NewEx"))
    builtin: Callable[..., Any] = new(ctypes.addressof(definition), bound, None)
    return builtin
