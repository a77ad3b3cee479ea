"""Every private name of Keras' that bnorm uses."""

from collections.abc import Callable
from typing import Any

from keras.src.backend.common.masking import get_keras_mask

import keras

__all__ = ["get_keras_mask"]

_RUN = "_run_through_graph"


def layers_within(layer: Any) -> list[Any]:
    """At any depth, and with the layer itself. An operation such as `+` has none."""
    return [*layer._flatten_layers()] if isinstance(layer, keras.Layer) else []


def graph_of(model: Any) -> Any:
    """The functional model that runs when this is called, or None if there is none."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def run_graph(graph: Any, inputs: Any, *functions: Any, **named: Any) -> Any:
    """Keras' own run. It asks `operation_fn` what to call for each operation, always in the same
    order, and calls that through any `call_fn`."""
    return getattr(type(graph), _RUN)(graph, inputs, *functions, **named)


def replace_run(graph: Any, run: Callable[..., Any]) -> None:
    setattr(graph, _RUN, run)


def replaced_run(graph: Any) -> Any:
    return vars(graph).get(_RUN)


def copy_trainable(source: Any, target: Any) -> None:
    """Setting it in the usual way would also set it on all the variables and layers inside."""
    target._trainable = source.trainable


def copy_compilation(source: Any, target: Any) -> None:
    """With the very same optimizer, whose state belongs to the variables that both share."""
    if source.compiled:
        target.compile(**source._compile_config.config)
