"""Reads Keras' files. Keras 3 only numbers a layer's arrays; the older format names them."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import LACKS, ROLES
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import FoundNorm
from bnorm.checkpoints.readers import hdf5, keras_config
from bnorm.checkpoints.readers.archives import Archive
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order
from bnorm.core.dtypes import Array
from bnorm.utilities.wording import some_of

WEIGHTS, CONFIG = "model.weights.h5", "config.json"
# With `renorm`, this many more arrays follow the usual ones.
_OF_RENORM = 3
_SAYS_NORM = re.compile(r"batch_?norm|(^|[\W_])bn\d*($|[\W_])", re.IGNORECASE)
_SHARD = re.compile(r".*_\d{5}\.weights\.h5")


def _looks_like_a_norm(place: str, name: str, datasets: Sequence[Any]) -> bool:
    """Whether a layer that no config describes seems to be a batch norm, by its vectors and name.
    Layer and group norms also have two vectors, but no other layer of Keras' has more."""
    shapes = {dataset.shape for dataset in datasets}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        return False
    *_, holder, own = "", *place.split("/")
    # In a list of layers, a group is called after the layer's class.
    said = own if holder == "layers" else f"{own} {name}"
    is_said = bool(_SAYS_NORM.search(said)) and 2 <= len(datasets) <= len(ROLES) + _OF_RENORM
    return is_said or len(datasets) in (3, 4)


def _lacks_by_its_values(vector: Array) -> str | None:
    """Guesses from the first of a norm's three arrays whether it lacks its "scale" or its "center".

    A scale starts at 1 and stays positive. A centre starts at 0, and goes both ways. The result is
    None if the values look like neither.
    """
    values = vector.astype(float)
    if not values.any() or np.mean(values < 0) >= 0.25:
        return "scale"
    return "center" if values.min() > 0 and 0.5 <= np.median(values) <= 2 else None


def _what_each_lacks(source: OpenFiles, first_arrays: dict[str, Array]) -> dict[str, str]:
    """Says of each norm with three arrays whether it lacks its "scale" or its "center". One whose
    values are unclear follows the others if those all agree, and is otherwise left out."""
    if source.lacks:
        return dict.fromkeys(first_arrays, source.lacks)
    verdicts = {name: _lacks_by_its_values(array) for name, array in first_arrays.items()}
    reached = {*verdicts.values()} - {None}
    usual = reached.pop() if len(reached) == 1 else None
    by_verdict = defaultdict(list)
    for name, verdict in verdicts.items():
        by_verdict[verdict or usual].append(name)
    for lacks, names in by_verdict.items():
        left_out = "it is left out; pass lacks= with scale or center, or open the .keras file"
        source.notes.append(
            f"the file does not say whether {some_of(map(repr, names), 1)} lacks its scale or its "
            f"center: {f'taking it to be the {lacks}, by the values' if lacks else left_out}"
        )
    return {name: lacks for lacks, names in by_verdict.items() if lacks for name in names}


class _Numbered(NamedTuple):
    """A norm in a file of Keras 3."""

    name: str
    place: str
    configured: keras_config.Configured | None
    arrays: list[Array]

    @property
    def count_of_arrays(self) -> int:
        """The number of arrays, without those of `renorm`."""
        return len(self.arrays) - _OF_RENORM * (len(self.arrays) > len(ROLES))

    def found(self, lacks: str | None) -> FoundNorm:
        """Gives the arrays their roles. `lacks` decides for three arrays if there is no config."""
        own, count = self.configured, self.count_of_arrays
        has = (own.config[key] if own else count > 2 and key != lacks for key in LACKS)
        roles = [*itertools.compress(ROLES, [*has, True, True])]
        if len(roles) != count:
            raise Refusal(f"is damaged: {self.name[:100]!r} has {count} of {len(roles)} arrays")
        arrays = dict(zip(roles, self.arrays, strict=False))
        return FoundNorm(
            self.name, ["keras"], arrays, own.settings if own else {}, is_complete=True
        )


