"""What `torch.save` writes: a pickle, and the bytes of its storages.

PyTorch's own safe reader refuses a file for any object that it does not know, and training
checkpoints are full of them. Here they are passed over, and PyTorch is not needed.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import RECORDED, SETTINGS
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.archives import Archive
from bnorm.checkpoints.readers.pickles import UnbuiltObject, Unpickler
from bnorm.checkpoints.readers.source import Contents, OpenFiles
from bnorm.core import dtypes
from bnorm.core.dtypes import Array, DType
from bnorm.core.layout import extent

# The first of the pickles in the format from before PyTorch 1.6.
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2")
# Each of these functions takes the tensor that it wraps as its first argument.
_WRAPPERS = (
    *("_rebuild_parameter", "_rebuild_parameter_with_state"),
    "_rebuild_device_tensor_from_cpu_tensor",
)
_IN_A_MODULE = ("_parameters", "_buffers", "_modules")
# A model may lie inside a few objects of other kinds, such as one that keeps its moving average.
_MAX_OBJECTS = 3

# Maps a storage's key to the file that holds it, and the offset there at which it starts.
Locate = Callable[[str], tuple[IO[bytes], int]]


class _Storage(NamedTuple):
    key: str
    dtype: DType
    length: int
    start: int
    """The offset in elements. It is 0 unless an old version saved a view of another storage."""


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _persistent(storages: dict[str, _Storage], reference: Any) -> Any:
    """Resolves a pickle's persistent id to a `_Storage`, which is also entered in `storages`."""
    if reference[0] == "module":  # The old format saved a class with its source.
        return reference[1]
    _, kind, key, _, length, *view = reference
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    storages[key] = _Storage(key, dtypes.named(_DTYPES.get(name, "uint8")), length, 0)
    return storages[key]._replace(start=view[0][1] if view and view[0] else 0)


def _tensor(value: Any) -> _Tensor | None:
    """The tensor that an unpickled value stands for, inside any wrappers, or None if it is none."""
    for _ in range(limits.MAX_DEPTH):
        if not isinstance(value, UnbuiltObject):
            break
        name, arguments = _class_name(value), value.arguments
        if name in _TENSORS:
            return _Tensor(*arguments[:4])
        if name.startswith("_rebuild_from_type"):  # A subclass, or a tensor with attributes.
            value = arguments[0](*arguments[2])
        else:
            value = arguments[0] if name in _WRAPPERS else None
    return None


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    if isinstance(value, UnbuiltObject):
        yield from enumerate(value.elements)
        # Python 2 saved an OrderedDict's items as its argument.
        if value.name == "collections.OrderedDict" and value.arguments:
            yield from value.arguments[0]


def _attributes_of_a_module(value: Any) -> dict[str, Any]:
    """The attributes of a pickled `nn.Module`, or {} if the value is no module."""
    state = value.state if isinstance(value, UnbuiltObject) else value
    return state if isinstance(state, dict) and all(n in state for n in _IN_A_MODULE) else {}


class _Place(NamedTuple):
    """Where a value lies in a pickle."""

    path: tuple[str, ...] = ()
    outer: int | None = None
    """How many keys of the path lead to the outermost module around the value, if there is one."""
    objects: int = 0
    """The number of enclosing objects that are neither modules nor containers."""
    depth: int = 0


def _walk(value: Any, place: _Place, seen: set[int]) -> Iterator[tuple[_Place, Any]]:
    """Yields each tensor, and each module's attributes, at the path that `state_dict` would use."""
    if not isinstance(value, dict | list | tuple) or _class_name(value).startswith("InstanceNorm"):
        return
    if tensor := _tensor(value):
        yield place, tensor
    elif id(value) not in seen:
        seen.add(id(value))
        path, outer, objects, depth = place
        limits.check("levels of nesting", depth, limits.MAX_DEPTH)
        if attributes := _attributes_of_a_module(value):
            outer = len(path) if outer is None else outer
            yield place, attributes
        for holder in [attributes[name] for name in _IN_A_MODULE] if attributes else [value]:
            for key, inner in _items(holder):
                if isinstance(key, str | int):
                    name = str(key)[: limits.MAX_NAME_LENGTH]
                    yield from _walk(inner, _Place((*path, name), outer, objects, depth + 1), seen)
        if isinstance(value, UnbuiltObject) and not attributes and objects < _MAX_OBJECTS:
            for inner in (*value.arguments, value.state):
                yield from _walk(inner, _Place(path, outer, objects + 1, depth + 1), seen)


