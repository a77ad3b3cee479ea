"""Opens Keras' files, and finds the config that goes with their weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.readers import hdf5, keras_named, keras_numbered
from bnorm.checkpoints.readers.archives import Archive
from bnorm.checkpoints.readers.keras_config import Description, Misfit
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order, read_config

WEIGHTS, CONFIG = "model.weights.h5", "config.json"
_SHARD = re.compile(r".*_\d{5}\.weights\.h5")


def _read_named(source: OpenFiles, root: Any, description: Description) -> Contents:
    datasets = {
        path.removeprefix("model_weights/"): node
        for path, node in hdf5.walk(root)
        if hdf5.is_dataset(node) and not path.startswith("optimizer_weights/")
    }
    readers = {
        path: partial(hdf5.read, source, datasets[path]) for path in in_natural_order(datasets)
    }
    return keras_named.read(source, readers, description, "layer_names" in root.attrs)


def _descriptions_beside(path: Path) -> Iterator[Path]:
    """The files in which the result of `model.to_json()` is usually kept, likeliest first."""
    stems = path.stem, re.sub(r"[._-]weights$", "", path.stem), "model"
    names = [f"{stem}{end}.json" for stem in stems for end in ("", "_config", "_architecture")]
    for name in dict.fromkeys([*names, CONFIG, "architecture.json"]):
        if name != path.name and path.with_name(name).is_file():
            yield path.with_name(name)


def read_hdf5(source: OpenFiles, path: Path, shards: Sequence[Path]) -> Contents:
    """Reads the HDF5 files that together hold one model's weights, in either layout. `path` is the
    only one of them, or their index."""
    roots = [hdf5.opened(source, source.open(shard)) for shard in shards]
    tops = {keras_numbered.usual_path(name).partition("/")[0] for name in roots[0]}
    read: Callable[[Description], Contents] = partial(_read_named, source, roots[0])
    if tops & {"vars", "layers"} and "layer_names" not in roots[0].attrs:
        read = partial(keras_numbered.read, source, roots)

    if stored := roots[0].attrs.get("model_config"):
        return read(Description(limits.parse_json(hdf5.text(stored))))
    if path.name == WEIGHTS and path.with_name(CONFIG).is_file():  # Keras has saved this folder.
        own = Description(read_config(CONFIG, source.open(path.with_name(CONFIG))), CONFIG)
        if own.model:
            return read(own)
    for beside in _descriptions_beside(path):
        stated = read_config(beside.name, source.open(beside))
        if (description := Description(stated, beside.name, may_be_anothers=True)).ranks:
            try:
                return read(description)
            except Misfit:
                source.notes.append(f"{beside.name} is passed over: it describes another model")
    return read(Description(None))


def weights(source: OpenFiles, path: Path) -> Contents:
    if _SHARD.fullmatch(path.name):
        source.notes.append("this is only one shard; open the .weights.json beside it for all")
    return read_hdf5(source, path, [path])


def archive(source: OpenFiles, path: Path) -> Contents:
    """Reads a `.keras` file, which is a zip archive of the config and the weights."""
    opened = Archive(source, path)
    names = opened.zip.namelist()
    folder = next(n for n in names if n.rpartition("/")[2] == WEIGHTS).removesuffix(WEIGHTS)
    with opened.zip.open(folder + CONFIG) as config:
        description = Description(read_config(CONFIG, config), CONFIG)
    root = hdf5.opened(source, opened.seekable(folder + WEIGHTS))
    return keras_numbered.read(source, [root], description)
