"""What Hugging Face and timm put around a model's weights: an index of shards, and a config."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.source import (
    Contents,
    OpenFiles,
    in_natural_order,
    named_file,
    read_config,
)
from bnorm.core.dtypes import Array

# How the names of Hugging Face's files of weights start.
_WEIGHTS = re.compile(r"model[.-]|(pytorch|diffusion_pytorch|flax|tf)_model")
_CONFIG = "config.json"
# The keys of a config that hold the arguments of its model, in timm's and in KerasHub's.
_ARGUMENTS = ("model_args", "config")
_KEYS = {
    "eps": re.compile(r"(batch_?norm|bn)_eps(ilon)?"),
    "momentum": re.compile(r"(batch_?norm|bn)_momentum"),
}
# The norms in this part of a model do not take the config's settings.
_HEAD = "segmentation_head"


def shards(index: Path, places: dict[str, str], read: Callable[[Path], Contents]) -> Contents:
    """The arrays of a sharded model, where `places` maps each to its shard. Only the shards that
    hold a part of a norm are opened."""
    opened = functools.cache(lambda name: read(named_file(index, name)).readers)

    def array(name: str) -> Array:
        if name not in opened(places[name]):
            raise Refusal(f"places {name[:100]} in {places[name][:100]}, which does not have it")
        return opened(places[name])[name]()

    for shard in {*places.values()}:
        named_file(index, shard)
    return Contents({name: functools.partial(array, name) for name in in_natural_order(places)})


def _stated(config: Mapping[str, Any]) -> dict[str, float]:
    """The settings that a config, or the part of one, gives batch norms."""
    for key in _ARGUMENTS:
        config = {**config, **config[key]} if isinstance(config.get(key), dict) else config
    keys = {option: key for key in config for option, own in _KEYS.items() if own.fullmatch(key)}
    if "batch" in str(config.get("norm_type", config.get("norm_layer"))).lower():
        keys.setdefault("eps", "norm_eps")
    # MobileNets have no layer norm, and their configs use its key for the batch norms.
    if str(config.get("model_type")).startswith("mobilenet_v"):
        keys.setdefault("eps", "layer_norm_eps")
    stated: dict[str, float] = {}
    for option, key in keys.items():
        try:
            stated |= {} if config.get(key) is None else {option: float(config[key])}
        except (TypeError, ValueError):
            raise Refusal(f"comes with a {_CONFIG} whose {key} is no number") from None
        if not 0 <= stated.get(option, 0) <= 1:
            raise Refusal(f"comes with a {_CONFIG} whose {key} is not between 0 and 1")
    return stated


def settings_beside(
    source: OpenFiles, weights: Path, norms: Iterable[str], is_the_folders: bool
) -> dict[str, dict[str, float]]:
    """The settings that a `config.json` beside the weights gives each of these norms.

    A part of a model, such as `vision_model`, has those of its own `vision_config`.
    `is_the_folders` says that the weights are the model of their folder, whatever their name.
    """
    path = weights.parent / _CONFIG
    if not (is_the_folders or _WEIGHTS.match(weights.name)) or not path.is_file():
        return {}
    if not isinstance(config := read_config(_CONFIG, source.open(path)), dict):
        return {}
    parts = {
        key.removesuffix("_config"): _stated(own)
        for key, own in config.items()
        if key.endswith("_config") and isinstance(own, dict)
    }
    owners = {
        name: next((word for word in re.split(r"[./_]", name) if word in parts), "")
        for name in norms
        if _HEAD not in name
    }
    # One part of a model may have been saved alone, with the config of the whole.
    unnamed = [own for part, own in parts.items() if own and part not in owners.values()]
    rest = _stated(config) or (unnamed[0] if len(unnamed) == 1 else {})
    settings = {name: parts.get(owner, rest) for name, owner in owners.items()}
    for eps in dict.fromkeys(own["eps"] for own in settings.values() if "eps" in own):
        source.notes.append(f"taking eps={eps:g} from {_CONFIG}, though a head may differ")
    return settings
