"""Finding the norms among a file's names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bnorm.checkpoints.conventions import CONVENTIONS, COUNT, COUNTER, FLAX_TREES, ROLES
from bnorm.core.dtypes import Array

# What wrappers and training scripts put in front of a model's own names.
_WRAPPERS = ("module", "_orig_mod", "state_dict", "model_state_dict", "model_state", "model")
_TREE = re.compile(rf"(^|[./])(?:{'|'.join(FLAX_TREES)})[./]")

Readers = Mapping[str, Callable[[], Array]]


class Found(NamedTuple):
    name: str
    frameworks: list[str]
    """Those that the names fit equally well."""
    arrays: dict[str, Array]
    """By the names of `BatchNorm.state_dict`."""
    settings: Mapping[str, Any] = {}
    """What the file itself says."""


def _groups(readers: Readers, in_trees: bool) -> dict[str, dict[str, str]]:
    """Each layer's keys, by their last part."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in readers:
        path = _TREE.sub(r"\1", key, count=1) if in_trees else key
        cut = max(path.rfind("."), path.rfind("/"))
        groups[path[: max(cut, 0)]][path[cut + 1 :].removesuffix(":0")] = key
    return groups


def _fitting(keys: Mapping[str, str], in_trees: bool, framework: str | None) -> list[str]:
    def fit(name: str) -> int:
        present = [leaf in keys for leaf in CONVENTIONS[name].names]
        return (sum(present) + (in_trees and name == "flax")) * all(present[2:])

    names = [framework] if framework else list(CONVENTIONS)
    best = max(map(fit, names))
    return [name for name in names if fit(name) == best > 0]


def unwrapped(names: list[str]) -> list[str]:
    """Without the wrappers that all of them share."""
    while names and (wrapper := names[0].partition(".")[0]) in _WRAPPERS:
        if not all(name.partition(".")[0] == wrapper for name in names):
            break
        names = [name.partition(".")[2] for name in names]
    return names


def find(readers: Readers, framework: str | None) -> Iterator[Found]:
    in_trees = any(FLAX_TREES[-1] in re.split("[./]", key) for key in readers)
    for layer, keys in _groups(readers, in_trees).items():
        if not (frameworks := _fitting(keys, in_trees, framework)):
            continue
        candidates = [CONVENTIONS[name].names for name in frameworks]
        if len({names[2:] for names in candidates}) > 1:
            raise ValueError(
                f"{layer!r} has the statistics of {' and of '.join(frameworks)}; "
                "pass framework= to choose"
            )
        # A weight under another framework's name is still the weight.
        everyone = [*candidates, *(convention.names for convention in CONVENTIONS.values())]
        leaves = {role: [names[i] for names in everyone] for i, role in enumerate(ROLES)}
        leaves |= {COUNTER: [COUNTER], COUNT: [COUNT, "count"][: 1 + ("tape" in frameworks)]}
        chosen = {role: next((n for n in own if n in keys), None) for role, own in leaves.items()}
        yield Found(layer, frameworks, {r: readers[keys[n]]() for r, n in chosen.items() if n})
