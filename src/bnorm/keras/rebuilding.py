"""A second model with the same graph and the same weights, in which norms are replaced."""

from collections.abc import Iterator
from typing import Any

import keras

from bnorm.keras import compat

_WEIGHTS = (
    *("gamma", "beta", "moving_mean", "moving_variance"),
    *("moving_stddev", "renorm_mean", "renorm_stddev"),
)


def is_norm(layer: Any) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def can_rebuild(layer: Any) -> bool:
    """Whether the layer is a model that its graph describes completely."""
    return isinstance(layer, keras.Model) and (
        isinstance(layer, keras.Sequential | keras.Function)
        and all(
            base.__module__.startswith(("keras.", "torch.", "tensorflow.", "flax.", "builtins"))
            or vars(base).keys().isdisjoint(("__init__", "call"))
            for base in type(layer).__mro__
        )
    )


def _hidden_layers(layer: Any) -> Iterator[tuple[Any, Any]]:
    """The layers that no graph shows, each with the outer layer whose own Python calls it."""
    if can_rebuild(layer):
        for inner in layer.layers:
            yield from _hidden_layers(inner)
    else:
        yield from ((inner, layer) for inner in compat.layers_within(layer) if inner is not layer)


def hidden_norms(layer: Any) -> list[tuple[Any, Any]]:
    """The norms that are called from some layer's own Python, each with that layer."""
    return [(inner, holder) for inner, holder in _hidden_layers(layer) if is_norm(inner)]


def sharing_weights(old: Any, kind: Any, config: dict[str, Any]) -> Any:
    """A norm of the class `kind` that holds the very same variables as `old`."""
    new = kind.from_config(config | {"trainable": True})
    variables = {name: v for name in _WEIGHTS if (v := getattr(old, name, None)) is not None}
    # A layer only ever trains a variable that was trainable when the layer took it.
    frozen = [v for name, v in variables.items() if name in _WEIGHTS[:2] and not v.trainable]
    new.add_weight = lambda *_, name, **__: variables[name]
    try:
        for variable in frozen:
            variable.trainable = True
        new.build_from_config(old.get_build_config())
    finally:
        del new.add_weight
        for variable in frozen:
            variable.trainable = False
    compat.copy_trainable(old, new)
    return new


class Rebuilding:
    """Rebuilds one model. Calling it with that model, or with any layer inside, returns what takes
    the argument's place. A subclass says in `new_norm` what becomes of a norm."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"model is a {type(model).__name__}, but must be a keras.Model")
        for layer in compat.layers_within(model):
            if is_norm(layer) and not layer.built:
                raise ValueError(
                    f"the norm {layer.name!r} has no weights yet; give the model a keras.Input, "
                    "or call it once"
                )
        # A file of weights stores a shared layer once, so it is replaced everywhere or nowhere.
        self._done = {id(layer): layer for layer, _ in _hidden_layers(model)}

    def new_norm(self, old: Any) -> Any:
        """The layer that takes this norm's place, which may be the norm itself."""
        raise NotImplementedError

    def in_a_sequence(self, old: Any) -> list[Any]:
        """What takes a layer's place in a sequential model."""
        return [self(old)]

    def call_in_a_graph(self, old: Any, *given: Any, **keywords: Any) -> Any:
        """What takes the place of a layer's call in a functional model."""
        return self(old)(*given, **keywords)

    def finish(self, model: Any) -> None:
        """A hook that is called with each rebuilt model, nested ones included."""

    def __call__(self, old: Any) -> Any:
        if id(old) not in self._done:
            self._done[id(old)] = self._new(old)
        return self._done[id(old)]

    def _new(self, old: Any) -> Any:
        if is_norm(old):
            return self.new_norm(old)
        if can_rebuild(old) and any(map(is_norm, compat.layers_within(old))):
            return self._model(old)
        is_plain = isinstance(old, keras.Layer) and not isinstance(old, keras.Model)
        return compat.without_its_calls(old) if is_plain else old

    def _model(self, old: Any) -> Any:
        if isinstance(old, keras.Sequential):
            layers = [new for layer in old.layers for new in self.in_a_sequence(layer)]
            graph = compat.graph_of(old)
            new = type(old)([*(graph.inputs if graph is not None else ()), *layers], name=old.name)
        else:
            outputs = compat.run_graph(old, old.input, call_fn=self.call_in_a_graph)
            new = type(old)(old.input, outputs, name=old.name)
        compat.copy_trainable(old, new)
        compat.copy_compilation(old, new)
        # These are attributes that a user has attached to the model.
        for name in vars(old).keys() - vars(new).keys():
            if not name.startswith("_"):
                setattr(new, name, vars(old)[name])
        if lost := {*map(id, old.weights)} - {*map(id, new.weights)}:
            raise ValueError(f"the model {old.name!r} has {len(lost)} weights outside its graph")
        self.finish(new)
        return new
