"""Saves and loads a workspace's arrays as safetensors files."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors

from bnorm.core.dtypes import Array
from bnorm.graph.commands import Tensor
from bnorm.utilities.files import replacing, save_safetensors

_CODES = {"bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


def save(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    with replacing(Path(path)) as draft:
        save_safetensors(draft, arrays)


def load(
    path: str | os.PathLike[str], names: Sequence[str] | None, declared: Callable[[str], Tensor]
) -> dict[str, Array]:
    """Reads the named arrays, or all, once each has been checked against its declaration."""
    Path(path).open("rb").close()  # Python's own errors name the path and the cause.
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            held = file.keys()
            names = held if names is None else names
            if missing := set(names).difference(held):
                raise ValueError(f"{path} has no {min(missing)!r}")
            for name in names:
                tensor, part = declared(name), file.get_slice(name)
                found = part.get_dtype(), tuple(part.get_shape())
                if found != (_CODES[tensor.dtype.name], tensor.shape):
                    raise ValueError(f"{path} has {found[0]} {found[1]}, but the tape {tensor}")
            return {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error!r}") from None
