"""Reads the arrays of an HDF5 file, but never any that lie in other files."""

from collections.abc import Iterator
from typing import IO, Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.source import OpenFiles
from bnorm.core.dtypes import Array, array_bfloat16
from bnorm.utilities.extras import library


def opened(source: OpenFiles, file: IO[bytes]) -> Any:
    return source.enter_context(library("h5py", "a Keras file", "hdf5").File(file, "r"))


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """Every group and dataset once, with its path. HDF5's own walk, which this uses, follows no
    link to another place or file."""
    names: list[str] = []

    def is_beyond_a_limit(name: str) -> bool | None:
        names.append(name)
        return len(names) > limits.MAX_NAMES or name.count("/") > limits.MAX_DEPTH or None

    if root.visit(is_beyond_a_limit):
        limits.check("names", len(names), limits.MAX_NAMES)
        limits.check("levels of nesting", names[-1].count("/"), limits.MAX_DEPTH)
    return ((name, root[name]) for name in names)


def is_dataset(node: Any) -> bool:
    return hasattr(node, "shape")


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def read(source: OpenFiles, dataset: Any) -> Array:
    if dataset.external or dataset.is_virtual:
        raise Refusal(
            f"keeps {dataset.name[:100]} in another file, which may lie outside its folder"
        )
    source.claim(dataset.name, dataset.shape, dataset.dtype.itemsize)
    source.claim(dataset.name, dataset.chunks or (0,), dataset.dtype.itemsize)
    if dataset.dtype.kind not in "fiubV":
        raise Refusal(f"is damaged: {dataset.name[:100]} holds no numbers")
    array: Array = dataset[...]
    return array.view(array_bfloat16()) if array.dtype.kind == "V" else array
