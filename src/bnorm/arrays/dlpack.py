"""Views other libraries' CPU arrays through DLPack, even in bfloat16, which NumPy refuses."""

import ctypes
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bnorm.core import checks
from bnorm.core.dtypes import Array, array_bfloat16
from bnorm.core.layout import extent

# These come from dlpack.h. `_DTYPE_AT` has the offset of `dl_tensor.dtype` in each kind of capsule.
_HOST_DEVICES = (1, 3, 11)  # Ordinary, CUDA-pinned and ROCm-pinned memory.
_UINT, _BFLOAT = 1, 4
_VERSIONED = b"dltensor_versioned"
_DTYPE_AT = {b"dltensor": 20, _VERSIONED: 52}
_FLAGS_AT, _IS_COPIED = 24, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports what `source` does, with bfloat16 labelled as uint16."""

    def __init__(self, source: Any, written: bool) -> None:
        self._source, self._written = source, written
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        if name == _VERSIONED:
            if (major := ctypes.c_uint32.from_address(address).value) > 1:
                raise BufferError(f"it comes in version {major} of DLPack")
            flags = ctypes.c_uint64.from_address(address + _FLAGS_AT).value
            if self._written and flags & _IS_COPIED:
                raise BufferError("it is written to, but hands out only a copy of itself")
        code_and_bits = (ctypes.c_uint8 * 2).from_address(address + _DTYPE_AT[name])
        self.was_bfloat16 = tuple(code_and_bits) == (_BFLOAT, 16)
        if self.was_bfloat16:
            code_and_bits[0] = _UINT
        return capsule


def _is_pytorch_tensor(source: Any) -> bool:
    return hasattr(source, "untyped_storage")


def _check_pytorch_tensor(name: str, t: Any) -> None:
    """Checks that a tensor's memory holds its values.

    PyTorch exports memory as it lies, and says nothing of a pending negation or a freed storage.
    """
    if t.is_neg():
        raise TypeError(f"{name} is a tensor with a pending negation; pass {name}.resolve_neg()")
    if t.numel():
        needed = (t.storage_offset() + extent(t.shape, t.stride())) * t.element_size()
        # A tensor that is known to be all zeros claims its bytes, but has no address.
        checks.storage(name, needed, t.untyped_storage().nbytes() if t.data_ptr() else 0)


class Loan(NamedTuple):
    """A PyTorch tensor whose memory is used after the call that took it. Its owner may free it."""

    name: str
    tensor: Any
    address: int

    def check(self) -> None:
        _check_pytorch_tensor(self.name, self.tensor)
        if self.tensor.data_ptr() != self.address:
            raise ValueError(f"{self.name} has moved to other memory since it was passed")


def loans(named: Mapping[str, Any]) -> dict[str, Loan]:
    """A loan for each PyTorch tensor in `named`. Other arrays keep their memory while held."""
    return {
        name: Loan(name, source.detach(), source.data_ptr())
        for name, source in named.items()
        if _is_pytorch_tensor(source)
    }


def _writable(array: Array) -> Array:
    """NumPy before 2.2.5 marks all that comes through DLPack as read-only, which no tensor is."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=array))


def view(name: str, source: Any, written: bool) -> Array:
    exporter = _Relabelled(source, written)
    try:
        device, _ = source.__dlpack_device__()
        if device not in _HOST_DEVICES:
            raise BufferError("it is not in the CPU's memory")
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = type(source).__name__
        raise TypeError(f"{name} is a {kind} that cannot be read as a CPU array: {error}") from None
    if _is_pytorch_tensor(source):
        _check_pytorch_tensor(name, source)
        array = array if array.flags.writeable or not written else _writable(array)
    return array.view(array_bfloat16()) if exporter.was_bfloat16 else array
