"""The layers in a Keras model's config, which Keras' own files and TensorFlow.js's hold as JSON."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import flipped_momentum
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.source import in_natural_order
from bnorm.core import checks

# A subclass has a class name of its own, so a norm is also told by these keys in its config.
_KEYS = {"axis", "momentum", "epsilon", "center", "scale"}
# Keras and TensorFlow end a name in this way to tell it from another.
_NUMBER = re.compile(r"_\d+$")


class Misfit(Refusal):
    """A config does not describe the weights that it is read with."""


def _is_layer(value: Any) -> bool:
    config = value.get("config") if isinstance(value, dict) else None
    return isinstance(config, dict | list) and isinstance(value.get("class_name"), str)


def _in_snake_case(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()


class Layer:
    """A layer or a model, as a config describes it.

    Attributes:
        kind: The name of its class, in snake case.
        names: The names of the nested models that hold it, and then its own.
        single: The layers that it holds one by one, by their attributes.
        listed: The layers that it holds in lists, by attribute and kind, as in "layers/dense".
        below: The layers inside it at any depth, by their own names. A name that stands for layers
            with different configs has None.
    """

    def __init__(self, stated: Any, outer: tuple[str, ...] | None, every: list["Layer"]) -> None:
        """`outer` is None for the outermost model. The layer and all inside it join `every`."""
        config = stated["config"]
        # An early sequential model's config is only its list of layers.
        self.config: dict[str, Any] = config if isinstance(config, dict) else {"layers": config}
        self.kind = _in_snake_case(stated["class_name"].rpartition(">")[2])
        self.own_name = str(self.config.get("name") or stated.get("name") or self.kind)
        self.names = () if outer is None else (*outer, self.own_name)
        self.name = "/".join(self.names)
        self.is_norm = self.kind == "batch_normalization" or self.config.keys() >= _KEYS
        limits.check("levels of nesting", len(self.names), limits.MAX_DEPTH)
        every.append(self)

        self.single: dict[str, Layer] = {}
        self.listed: dict[str, list[Layer]] = defaultdict(list)
        self.below: dict[str, Layer | None] = {}
        children = {}
        for key, value in () if self.is_norm else self.config.items():
            for inner in filter(_is_layer, value if isinstance(value, list) else [value]):
                child = Layer(inner, self.names, every)
                children[child.own_name] = child
                if isinstance(value, list):
                    self.listed[f"{key}/{child.kind}"].append(child)
                else:
                    self.single[key] = child
                for name, layer in child.below.items():
                    other = self.below.setdefault(name, layer)
                    is_same = other is layer or (other and layer and other.config == layer.config)
                    if not is_same:
                        self.below[name] = None
        self.below |= children

    def check_settings(self) -> None:
        checks.eps(self.config.get("epsilon", 0))
        checks.momentum(self.config.get("momentum", 0))
        checks.integers("axis", self.config.get("axis", 0))

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that a norm's config states."""
        axis, momentum = self.config.get("axis"), self.config.get("momentum")
        stated = {
            "eps": self.config.get("epsilon"),
            "axis": (axis[0] if len(axis) == 1 else tuple(axis)) if type(axis) is list else axis,
            "momentum": None if momentum is None else flipped_momentum(momentum),
        }
        return {option: value for option, value in stated.items() if value is not None}

    @property
    def identity(self) -> tuple[Any, ...]:
        """What all descriptions of a shared layer have in common, though two layers may too."""
        return self.kind, self.own_name, *(self.settings.items() if self.is_norm else ())

    @property
    def is_no_norm(self) -> bool:
        """Whether the config rules out that the layer's own arrays are a norm's. It cannot for a
        class that is called a batch norm, whose config may leave out what it has inherited."""
        return not self.is_norm and not re.search("batch_?norm", self.kind)


