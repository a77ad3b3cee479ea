"""A reader for each format. None runs code from a file, or reads more of it than the norms need."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bnorm.checkpoints import limits, naming
from bnorm.checkpoints.conventions import CONVENTIONS, ROLES, flipped_momentum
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
    if "modelTopology" in described or "class_name" in described:
        raise Refusal(
            "describes a model of Keras or TensorFlow.js, but has no weights; "
            "open its weights, with this file beside them"
        )
    if "weight_map" not in described:
        raise Refusal("is JSON without weights, such as a config; open its folder, or the weights")
    places = described["weight_map"]
    files = {name for own in places.values() for name in ([own] if isinstance(own, str) else own)}
    if any(name.endswith(".h5") for name in files):
        return keras_files.read_hdf5(source, path, [named_file(path, n) for n in sorted(files)])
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


def _without_plain_statistics(
    norms: list[naming.FoundNorm], notes: list[str]
) -> Iterator[naming.FoundNorm]:
    """In PyTorch, a module with only a `mean` and a `var` keeps the statistics of its input, as a
    metric or a scaler of observations does."""
    for found in norms:
        if CONVENTIONS[found.frameworks[0]].names[2] != "mean" or found.arrays.keys() & ROLES[:2]:
            yield found
        else:
            notes.append(
                f"{found.name!r} is left out: it has only a mean and a variance; "
                "pass framework= if it is a norm"
            )


def _with_settings(
    found: naming.FoundNorm, contents: Contents, beside: Mapping[str, Any]
) -> naming.FoundNorm:
    """The norm with all that its file and the config beside that say about it."""
    frameworks = [name for name in found.frameworks if name == contents.framework]
    frameworks, beside = frameworks or found.frameworks, dict(beside)
    if "momentum" in beside and CONVENTIONS[frameworks[0]].weights_old:
        beside["momentum"] = flipped_momentum(beside["momentum"])
    return found._replace(
        frameworks=frameworks,
        settings={**beside, **contents.settings.get(found.name, {}), **found.settings},
        is_complete=found.is_complete or found.name in contents.settings,
    )


def read(
    given: Path, framework: str | None, notes: list[str]
) -> tuple[list[naming.FoundNorm], Contents]:
    """The norms in a file or folder of any kind, and what else its reader has found. It adds to
    `notes` what it assumed or left out. `loading` makes layers of them."""
    with _damage_as_errors(given, "a folder"):
        path = kinds.model_in(given, notes)
    with _damage_as_errors(path, "a checkpoint"):
        kinds.refuse_a_part_of_tfjs(path)
        kind = kinds.kind_of(path)
    with _damage_as_errors(path, kind), OpenFiles(framework, notes) as source:
        contents = _READERS[kind](source, path)
        limits.check("names", len(contents.readers), limits.MAX_NAMES)
        norms = [*contents.norms, *naming.find(contents.readers, framework, notes)]
        if contents.framework == "pytorch" and not (framework or contents.recorded):
            norms = [*_without_plain_statistics(norms, notes)]
        unsaid = [
            found.name
            for found in norms
            if "eps" not in {**found.settings, **contents.settings.get(found.name, {})}
        ]
        beside = {}
        if unsaid and not contents.recorded:
            beside = hub.settings_beside(source, path, unsaid, is_the_folders=path != given)
        return [_with_settings(n, contents, beside.get(n.name, {})) for n in norms], contents
