"""What Hugging Face puts around a model's weights: an index of shards, and a config."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order, named_file
from bnorm.core.dtypes import Array

# The names of Hugging Face's files of weights start with one of these.
_WEIGHTS = ("model.", "model-", "pytorch_model", "flax_model", "tf_model")
# Most configs have no key for a batch norm's eps. These two types of model give their batch norms
# the eps of a layer norm.
_EPS_KEYS = {"mobilenet_v1": "layer_norm_eps", "mobilenet_v2": "layer_norm_eps"}
# The norms in these parts of a model do not take the config's eps.
_HEADS = ("segmentation_head",)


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


def settings_beside(source: OpenFiles, weights: Path, norms: Iterable[str]) -> dict[str, Any]:
    """The eps, if any, that a `config.json` beside the weights gives each of these norms."""
    path = weights.with_name("config.json")
    if not weights.name.startswith(_WEIGHTS) or not path.is_file():
        return {}
    try:
        config = limits.read_json(source.open(path))
        key = _EPS_KEYS.get(config["model_type"], "batch_norm_eps")
        eps = float(config.get("vision_config", config)[key])
    # The config is not Hugging Face's, or has no eps.
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}
    source.notes.append(f"taking eps={eps:g} from {key} in config.json, though a head may differ")
    return {name: {"eps": eps} for name in norms if not name.startswith(_HEADS)}
