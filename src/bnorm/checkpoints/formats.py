"""Files of named arrays, each through its own library. A file is known by its first bytes.

Each format has a place that other readers ignore, where `save` records the layers' settings.
"""

import argparse
import functools
import importlib
import json
import math
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from bnorm.arrays.convert import as_array, as_tensor
from bnorm.core import npy
from bnorm.core.dtypes import Array, array_bfloat16
from bnorm.core.files import save_safetensors

SETTINGS = "bnorm"
MAX_DEPTH = 32
# More than any norm's vector, and too little to exhaust memory whatever a header claims.
MAX_VECTOR_BYTES = 1 << 28


class Contents(NamedTuple):
    readers: Mapping[str, Callable[[], Array]]
    """Only the norms' arrays are ever read."""
    settings: str | bytes | None


def library(name: str, what: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"{what} needs {name}, which bnorm's `{extra}` extra has") from None


def kind_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"\x89HDF"):
        raise ValueError(f"{path} is HDF5; from Keras, save {{w.path: w.numpy()}} with np.savez")
    if start[8:9] == b"{":
        return "safetensors"
    if start.startswith(b"PK"):
        with damage_as_errors(path, "zip"), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return "npz"
        if any(name.endswith("constants.pkl") for name in names):
            raise ValueError(f"{path} is TorchScript, which holds code; save its state_dict()")
        if any(name.endswith("data.pkl") for name in names):
            return "torch"
    elif start.startswith((b"\x80", b"\x08")):
        return "torch" if start[0] == 0x80 else "onnx"
    found = (
        "is empty" if not start else "is a single array" if b"NUMPY" in start else "is another kind"
    )
    raise ValueError(f"{path} {found}, but must be a safetensors, npz, PyTorch or ONNX file")


@contextmanager
def damage_as_errors(path: Path, kind: str) -> Iterator[None]:
    """A library meets a damaged file with an exception of any type."""
    try:
        yield
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]{1,100})", str(error))
        if named is None:
            raise ValueError(
                f"{path} is a pickle that PyTorch cannot read as weights only"
            ) from None
        raise ValueError(
            f"{path} holds {named[1]} beside weights, and bnorm runs no pickled code; "
            "save the model's state_dict() alone"
        ) from None
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is a truncated or damaged archive ({error})") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(f"{path} cannot be read as a {kind} file ({cause})") from None


def _from_npz(archive: zipfile.ZipFile, member: str) -> Array:
    with archive.open(member) as file:
        shape, _, dtype = npy.read_header(file)
        if math.prod(shape) * dtype.itemsize > MAX_VECTOR_BYTES:
            raise ValueError(f"{member} claims the shape {shape}")
        file.seek(0)
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    return array.view(dtype)


def _plain_values() -> list[Any]:
    """What training scripts save beside weights, and loading which runs nothing."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bhilBHILefd"}
    return [argparse.Namespace, scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtypes]


def _tensors(tree: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if hasattr(tree, "__dlpack__"):
        yield prefix[:-1], tree
    elif isinstance(tree, Mapping | list | tuple) and id(tree) not in seen:
        seen.add(id(tree))
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, value in items if prefix.count(".") < MAX_DEPTH else ():
            yield from _tensors(value, f"{prefix}{key}.", seen)


@contextmanager
def opened(path: Path, kind: str) -> Iterator[Contents]:
    def guarded(read: Callable[..., Array], *arguments: Any) -> Array:
        with damage_as_errors(path, kind):
            return read(*arguments)

    def lazily(read: Callable[..., Array], *arguments: Any) -> Callable[[], Array]:
        return functools.partial(guarded, read, *arguments)

    if kind == "npz":
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            yield Contents(
                {m[:-4]: lazily(_from_npz, archive, m) for m in members}, archive.comment
            )
    elif kind == "safetensors":
        with damage_as_errors(path, kind):
            file: Any = safetensors.safe_open(path, "numpy")
            # The format keeps no order, so layer 10 is put after layer 9.
            names = sorted(file.keys(), key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(9), n))
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                array_bfloat16()  # From then on NumPy knows it by name.
        with file:
            settings = (file.metadata() or {}).get(SETTINGS)
            yield Contents({name: lazily(file.get_tensor, name) for name in names}, settings)
    else:
        torch = library("torch", "a PyTorch file", "torch")
        with damage_as_errors(path, "PyTorch"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with path.open("rb") as stream, torch.serialization.safe_globals(_plain_values()):
                tree = torch.load(stream, "cpu", weights_only=True)
            settings = getattr(tree, "_metadata", {}).get(SETTINGS, {}).get(SETTINGS)
            readers = {n: lazily(as_array, n, t.detach()) for n, t in _tensors(tree, "", set())}
        yield Contents(readers, settings)


def write(path: Path, kind: str, arrays: Mapping[str, Array], settings: Any) -> None:
    text = json.dumps(settings, separators=(",", ":"))
    if kind == "safetensors":
        save_safetensors(path, arrays, {SETTINGS: text})
    elif kind == "npz":
        if len(text) > 0xFFFF:
            raise ValueError("an npz file cannot hold that many layers' settings; use safetensors")
        with zipfile.ZipFile(path, "w") as archive:
            archive.comment = text.encode()
            for name, array in arrays.items():
                wide = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, wide)
    else:
        torch = library("torch", "a PyTorch file", "torch")
        state: Any = OrderedDict((name, as_tensor(array)) for name, array in arrays.items())
        state._metadata = {SETTINGS: {SETTINGS: text}}
        with path.open("wb") as stream:
            torch.save(state, stream)
