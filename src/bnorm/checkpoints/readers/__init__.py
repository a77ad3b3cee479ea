"""A reader for each format. None runs code from a file, or reads more of it than the norms need."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bnorm.checkpoints import limits, naming
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers import (
    flax_files,
    hub,
    keras_files,
    kinds,
    onnx_graphs,
    plain_arrays,
    pytorch,
    tfjs,
)
from bnorm.checkpoints.readers.source import Contents, OpenFiles, named_file

_SHARDS = {
    "safetensors": plain_arrays.tensors,
    "PyTorch": pytorch.archive,
    "old PyTorch": pytorch.old_format,
    "msgpack": flax_files.msgpack,
}


def _shard(source: OpenFiles, path: Path) -> Contents:
    try:
        if (kind := kinds.kind_of(path)) not in _SHARDS:
            raise Refusal(f"is {kind}, which no index can name")
        return _SHARDS[kind](source, path)
    except Refusal as refusal:
        raise Refusal(f"has a shard {path.name} that {refusal}") from None


def _json(source: OpenFiles, path: Path) -> Contents:
    described = limits.read_json(source.open(path))
    if "weightsManifest" in described:
        return tfjs.read(source, path, described)
    if "weight_map" not in described:
        raise Refusal("is JSON without weights, such as a config; open its folder, or the weights")
    places = described["weight_map"]
    files = {name for own in places.values() for name in ([own] if isinstance(own, str) else own)}
    if any(name.endswith(".h5") for name in files):
        return keras_files.read_hdf5(source, [named_file(path, name) for name in sorted(files)])
    return hub.shards(path, places, lambda shard: _shard(source, shard))


_READERS: dict[str, Callable[[OpenFiles, Path], Contents]] = _SHARDS | {
    "npz": plain_arrays.npz,
    "Keras": keras_files.archive,
    "HDF5": keras_files.weights,
    "Orbax": flax_files.orbax,
    "ONNX": onnx_graphs.read,
    "JSON": _json,
}


@contextmanager
def _damage_as_errors(path: Path, kind: str) -> Iterator[None]:
    """Turns a failure to read into a `ValueError` that names the file. A library may raise an
    exception of any type for a damaged file."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from None
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is a truncated or damaged archive ({error})") from None
    except Exception as error:
        if isinstance(error, ImportError) or (isinstance(error, OSError) and error.filename):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(f"{path} cannot be read as {kind} ({cause})") from None


class FileNorms(NamedTuple):
    norms: list[naming.FoundNorm]
    recorded: str | bytes | None
    why_empty: str | None


def read(path: Path, framework: str | None, lacks: str | None, notes: list[str]) -> FileNorms:
    """Finds the norms in a file or folder of any kind, and adds to `notes` what it assumed or left
    out. `loading` makes layers of them."""
    with _damage_as_errors(path, "a folder"):
        path = kinds.model_in(path, notes)
    with _damage_as_errors(path, "a checkpoint"):
        kind = kinds.kind_of(path)
    with _damage_as_errors(path, kind), OpenFiles(lacks, notes) as source:
        contents = _READERS[kind](source, path)
        limits.check("names", len(contents.readers), limits.MAX_NAMES)
        norms = [*contents.norms, *naming.find(contents.readers, framework, notes)]
        by_config = hub.settings_beside(source, path, (found.name for found in norms))
    return FileNorms(
        [
            found._replace(
                frameworks=[contents.framework]
                if contents.framework in found.frameworks
                else found.frameworks,
                settings={
                    **by_config.get(found.name, {}),
                    **contents.settings.get(found.name, {}),
                    **found.settings,
                },
                is_complete=found.is_complete or found.name in contents.settings,
            )
            for found in norms
        ],
        contents.recorded,
        contents.why_empty,
    )
