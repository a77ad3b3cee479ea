"""A second model with the same graph and the same weights, in which norms are replaced."""

from collections.abc import Callable, Iterator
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
    """Whether it is a model that its graph describes completely."""
    return isinstance(layer, keras.Model) and (
        isinstance(layer, keras.Sequential | keras.Function)
        and all(
            base.__module__.startswith(("keras.", "torch.", "tensorflow.", "flax.", "builtins"))
            or vars(base).keys().isdisjoint(("__init__", "call"))
            for base in type(layer).__mro__
        )
    )


def hidden_norms(layer: Any) -> Iterator[tuple[Any, Any]]:
    """The norms that are called from some layer's own Python, each with that layer."""
    if can_rebuild(layer):
        for inner in layer.layers:
            yield from hidden_norms(inner)
    else:
        inside = compat.layers_within(layer)
        yield from ((norm, layer) for norm in inside if is_norm(norm) and norm is not layer)


def sharing_weights(old: Any, kind: Any, config: dict[str, Any]) -> Any:
    """A norm of another class that holds the very same variables."""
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
    """Every layer that holds no replaced norm is shared with the original."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"model is a {type(model).__name__}, but must be a keras.Model")
        for layer in compat.layers_within(model):
            if is_norm(layer) and not layer.built:
                raise ValueError(
                    f"the norm {layer.name!r} has no weights yet; give the model a keras.Input, "
                    "or call it once"
                )
        # A file of weights stores a shared layer once, so a norm is replaced everywhere or nowhere.
        self._done = {id(norm): norm for norm, _ in hidden_norms(model)}

    def norm(self, old: Any) -> Any:
        """What takes its place."""
        raise NotImplementedError

    def listed(self, old: Any) -> list[Any]:
        """What takes a layer's place in a sequential model."""
        return [self(old)]

    def called(self, old: Any, *given: Any, **keywords: Any) -> Any:
        """What takes the place of a layer's call in a functional model."""
        return self(old)(*given, **keywords)

    def finish(self, model: Any) -> None:
        """Is given each new model."""

    def __call__(self, old: Any) -> Any:
        if id(old) not in self._done:
            rebuilds = can_rebuild(old) and any(map(is_norm, compat.layers_within(old)))
            make: Callable[[Any], Any] = self._model if rebuilds else self.norm
            self._done[id(old)] = make(old) if rebuilds or is_norm(old) else old
        return self._done[id(old)]

    def _model(self, old: Any) -> Any:
        if isinstance(old, keras.Sequential):
            layers = [new for layer in old.layers for new in self.listed(layer)]
            graph = compat.graph_of(old)
            new = type(old)([*(graph.inputs if graph is not None else ()), *layers], name=old.name)
        else:
            outputs = compat.run_graph(old, old.input, call_fn=self.called)
            new = type(old)(old.input, outputs, name=old.name)
        compat.copy_trainable(old, new)
        compat.copy_compilation(old, new)
        self.finish(new)
        return new
