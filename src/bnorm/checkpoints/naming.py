"""Finds the norms in a file by the names of its arrays, whatever its format."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import (
    BATCHES_TRACKED,
    CONVENTIONS,
    FLAX_TREES,
    ROLES,
    RUNNING_COUNT,
)
from bnorm.checkpoints.limits import Refusal
from bnorm.core.dtypes import Array

# What wrappers and training scripts put in front of a model's own names.
_WRAPPERS = ("module", "_orig_mod", "state_dict", "model_state_dict", "model_state")
_TREE = re.compile(rf"(^|[./])(?:{'|'.join(FLAX_TREES)})[./]")
# Keras 2 and Flax NNX end each name with one of these.
_ENDING = re.compile(r"(:0|[./](raw_)?value)$")
# An optimizer keeps trees with the names of the parameters, but not with their values.
_OPTIMIZER = re.compile(r"(^|[./])(opt_state|param_states)[./]")
_AFFINE = {name for convention in CONVENTIONS.values() for name in convention.names[:2]}
_UNMISTAKABLE = {"running_mean", "running_var", "moving_mean", "moving_variance"}

# A function that reads an array, and one such for each key in a file.
LazyArray = Callable[[], Array]
LazyArrays = Mapping[str, LazyArray]
# One layer's keys in the file, by their last part, such as "running_mean".
Keys = dict[str, str]


class FoundNorm(NamedTuple):
    name: str
    frameworks: list[str]
    """The frameworks whose conventions fit the arrays' names best. There are several in a tie."""
    arrays: dict[str, Array]
    """The norm's arrays, under their names in `BatchNorm.state_dict`."""
    settings: Mapping[str, Any] = {}
    """The settings, such as eps, that the file itself states."""
    is_complete: bool = False
    """Whether a weight or bias that `arrays` lacks is known to be absent from the model too."""
    undecided: Array | None = None
    """A vector of which the file does not say whether it is the weight or the bias."""


Norms = Mapping[str, FoundNorm]


def _groups(readers: LazyArrays, in_trees: bool) -> dict[str, Keys]:
    """The file's keys, grouped by layer. With `in_trees`, a Flax layer's `params` and `batch_stats`
    fall into one group."""
    groups: dict[str, Keys] = defaultdict(dict)
    for key in itertools.filterfalse(_OPTIMIZER.search, readers):
        path = _ENDING.sub("", _TREE.sub(r"\1", key, count=1) if in_trees else key)
        cut = max(path.rfind("."), path.rfind("/"))
        groups[path[: max(cut, 0)]][path[cut + 1 :]] = key
    return groups


def _best_frameworks(keys: Keys, in_trees: bool, framework: str | None) -> list[str]:
    """The frameworks whose names fit a layer's keys best. None fits without both statistics."""

    def fit(name: str) -> int:
        present = [leaf in keys for leaf in CONVENTIONS[name].names]
        return sum(present) + (in_trees and name == "flax") if all(present[2:]) else 0

    names = [framework] if framework else list(CONVENTIONS)
    best = max(map(fit, names))
    return [name for name in names if fit(name) == best > 0]


def _steps(key: str) -> tuple[str, ...]:
    """The parts of a key that name its layer, which are all but the last."""
    return tuple(re.split("[./]", _ENDING.sub("", key))[:-1])


class _OtherTrees:
    """Finds Flax layers' parameters where they are not in a `params` beside the `batch_stats`."""

    def __init__(self, groups: Mapping[str, Keys]) -> None:
        self._starts: set[tuple[str, ...]] = set()
        self._by_ending: dict[tuple[str, ...], dict[tuple[str, ...], Keys]] = defaultdict(dict)
        for keys in groups.values():
            steps = _steps(next(iter(keys.values())))[: limits.MAX_DEPTH]
            for cut in range(len(steps) + 1):
                self._starts.add(steps[:cut])
                if "mean" not in keys and _AFFINE & {*keys}:
                    self._by_ending[steps[cut:]][steps[:cut]] = keys

    def parameters(self, layer: str, mean: str) -> Keys:
        """The keys of the scale and bias that go with the key `mean`, or {} if none are found."""
        steps = _steps(mean)
        trees = [i for i, step in enumerate(steps) if step.startswith(FLAX_TREES[-1])]
        trees = trees or [i for i, step in enumerate(steps) if "stat" in step][::-1]
        if not trees:
            return {}
        *parents, tree = steps[: trees[0] + 1]
        fitting = self._by_ending.get(steps[trees[0] + 1 :], {})
        sibling = *parents, tree.replace(FLAX_TREES[-1], FLAX_TREES[0])
        if sibling[-1] != tree and sibling in self._starts:
            return fitting.get(sibling, {})
        usual = [keys for start, keys in fitting.items() if start[-1:] == FLAX_TREES[:1]]
        twins = usual or ([*fitting.values()] if tree == FLAX_TREES[-1] else [])
        if len(twins) > 1:
            raise Refusal(f"has {len(twins)} sets of parameters for {layer!r}; save one of them")
        return twins[0] if twins else {}


