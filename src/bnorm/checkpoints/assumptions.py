"""What a file may leave unsaid: eps, the axis, and whether a vector is a weight or a bias.

Each is taken only where the choice is certain or does not matter. Otherwise the caller is asked.
"""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import health
from bnorm.checkpoints.conventions import CONVENTIONS, LACKS
from bnorm.checkpoints.naming import Norms
from bnorm.core.dtypes import Array, Shape
from bnorm.utilities.wording import some_of

_SMALL_EPS, _LARGE_EPS = CONVENTIONS["pytorch"].eps, CONVENTIONS["keras"].eps
# The choice between those two matters if it scales a channel by more than this.
_HARMLESS_FACTOR = 1.01
# An image has at most red, green, blue and alpha.
_MOST_COLOURS = 4


def by_layer(option: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """The value that the caller gives each layer. A mapping has names, or patterns with `*`. A name
    goes before a pattern, and an earlier pattern before a later one."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    values: dict[str, Any] = {}
    for key, value in given.items():
        meant = [key] if key in names else [n for n in names if fnmatch.fnmatchcase(n, str(key))]
        if not meant:
            raise ValueError(f"{option} names {key!r}, which is none of the file's norms")
        for name in meant:
            if name == key or name not in values:
                values[name] = value
    return values


def _effect_of_eps(layer: BatchNorm) -> float:
    """The largest factor by which the choice of eps scales a channel that is not dead."""
    own = health.vectors(layer)
    var = own["var"][(own["var"] >= 0) & (np.abs(own.get("weight", 1)) >= health.DEAD_WEIGHT)]
    return float(np.sqrt(1 + (_LARGE_EPS - _SMALL_EPS) / (var.min(initial=np.inf) + _SMALL_EPS)))


def check_eps(path: object, assumed: Mapping[str, BatchNorm], others_have_one: bool) -> None:
    """Asks for eps if it matters in any of the layers for which it is `assumed`."""
    effects = {name: _effect_of_eps(layer) for name, layer in assumed.items()}
    if moved := [name for name, effect in effects.items() if effect > _HARMLESS_FACTOR]:
        form = ", in a dict by layer so that the others keep theirs" * others_have_one
        raise ValueError(
            f"{path} records no eps for {some_of(map(repr, moved), 1)}, where {_SMALL_EPS:g} "
            f"scales a channel up to {max(effects.values()):.3g} times as much as {_LARGE_EPS:g}; "
            f"pass eps= with the value that the model was built with{form} "
            "(PyTorch and Flax default to 1e-5, and Keras to 1e-3)"
        )


def _lacks_by_its_values(vector: Array) -> str | None:
    values = vector.astype(float)
    if not values.any() or np.mean(values < 0) >= 0.25:
        return "scale"
    return "center" if (np.abs(values - 1) <= 0.5).all() else None


def what_all_lack(vectors: Iterable[Array], others_have_scales: bool) -> str | None:
    """Whether the norms with these undecided vectors all lack their "scale" or all their "center".

    A scale starts at 1, and a center starts at 0 and goes both ways. Training can make either look
    like the other, and a file can have both kinds, so a single vector in doubt gives None. Some
    networks start a part of their scales at 0, so centers are only certain if no norm has a scale.
    """
    verdicts = {*map(_lacks_by_its_values, vectors)}
    is_certain = verdicts == {"center"} or (verdicts == {"scale"} and not others_have_scales)
    return verdicts.pop() if is_certain else None


def with_roles(
    path: object, norms: Norms, wanted: Norms, lacks: Any, notes: list[str], asks: bool
) -> Norms:
    """The `wanted` ones of a file's norms, with each undecided vector as a weight or a bias."""
    given = by_layer("lacks", lacks, norms)
    if wrong := [value for value in given.values() if value not in LACKS]:
        raise ValueError(f"lacks is {wrong[0]!r}, but must be {' or '.join(map(repr, LACKS))}")
    vectors = {name: own.undecided for name, own in norms.items() if own.undecided is not None}
    in_doubt = [vector for name, vector in vectors.items() if name not in given]
    has_scales = any("weight" in own.arrays for own in norms.values())
    verdict = what_all_lack(in_doubt, has_scales or "center" in given.values())
    if unsaid := [name for name in wanted if name in vectors and name not in given]:
        which = some_of(map(repr, unsaid), 1)
        doubt = f"does not say whether {which} lacks its scale or its center"
        way_out = "pass lacks= with scale or center, for each layer if they differ"
        if asks and not verdict:
            raise ValueError(f"{path} {doubt}; {way_out}, or open the .keras file")
        taken = f"taking it to be the {verdict}, by the values"
        notes.append(f"the file {doubt}: {taken if verdict else f'to see that vector, {way_out}'}")
    decided = dict(wanted)
    for name in vectors.keys() & wanted:
        if lacking := given.get(name, verdict):
            vector = {"bias" if lacking == "scale" else "weight": vectors[name]}
            decided[name] = wanted[name]._replace(arrays=wanted[name].arrays | vector)
    return decided


def fitting_axis(shapes: Mapping[Any, Shape], channels: int | None = None) -> int | None:
    """The one of the axes 1 and -1 that has a layer's `channels` in all of these arrays, or without
    a layer as few entries as an image has colours. Below rank 3 there is no choice, which gives
    None. The keys are what an error calls the arrays."""
    shapes = {source: shape for source, shape in shapes.items() if len(shape) >= 3}
    if not shapes:
        return None
    sizes = range(_MOST_COLOURS + 1) if channels is None else [channels]
    fitting = [a for a in (1, -1) if all(shape[a] in sizes for shape in shapes.values())]
    if len(fitting) == 1:
        return fitting[0]
    source, shape = next(iter(shapes.items()))
    doubt = "so its channels may come first or last"
    if channels is not None:
        where = "both of the axes 1 and -1" if fitting else "neither of the axes 1 and -1"
        doubt = f"with the layer's {channels} channels on {where}"
    raise ValueError(
        f"{source} has shape {shape}, {doubt}; pass axis= with 1 for channels first, "
        "or -1 for channels last"
    )