def _class_name(value: Any) -> str:
    return value.name.rpartition(".")[2] if isinstance(value, UnbuiltObject) else ""


def _settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """The settings among a pickled module's attributes. bnorm's own layers, and converted ones,
    have more of them than PyTorch's."""
    found = {"axis": 1} | {name: attributes[name] for name in RECORDED if name in attributes}
    plain = {name: tuple(v) if isinstance(v, tuple | list) else v for name, v in found.items()}
    return {name: value for name, value in plain.items() if not isinstance(value, UnbuiltObject)}


def _contents(
    source: OpenFiles, tree: Any, unpickler: Unpickler, locate: Locate, order: str
) -> Contents:
    def read(name: str, tensor: _Tensor) -> Array:
        storage, offset, shape, strides = tensor
        dtype, span = storage.dtype, extent(shape, strides)
        source.claim(name, shape, dtype.itemsize)
        first = storage.start + offset
        if min(offset, storage.start, *strides) < 0 or first + span > storage.length:
            raise Refusal(f"is damaged: {name[:100]} reaches outside its storage")
        file, start = locate(storage.key)
        values = source.array(name, file, start + first * dtype.itemsize, (span,), dtype)
        values = values.byteswap() if order == "big" else values
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, values.view(np.uint8), 0, steps).copy()

    readers, settings, holders = {}, {}, {}
    for place, found in _walk(tree, _Place(), set()):
        name = ".".join(place.path)
        if isinstance(found, _Tensor):
            readers[name] = functools.partial(read, name, found)
            outer = -1 if place.outer is None else place.outer
            holders[name.rpartition(".")[0]] = place.path[:outer]
        else:
            settings[name] = _settings(found)
    recorded = getattr(tree, "state", None)
    for key in ("_metadata", SETTINGS, SETTINGS):
        recorded = recorded.get(key) if isinstance(recorded, dict) else None
    if recorded:
        source.allow_any_vector()
    is_plain = all(name.startswith(("torch", "collections")) for name in unpickler.classes)
    why = None if is_plain else "if its pickled objects hide one, save the model's state_dict()"
    return Contents(readers, (), settings, recorded, "pytorch", holders, why)


def archive(source: OpenFiles, path: Path) -> Contents:
    """Reads the zip format of PyTorch 1.6 and later, which has a member for each storage."""
    opened = Archive(source, path)
    names = opened.zip.namelist()
    pickled = next(name for name in names if name.rpartition("/")[2] == "data.pkl")
    folder = pickled.removesuffix("data.pkl")
    order = "little"
    if f"{folder}byteorder" in names:
        order = opened.seekable(f"{folder}byteorder").read(9).decode()
    limits.check("bytes of pickle", opened.zip.getinfo(pickled).file_size, limits.MAX_PICKLE_BYTES)
    unpickler = Unpickler(opened.seekable(pickled), functools.partial(_persistent, {}))
    locate = functools.cache(lambda key: (opened.seekable(f"{folder}data/{key}"), 0))
    return _contents(source, unpickler.load(), unpickler, locate, order)


def old_format(source: OpenFiles, path: Path) -> Contents:
    """Reads the format from before PyTorch 1.6. It has five pickles, of which the last lists the
    storages that follow, each after its length."""
    file, storages = source.open(path), dict[str, _Storage]()
    if Unpickler(file).load() != _OLD_MAGIC:
        raise Refusal(
            "is a pickle that torch.save did not write, and bnorm runs no pickled code; "
            "load it where you trust it, and save its arrays with np.savez"
        )
    for _ in ("its version", "its system"):
        Unpickler(file).load()
    unpickler = Unpickler(file, functools.partial(_persistent, storages))
    tree, keys = unpickler.load(), Unpickler(file).load()
    starts, position = {}, file.tell()
    for key in keys:
        starts[key] = position + 8
        position += 8 + storages[key].length * storages[key].dtype.itemsize
    if position > path.stat().st_size:
        raise Refusal("is truncated: it ends within its tensors")
    return _contents(source, tree, unpickler, lambda key: (file, starts[key]), "little")
