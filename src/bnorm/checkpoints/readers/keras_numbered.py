"""The layout of `.keras` and `.weights.h5` files, in which a layer's arrays are only numbered."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from bnorm.checkpoints.conventions import LACKS, ROLES
from bnorm.checkpoints.naming import FoundNorm
from bnorm.checkpoints.readers import hdf5
from bnorm.checkpoints.readers.keras_config import Description, Layer, Misfit
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order
from bnorm.core.dtypes import Array

# With `renorm`, this many more arrays follow the usual ones.
_OF_RENORM = 3
_SAYS_NORM = re.compile(r"batch_?norm|(^|[\W_])bn\d*($|[\W_])", re.IGNORECASE)
# Other norms have such a name too, but not four vectors.
_NORM = re.compile(r"(^|[\W_])norm\d*($|[\W_])", re.IGNORECASE)
# Of Keras' own layers that this wrapper may hold, only the norm has three or four such vectors.
_WRAPPED = re.compile(r"/time_distributed(_\d+)?/layer$")
_OF_TRAINING = re.compile(r"(^|/)(\w*metrics|optimizer)(/|$)")


def usual_path(path: str) -> str:
    """Windows joins a path with backslashes, and TensorFlow up to 2.14 has its own name for a
    model's list of layers."""
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


class _Groups:
    """The layers in a file, each of which is known by its place: the path of its HDF5 group."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.datasets: dict[str, dict[int, Any]] = defaultdict(dict)
        self.names: dict[str, str] = {}
        """The layers' own names, which Keras stores since 3.6."""
        self.layers: set[str] = set()
        for path, node in (pair for root in roots for pair in hdf5.walk(root)):
            place, is_of_a_layer, leaf = f"/{usual_path(path)}".rpartition("/vars")
            if is_of_a_layer and not leaf:
                self.layers.add(place[1:])
                if "name" in node.attrs:
                    self.names[place[1:]] = hdf5.text(node.attrs["name"])
            elif leaf[1:].isdecimal() and hdf5.is_dataset(node):
                self.datasets[place[1:]][int(leaf[1:])] = node
        self.places = {own for place in self.layers for own in self._holders(place)}

    @staticmethod
    def _holders(place: str) -> Iterable[str]:
        return itertools.accumulate(place.split("/"), lambda outer, own: f"{outer}/{own}")

    def path_of(self, place: str) -> str:
        return "/".join(self.names[p] for p in self._holders(place) if p in self.names) or place

    def is_in_a_list(self, place: str) -> bool:
        """Whether the group is named after the layer's class, and not after an attribute."""
        holder = place.rpartition("/")[0]
        *_, outer, own = "", *holder.split("/")
        return own == "layers" or (bool(holder) and holder not in self.layers and outer != "layers")


def _is_a_norm(source: OpenFiles, groups: _Groups, place: str, datasets: Sequence[Any]) -> bool:
    """Whether a layer that no config describes is a batch norm. A custom layer may have the same
    vectors, so a class or name has to show it, unless the caller has named the framework."""
    shapes, count = {dataset.shape for dataset in datasets}, len(datasets)
    if len(shapes) != 1 or len(shapes.pop()) != 1 or not 2 <= count <= len(ROLES) + _OF_RENORM:
        return False
    own, is_in_a_list = place.rpartition("/")[2], groups.is_in_a_list(place)
    called = f"{own} {groups.names.get(place, '')}"
    is_called_one = _SAYS_NORM.search(called) or (count == len(ROLES) and _NORM.search(called))
    # Layer and group norms have two vectors too, and may be given a batch norm's name.
    if (is_in_a_list and _SAYS_NORM.search(own)) or (is_called_one and count > 2):
        return True
    if _OF_TRAINING.search(place) or not (is_called_one or count in (3, 4)):
        return False
    # A variance is positive throughout, which a metric's counts are not.
    if (source.framework or _WRAPPED.search(place)) and (hdf5.read(source, datasets[-1]) > 0).all():
        return True
    way_out = "" if source.framework else "; pass framework= with keras if it is one"
    name = groups.path_of(place)
    source.notes.append(f"{name!r} is left out: nothing shows it to be a norm{way_out}")
    return False


def _found(name: str, described: Layer | None, arrays: list[Array]) -> FoundNorm:
    """Gives the arrays their roles. Without a config, the first of three stays undecided."""
    count = len(arrays) - _OF_RENORM * (len(arrays) > len(ROLES))
    found = FoundNorm(name, ["keras"], {}, described.settings if described else {}, True)
    if not described and count == 3:
        statistics = dict(zip(ROLES[2:], arrays[1:], strict=False))
        return found._replace(arrays=statistics, undecided=arrays[0])
    has = (described.config.get(key, True) if described else count > 2 for key in LACKS)
    roles = [*itertools.compress(ROLES, [*has, True, True])]
    if len(roles) != count:
        raise Misfit(f"is damaged: {name[:100]!r} has {count} of {len(roles)} arrays")
    return found._replace(arrays=dict(zip(roles, arrays, strict=False)))


def read(source: OpenFiles, roots: Iterable[Any], description: Description) -> Contents:
    """`roots` are the shards of one file."""
    groups = _Groups(roots)
    by_place, described = description.by_place(groups.places), dict[str, Layer]()
    for place in groups.datasets:
        own = by_place.get(place)
        if own and groups.names.get(place, own.own_name) == own.own_name:
            described[place] = own
        elif place in groups.names:
            own, is_reached = description.by_path(groups.path_of(place))
            if own and is_reached and own.own_name == groups.names[place]:
                described[place] = own
    outermost = (place for place in groups.datasets if place.rpartition("/")[0] == "layers")
    description.check(described.values(), all(place in described for place in outermost))

    norms, last = {}, len(description.ranks)
    ranks = {place: description.ranks.get(own, last) for place, own in described.items()}
    for place in sorted(in_natural_order(groups.datasets), key=lambda p: ranks.get(p, last)):
        own = described.get(place)
        datasets = [node for _, node in sorted(groups.datasets[place].items())]
        if own and own.is_no_norm:
            continue
        norm = own if own and own.is_norm else None
        if norm or _is_a_norm(source, groups, place, datasets):
            arrays = [hdf5.read(source, dataset) for dataset in datasets]
            norms[place] = _found(own.name if own else groups.path_of(place), norm, arrays)
    uses = Counter(norm.name for norm in norms.values())
    return Contents(
        norms=[norm._replace(name=p) if uses[norm.name] > 1 else norm for p, norm in norms.items()]
    )
