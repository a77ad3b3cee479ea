"""On JAX, the pure functions of a converted model go through `bnorm.jax.fuse`.

Every layer is really called, and the regions are found in what they have computed. That happens
only while JAX traces the function anyway, so code that needs values still gets them.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import keras

from bnorm.keras import compat, entries

# Under NNX, variables are changed in place, and so a model's functions are not pure.
HAS_REGIONS = keras.backend.backend() == "jax" and not keras.config.is_nnx_enabled()


class _State(threading.local):
    is_fusing = False


state = _State()


@contextlib.contextmanager
def _fusing() -> Iterator[None]:
    state.is_fusing = True
    try:
        yield
    finally:
        state.is_fusing = False


def _is_abstract(leaf: Any) -> bool:
    return hasattr(leaf, "to_concrete_value") and leaf.to_concrete_value() is None


def _tracers_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tracer for item in items for tracer in _tracers_in(item)]
    return [value] if isinstance(value, sys.modules["jax"].core.Tracer) else []


def _stored_tracers(layers: list[Any]) -> dict[tuple[int, str], Any]:
    """The layers' attributes that hold tracers, by the layer's position and their own name."""
    found = {}
    for number, layer in enumerate(layers):
        for name, value in vars(layer).items():
            if tracers := _tracers_in(value):
                found[number, name] = value, tracers
    return found


def _fused(own: Any, model: Any, *given: Any, **keywords: Any) -> Any:
    import jax

    from bnorm.jax import fuse

    is_traced = not state.is_fusing and any(map(_is_abstract, jax.tree.leaves((given, keywords))))
    layers = compat.layers_within(model) if is_traced else []
    if not any(map(entries.is_marked, layers)):
        return own(model, *given, **keywords)

    def with_what_is_left() -> Any:
        before = _stored_tracers(layers)
        result = own(model, *given, **keywords)
        stored = {
            key: value
            for key, (value, tracers) in _stored_tracers(layers).items()
            if key not in before or {*map(id, before[key][1])}.isdisjoint(map(id, tracers))
        }
        return result, [*map(compat.get_keras_mask, jax.tree.leaves(result))], stored

    with _fusing():
        result, masks, stored = fuse(with_what_is_left)()
    # What a layer has stored belongs to the trace of `fuse`, which has ended.
    for (number, name), value in stored.items():
        vars(layers[number])[name] = value
    for leaf, mask in zip(jax.tree.leaves(result), masks, strict=True):
        if mask is not None:
            compat.set_keras_mask(leaf, mask)
    return result


def explained(model: Any, x: Any, training: bool) -> str:
    """What `fuse` makes of a traced call of the model."""
    from bnorm.jax import explain, fuse

    variables = model.trainable_variables, model.non_trainable_variables
    values = [[variable.value for variable in group] for group in variables]
    with _fusing():
        return explain(fuse(model.stateless_call), *values, x, training=training)


if HAS_REGIONS:
    # The second holds a call of the first and the loss, which may read what layers have stored.
    for _name in ("stateless_call", "compute_loss_and_updates"):
        entries.install(keras.Model, _name, _fused, lambda model: True)
