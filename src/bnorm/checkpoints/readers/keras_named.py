"""The layout of Keras 1 and 2 and of TensorFlow.js, in which each array has a name."""

import re
from collections import Counter, defaultdict

from bnorm.checkpoints.conventions import CONVENTIONS
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import LazyArray, LazyArrays
from bnorm.checkpoints.readers.keras_config import Description
from bnorm.checkpoints.readers.source import Contents, OpenFiles

_NAMES = CONVENTIONS["keras"].names
# Keras 1 joins these to the layer's name with an underscore.
_OF_KERAS_1 = dict(zip(("gamma", "beta", "running_mean", "running_std"), _NAMES, strict=True))
_ENDING_OF_KERAS_1 = re.compile(rf"_({'|'.join(_OF_KERAS_1)})(_\d+)?(:0)?$")


def _by_layer(readers: LazyArrays, is_of_keras_1: bool) -> dict[str, dict[str, LazyArray]]:
    """The arrays of each layer, under the names that they have since Keras 2."""
    layers: dict[str, dict[str, LazyArray]] = defaultdict(dict)
    for key, reader in readers.items():
        if is_of_keras_1 and (ending := _ENDING_OF_KERAS_1.search(key)):
            key = f"{key[: ending.start()]}/{_OF_KERAS_1[ending[1]]}"
        path, _, leaf = key.rpartition("/")
        layers[path][leaf.removesuffix(":0")] = reader
    return layers


def _without_repeats(path: str) -> str:
    """A layer's group holds its weights under their own paths, which repeat its name."""
    parts = path.split("/")
    for length in range(len(parts) // 2, 0, -1):
        if parts[:length] == parts[-length:]:
            return "/".join(parts[:length])
        if parts[:length] == parts[length : 2 * length]:
            return "/".join(parts[length:])
    return path


def read(
    source: OpenFiles, readers: LazyArrays, description: Description, is_by_keras: bool
) -> Contents:
    """Names the arrays after their layers, and passes over those that cannot be a norm's.

    In a file that Keras wrote, a norm's arrays have Keras' names. Any other may have any names.
    """
    is_of_keras_1 = any("_running_std" in key for key in readers)
    layers = _by_layer(readers, is_of_keras_1)
    matches = {path: description.by_path(path) for path in layers}
    described = {path: own for path, (own, is_reached) in matches.items() if own and is_reached}
    description.check(described.values(), all(own for own, _ in matches.values()))
    if is_of_keras_1 and description.predates_variances:
        raise Refusal(
            "is from Keras before 1.0.7, whose running_std is no variance; "
            "read its arrays with h5py, and give a BatchNorm the squares of those"
        )
    if is_of_keras_1 and not description.model:
        source.notes.append("taking running_std for the variance, as it is since Keras 1.0.7")
    statistics = CONVENTIONS[source.framework or "keras"].names[2:]
    if is_by_keras or description.model:
        layers = {path: own for path, own in layers.items() if own.keys() & statistics}
    for path, own in described.items():
        # In the modes 1 and 2 of Keras 1, a layer never uses its running statistics.
        if path in layers and (own.is_no_norm or own.config.get("mode") in (1, 2)):
            del layers[path]
            source.notes.append(f"{own.name!r} is left out: by its config it is no batch norm")

    short = {p: described[p].name if p in described else _without_repeats(p) for p in layers}
    uses = Counter(short.values())
    ranks = {path: description.ranks.get(own, 0) for path, own in described.items()}
    renamed, settings = dict[str, LazyArray](), {}
    for path in sorted(layers, key=lambda path: ranks.get(path, 0)):
        name = short[path] if uses[short[path]] == 1 else path
        renamed |= {f"{name}{'/' * bool(name)}{leaf}": own for leaf, own in layers[path].items()}
        # Of two paths that lead to one layer, a numbered one may be that of another layer.
        if path in described and name.endswith(described[path].own_name):
            settings[name] = described[path].settings
    return Contents(renamed, settings=settings)
