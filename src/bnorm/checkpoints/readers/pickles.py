"""Reads a pickle as data. Nothing that it names is imported, and so none of its code can run."""

import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar, Self

from bnorm.checkpoints import limits


class UnbuiltObject(dict[Any, Any]):
    """Stands for an object, and keeps what the pickle would have made it from.

    Each function or class that a pickle names becomes a subclass of this.
    """

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.elements = arguments, []
        return record

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "UnbuiltObject":
        return UnbuiltObject(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class _IdentityTuple(tuple[Any, ...]):
    """A tuple that is hashed and compared by identity. Hashing by content would recurse as deep as
    the pickle has nested it."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class _Counted:
    """A file from which only so much can be read, in only so many steps."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._bytes, self._reads = file, 0, 0

    def read(self, size: int) -> bytes:
        self._bytes, self._reads = self._bytes + size, self._reads + 1
        limits.check("bytes of pickle", self._bytes, limits.MAX_PICKLE_BYTES)
        limits.check("steps in its pickle", self._reads, limits.MAX_PICKLE_READS)
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(limits.MAX_HEADER_BYTES)
        self.read(0)
        self._bytes += len(line)
        return line


def _then_sealed(step: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps a step of the unpickler that builds a tuple, so that it leaves an `_IdentityTuple`."""

    def sealing(unpickler: Any) -> None:
        step(unpickler)
        unpickler.stack[-1] = _IdentityTuple(unpickler.stack[-1])

    return sealing


# The unpickler in C sizes a table by a number from the file, so the one in Python is used.
_PythonUnpickler: Any = pickle._Unpickler
_TUPLES = b"".join((pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3))


class Unpickler(_PythonUnpickler):  # type: ignore[misc]
    dispatch = _PythonUnpickler.dispatch | {
        **{code: _then_sealed(_PythonUnpickler.dispatch[code]) for code in _TUPLES},
        # A bytearray would be allocated before it is read.
        pickle.BYTEARRAY8[0]: _PythonUnpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def __init__(self, file: IO[bytes], persistent_load: Callable[[Any], Any] = tuple) -> None:
        super().__init__(_Counted(file), encoding="latin-1")
        self.persistent_load = persistent_load
        self.classes: dict[str, type[UnbuiltObject]] = {}

    def find_class(self, module: str, name: str) -> type[UnbuiltObject]:
        if (whole := f"{module}.{name}") not in self.classes:
            limits.check("classes in its pickle", len(self.classes), limits.MAX_CLASSES)
            self.classes[whole] = type("UnbuiltObject", (UnbuiltObject,), {"name": whole})
        return self.classes[whole]