def _array(readers: LazyArrays, keys: Keys, leaves: list[str]) -> Array | None:
    """Reads the first of `leaves` that the layer has, or returns None if it has none of them."""
    for leaf in leaves:
        if leaf in keys:
            return readers[keys[leaf]]()
        # PyTorch's pruning splits an array into these two.
        if {f"{leaf}_orig", f"{leaf}_mask"} <= keys.keys():
            pruned: Array = readers[keys[f"{leaf}_orig"]]() * readers[keys[f"{leaf}_mask"]]()
            return pruned
    return None


def wrapper_of(layers: list[str], holders: Mapping[str, tuple[str, ...]]) -> str:
    """What the names of all these layers start with, but not the keys of the module they came from.

    `holders` has, for each layer in a pickle, the keys of the dicts around its module or its
    state_dict. Beyond those, only a usual wrapper can be told from a module's attribute.
    """
    levels = map(set, zip(*(holders.get(name, ()) for name in layers), strict=False))
    outer = [keys.pop() for keys in itertools.takewhile(lambda keys: len(keys) == 1, levels)]
    # A norm that was saved on its own has no other name than its key.
    if ".".join(outer) in layers and outer and outer[-1] not in (*_WRAPPERS, "model"):
        outer.pop()
    start = "".join(f"{key}." for key in outer)
    # A module that has other children beside `module` is no wrapper.
    inside = {f"{name}." for name in (*layers, *holders) if name and name.startswith(start)}
    while layers and (wrapper := layers[0][len(start) :].partition(".")[0]) in _WRAPPERS:
        if not all(name.startswith(f"{start}{wrapper}.") for name in inside):
            break
        start += f"{wrapper}."
    return start


def find(readers: LazyArrays, framework: str | None, notes: list[str]) -> Iterator[FoundNorm]:
    """Yields the norms among the keys, and reads only their arrays. A layer that resembles a norm
    but is left out adds to `notes`."""
    in_trees = any(FLAX_TREES[-1] in re.split("[./]", key) for key in readers)
    groups = _groups(readers, in_trees)
    other_trees = functools.cache(lambda: _OtherTrees(groups))
    for layer, keys in groups.items():
        frameworks = _best_frameworks(keys, in_trees, framework)
        if not framework and frameworks == ["tfjs"] and "count" in keys:
            notes.append(f"{layer!r} is left out: it is Keras's Normalization, and no batch norm")
            continue
        if not frameworks:
            if not framework and _UNMISTAKABLE & {*keys}:
                notes.append(f"{layer!r} is left out: it lacks its mean or its variance")
            continue
        candidates = [CONVENTIONS[name].names for name in frameworks]
        if len({names[2:] for names in candidates}) > 1:
            raise Refusal(
                f"gives {layer!r} the statistics of {' and of '.join(frameworks)}; "
                "pass framework= to choose"
            )
        if "flax" in frameworks and _AFFINE.isdisjoint(keys):
            keys = keys | other_trees().parameters(layer, keys["mean"])
        # A weight under another framework's name is still the weight.
        everyone = [*candidates, *(convention.names for convention in CONVENTIONS.values())]
        leaves = {role: [names[i] for names in everyone] for i, role in enumerate(ROLES)}
        leaves |= {
            BATCHES_TRACKED: [BATCHES_TRACKED],
            RUNNING_COUNT: [RUNNING_COUNT, "count"] if "tape" in frameworks else [RUNNING_COUNT],
        }
        arrays = {role: _array(readers, keys, own) for role, own in leaves.items()}
        yield FoundNorm(layer, frameworks, {role: a for role, a in arrays.items() if a is not None})
