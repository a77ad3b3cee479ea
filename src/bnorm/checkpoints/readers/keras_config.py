"""The norms in a Keras model's config, which Keras' own files and TensorFlow.js's hold as JSON."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import flipped_momentum

# A norm is told by these keys in its config, since a subclass has a class name of its own.
_KEYS = {"axis", "momentum", "epsilon", "center", "scale"}


class Configured(NamedTuple):
    """A norm as a model's config describes it."""

    names: tuple[str, ...]
    """The names of the nested models that hold the norm, and then its own."""
    place: str
    """The path of the norm's HDF5 group in a file of Keras 3."""
    config: dict[str, Any]

    @property
    def name(self) -> str:
        return "/".join(self.names)

    @property
    def settings(self) -> dict[str, Any]:
        axis = self.config["axis"]
        axis = (axis[0] if len(axis) == 1 else tuple(axis)) if isinstance(axis, list) else axis
        momentum = flipped_momentum(self.config["momentum"])
        return {"eps": self.config["epsilon"], "axis": axis, "momentum": momentum}


def _is_layer(value: Any) -> bool:
    config = value.get("config") if isinstance(value, dict) else None
    return isinstance(config, dict | list) and isinstance(value.get("class_name"), str)


def _in_snake_case(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()


def _norms_within(config: Any, names: tuple[str, ...], place: str) -> Iterator[Configured]:
    """Yields the norms in a config, at any depth. Keras 3 stores a layer in a list under the name
    of its class, and a single layer under that of its attribute, which gives each its `place`."""
    limits.check("levels of nesting", len(names), limits.MAX_DEPTH)
    # An early sequential model's config is only its list of layers.
    for key, value in (config if isinstance(config, dict) else {"layers": config}).items():
        classes: Counter[str] = Counter()
        for layer in filter(_is_layer, value if isinstance(value, list) else [value]):
            own, kind = layer["config"], _in_snake_case(layer["class_name"].rpartition(">")[2])
            numbered = f"/{kind}_{classes[kind]}" if classes[kind] else f"/{kind}"
            classes[kind] += 1
            name = own.get("name") if isinstance(own, dict) else layer.get("name")
            found = (*names, str(name)), f"{place}/{key}{numbered * isinstance(value, list)}"
            if isinstance(own, dict) and own.keys() >= _KEYS:
                yield Configured(found[0], found[1].lstrip("/"), own)
            else:
                yield from _norms_within(own, *found)


class Norms:
    """The norms in a model's config, in its order. There are none if `model` is no such config."""

    def __init__(self, model: Any) -> None:
        self.listed = [*_norms_within(model["config"], (), "")] if _is_layer(model) else []
        self.by_place = {norm.place: norm for norm in self.listed}
        self._by_word = defaultdict(list)
        for norm in self.listed:
            self._by_word[norm.names[-1].rpartition("/")[2]].append(norm)

    def by_path(self, path: str) -> Configured | None:
        """The norm whose weights' names start with `path`, or None if that is unknown or ambiguous.
        Some writers leave the enclosing models out of a path, and some repeat them."""

        def fit(norm: Configured) -> int:
            return sum(f"/{name}/" in f"/{path}/" for name in norm.names) * 2 - len(norm.names)

        alike = self._by_word.get(path.rpartition("/")[2], [])
        alike = [norm for norm in alike if f"/{path}".endswith(f"/{norm.names[-1]}")]
        best = [norm for norm in alike if fit(norm) == max(map(fit, alike))]
        return best[0] if best and all(n.config == best[0].config for n in best) else None
