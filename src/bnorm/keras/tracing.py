"""On JAX, the pure functions of a converted model go through `bnorm.jax.fuse`.

Every layer is really called, and the regions are found in what they have computed. That happens
only while JAX traces the function anyway, so code that needs values still gets them.
"""

import threading
from typing import Any

import keras

from bnorm.keras import compat, entries


class _State(threading.local):
    is_fusing = False


state = _State()


def _is_abstract(leaf: Any) -> bool:
    return hasattr(leaf, "to_concrete_value") and leaf.to_concrete_value() is None


def _fused(own: Any, model: Any, *given: Any, **keywords: Any) -> Any:
    import jax

    from bnorm.jax import fuse

    is_traced = not state.is_fusing and any(map(_is_abstract, jax.tree.leaves((given, keywords))))
    if not (is_traced and any(map(entries.is_marked, compat.layers_within(model)))):
        return own(model, *given, **keywords)

    def with_masks() -> Any:
        result = own(model, *given, **keywords)
        return result, [*map(compat.get_keras_mask, jax.tree.leaves(result))]

    state.is_fusing = True
    try:
        result, masks = fuse(with_masks)()
    finally:
        state.is_fusing = False
    for leaf, mask in zip(jax.tree.leaves(result), masks, strict=True):
        if mask is not None:
            compat.set_keras_mask(leaf, mask)
    return result


# Under NNX, variables are changed in place, and so these functions are not pure.
if keras.backend.backend() == "jax" and not keras.config.is_nnx_enabled():
    # The second holds a call of the first and the loss, which may read what layers have stored.
    for _name in ("stateless_call", "compute_loss_and_updates"):
        entries.install(keras.Model, _name, _fused, lambda model: True)