def _read_numbered(source: OpenFiles, roots: Iterable[Any], model: Any) -> Contents:
    """Reads Keras 3's format. `roots` are the shards of one file, and `model` is any config."""
    numbered: dict[str, dict[int, Any]] = defaultdict(dict)
    names: dict[str, str] = {}
    for path, node in (pair for root in roots for pair in hdf5.walk(root)):
        place, _, leaf = f"/{path}".rpartition("/vars")
        if not leaf and "name" in node.attrs:
            names[place[1:]] = hdf5.text(node.attrs["name"])
        elif leaf[1:].isdecimal() and hdf5.is_dataset(node):
            numbered[place[1:]][int(leaf[1:])] = node

    def path_of(place: str) -> str:
        parts = place.split("/")
        holders = ("/".join(parts[: n + 1]) for n in range(len(parts)))
        return "/".join(names[holder] for holder in holders if holder in names) or place

    configured, norms = keras_config.Norms(model), []
    ranks = {norm.place: rank for rank, norm in enumerate(configured.listed)}
    for place in in_natural_order(numbered):
        datasets = [node for _, node in sorted(numbered[place].items())]
        own = configured.by_place.get(place)
        if own is None or names.get(place, own.names[-1]) != own.names[-1]:
            own = configured.by_path(path_of(place))
        if own or _looks_like_a_norm(place, names.get(place, ""), datasets):
            arrays = [hdf5.read(source, dataset) for dataset in datasets]
            norms.append(_Numbered(own.name if own else path_of(place), place, own, arrays))
    norms.sort(key=lambda norm: ranks[norm.configured.place] if norm.configured else len(ranks))

    uses = Counter(norm.name for norm in norms)
    norms = [norm._replace(name=norm.place) if uses[norm.name] > 1 else norm for norm in norms]
    unclear = {n.name: n.arrays[0] for n in norms if not n.configured and n.count_of_arrays == 3}
    lacks = _what_each_lacks(source, unclear)
    clear = (norm for norm in norms if norm.name in lacks or norm.name not in unclear)
    return Contents(norms=[norm.found(lacks.get(norm.name)) for norm in clear])


def _read_named(source: OpenFiles, root: Any) -> Contents:
    """Reads the format of Keras 2, or any other HDF5 file whose arrays have a framework's names."""
    stored = root.attrs.get("model_config")
    configured = keras_config.Norms(stored and limits.parse_json(hdf5.text(stored)))
    datasets = {
        path.removeprefix("model_weights/"): node
        for path, node in hdf5.walk(root)
        if hdf5.is_dataset(node) and not path.startswith("optimizer_weights/")
    }
    paths = in_natural_order({path.rpartition("/")[0] for path in datasets})
    on_top = {norm.name: norm for norm in configured.listed if len(norm.names) == 1}
    norms = {p: on_top.get(p.partition("/")[0]) or configured.by_path(p) for p in paths}
    # A layer's group holds its weights under their own paths, which repeat its name.
    short = {path: own.name if own else _without_repeats(path) for path, own in norms.items()}
    uses = Counter(short.values())
    names = {path: name if uses[name] == 1 else path for path, name in short.items()}
    ranks = {norm.name: rank for rank, norm in enumerate(configured.listed)}
    readers = {}
    for path in sorted(
        in_natural_order(datasets), key=lambda p: ranks.get(short[p.rpartition("/")[0]], 0)
    ):
        layer, slash, leaf = path.rpartition("/")
        readers[f"{names[layer]}{slash}{leaf}"] = partial(hdf5.read, source, datasets[path])
    return Contents(readers, settings={names[p]: own.settings for p, own in norms.items() if own})


def _without_repeats(path: str) -> str:
    parts = path.split("/")
    for length in range(len(parts) // 2, 0, -1):
        if parts[:length] == parts[-length:]:
            return "/".join(parts[:length])
        if parts[:length] == parts[length : 2 * length]:
            return "/".join(parts[length:])
    return path


def read_hdf5(source: OpenFiles, paths: Sequence[Path]) -> Contents:
    """Reads the HDF5 files that together hold one model's weights, in either format. A folder that
    Keras has saved has the config beside its weights."""
    model, beside = None, paths[0].with_name(CONFIG)
    if paths[0].name == WEIGHTS and beside.is_file():
        model = limits.read_json(source.open(beside))
    roots = [hdf5.opened(source, source.open(path)) for path in paths]
    if any(name in ("vars", "layers") for name in roots[0]) and "layer_names" not in roots[0].attrs:
        return _read_numbered(source, roots, model)
    return _read_named(source, roots[0])


def weights(source: OpenFiles, path: Path) -> Contents:
    if _SHARD.fullmatch(path.name):
        source.notes.append("this is only one shard; open the .weights.json beside it for all")
    return read_hdf5(source, [path])


def archive(source: OpenFiles, path: Path) -> Contents:
    """Reads a `.keras` file, which is a zip archive of the config and the weights."""
    opened = Archive(source, path)
    names = opened.zip.namelist()
    folder = next(n for n in names if n.rpartition("/")[2] == WEIGHTS).removesuffix(WEIGHTS)
    with opened.zip.open(folder + CONFIG) as config:
        model = limits.read_json(config)
    return _read_numbered(source, [hdf5.opened(source, opened.seekable(folder + WEIGHTS))], model)