class Description:
    """A model's config, with the two ways in which the names in a file lead to its layers.

    Attributes:
        model: None if the JSON is no model's config.
        ranks: Each norm's position in the config.
        predates_variances: Whether it is of Keras before 1.0.7, which kept a standard
            deviation, wrote a config only beside the weights, and until 1.0.5 stated no version.
    """

    def __init__(self, stated: Any, name: str = "config", *, may_be_anothers: bool = False) -> None:
        """`name` is what a refusal calls the config. `may_be_anothers` is for one that only lies
        beside the weights."""
        for key in ("modelTopology", "model_config"):  # TensorFlow.js wraps the config in these.
            stated = stated.get(key, stated) if isinstance(stated, dict) else stated
        every: list[Layer] = []
        self.model = Layer(stated, None, every) if _is_layer(stated) else None
        self.ranks = {norm: rank for rank, norm in enumerate(own for own in every if own.is_norm)}
        for norm in self.ranks:
            try:
                norm.check_settings()
            except (TypeError, ValueError) as error:
                raise Refusal(f"comes with a {name} in whose layer {norm.name!r} {error}") from None
        self._may_be_anothers = may_be_anothers
        version = str(stated.get("keras_version", "1.0.0")) if self.model else ""
        self.predates_variances = may_be_anothers and bool(re.fullmatch(r"1\.0\.[0-6]", version))
        # A layer that two models share is described in both, but stored only in the first.
        self._firsts = {*{layer.identity: layer for layer in reversed(every)}.values()}
        self._most_parts = 1 + max((layer.own_name.count("/") for layer in every), default=0)

    def check(self, found: Iterable[Layer | None], covers_the_file: bool) -> None:
        """Raises `Misfit` if the config is another model's. `found` are the layers that the file
        has weights for, and `covers_the_file` is whether the config has all its outermost ones."""
        lacking = (self._firsts & self.ranks.keys()).difference(found)
        if self._may_be_anothers and (lacking or not covers_the_file):
            raise Misfit("has other layers than its config")

    def by_path(self, path: str) -> tuple[Layer | None, bool]:
        """The innermost layer on a path of layers' names, and whether the arrays there are its own.

        Some writers leave enclosing models out of a path, some repeat them, and TensorFlow 1 may
        number a name inside a layer. A name may have slashes of its own.
        """
        at, parts, start, is_reached = self.model, path.split("/"), 0, False
        limits.check("levels of nesting", len(parts), limits.MAX_DEPTH)
        while at and start < len(parts):
            stops = range(min(start + self._most_parts, len(parts)), start, -1)
            names = {"/".join(parts[start:stop]): stop for stop in stops}
            if at is not self.model:
                names |= {_NUMBER.sub("", name): stop for name, stop in names.items()}
            name = next((n for n in names if n in at.below or n == at.own_name), "")
            at = at.below.get(name) or at
            is_reached, start = name == at.own_name, names.get(name, start + 1)
        if at is None or at is self.model:
            return None, False
        # Keras 2 names the weights inside a wrapper, such as TimeDistributed, after the wrapper.
        while is_reached and "layer" in at.single:
            at = at.single["layer"]
        return at, at.is_norm or (is_reached and not at.listed)

    def by_place(self, places: Iterable[str]) -> dict[str, Layer]:
        """The layers at these HDF5 groups of a `.keras` file.

        A single layer's group is named after its attribute. One in a list is named after its class
        and numbered.
        """
        stored = defaultdict(list)
        for place in in_natural_order(places):
            stored[_NUMBER.sub("", place)].append(place)
        found, pending = {}, [("", self.model)] if self.model else []
        for place, layer in pending:
            found[place] = layer
            pending += ((f"{place}/{key}".lstrip("/"), own) for key, own in layer.single.items())
            for key, alike in layer.listed.items():
                stem = f"{place}/{key}".lstrip("/")
                pending += self._paired(stem, stored[stem], alike)
        return found

    def _paired(self, stem: str, groups: list[str], alike: list[Layer]) -> list[tuple[str, Layer]]:
        """The layers of one class in a list, with their groups, or [] if those cannot be told.

        Where a shared layer is not stored again, only some versions of Keras skip its number.
        """
        for stored in (alike, firsts := [own for own in alike if own in self._firsts]):
            if len(stored) == len(groups):
                return [*zip(groups, stored, strict=True)]
        numbered = [stem, *(f"{stem}_{number}" for number in range(1, len(alike)))]
        has_gaps = groups != numbered[: len(groups)]
        return [*zip(numbered, alike, strict=True)] if has_gaps or firsts == alike else []
