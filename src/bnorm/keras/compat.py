"""Every private name of Keras' that bnorm uses."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask

__all__ = ["get_keras_mask"]

_RUN = "_run_through_graph"


def layers_within(layer: Any) -> list[Any]:
    """The layer and all layers inside it, at any depth. An operation such as `+` has none."""
    return [*layer._flatten_layers()] if isinstance(layer, keras.Layer) else []


def graph_of(model: Any) -> Any:
    """The functional model that runs when `model` is called, or None if there is none."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def run_graph(
    graph: Any, inputs: Any, operation_fn: Callable[[Any], Any] = lambda op: op, **named: Any
) -> Any:
    """Runs a graph with Keras' own method, even after `replace_run`. That method asks
    `operation_fn` what to call for each operation, always in the same order, and calls it through
    any `call_fn`."""
    return getattr(type(graph), _RUN)(graph, inputs, operation_fn, **named)


def replace_run(graph: Any, run: Callable[..., Any]) -> None:
    setattr(graph, _RUN, run)


def replaced_run(graph: Any) -> Any:
    """What `replace_run` has given this graph, or None."""
    return vars(graph).get(_RUN)


def copy_trainable(source: Any, target: Any) -> None:
    """Copies only the layer's own flag. The usual setter would also set it on all the variables and
    layers inside."""
    target._trainable = source.trainable


def copy_compilation(source: Any, target: Any) -> None:
    """Compiles `target` as `source` is compiled. It gets the very same optimizer, whose state
    belongs to the variables that both models share."""
    if source.compiled and type(source).compile.__module__.startswith("keras."):
        now = {"optimizer": source.optimizer, "steps_per_execution": source.steps_per_execution}
        target.compile(**source._compile_config.config | now)


def without_its_calls(layer: Any) -> Any:
    """A shallow copy of the layer that is in no graph yet. A layer's `output` is that of its first
    call, and would otherwise lead back into the original model."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _inbound_nodes=[], _outbound_nodes=[])
    return twin


class SharingTrainable:
    """Lets a norm share its `trainable` flag with the norm that it has replaced. The flag decides
    whether a norm updates its statistics, and both hold the same statistics."""

    @property
    def _trainable(self) -> bool:
        replaced = vars(self).get("_replaced")
        return bool(
            vars(self).get("_is_trainable", True) if replaced is None else replaced().trainable
        )

    @_trainable.setter
    def _trainable(self, value: bool) -> None:
        vars(self)["_is_trainable"] = value
        if replaced := vars(self).get("_replaced"):
            replaced()._trainable = value

    def take_the_place_of(self, layer: Any) -> None:
        vars(self)["_replaced"] = lambda: layer  # Held directly, it would be saved as a sublayer.
