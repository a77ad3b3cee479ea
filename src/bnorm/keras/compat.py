"""Every private name of Keras' that bnorm uses."""

from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask"]

# The method of `keras.Function` that runs a graph. It asks its `operation_fn` what to call for each
# of `nodes_in_order`.
RUN_GRAPH = "_run_through_graph"
# The method through which Keras' norm finds its statistics, and which a subclass may replace.
MOMENTS = "_moments"


def layers_within(layer: Any) -> list[Any]:
    """The layer and all layers inside it, at any depth. An operation such as `+` has none."""
    return [*layer._flatten_layers()] if isinstance(layer, keras.Layer) else []


def graph_of(model: Any) -> Any:
    """The functional model that runs when `model` is called, or None if there is none."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def nodes_in_order(graph: Any) -> list[Any]:
    """The calls that make up a graph, in the order in which Keras runs them."""
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def is_rematerialized(operation: Any) -> bool:
    """Whether the operation was made in a `RematScope`, so that backward may call it again."""
    return bool(getattr(operation, "_remat_mode", None))
