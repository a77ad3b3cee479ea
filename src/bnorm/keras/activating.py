"""Turns Keras' activations into bnorm's, and bnorm's into Keras' operators or a layer's config."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from bnorm import activations
from bnorm.activations import BUILT_IN, Activation
from bnorm.core.activation import CUSTOM
from bnorm.core.graph import Node, replay
from bnorm.core.term import ArrayTerm, primitives_of

# bnorm's activations, by their names in `keras.activations`.
_BY_KERAS_NAME = {
    **{n: BUILT_IN[n] for n in ("relu", "relu6", "elu", "selu", "tanh", "sigmoid", "silu", "gelu")},
    "mish": BUILT_IN["mish"],
    "hard_silu": BUILT_IN["hardswish"],
    "hard_tanh": BUILT_IN["hardtanh"],
    "leaky_relu": activations.leaky_relu(0.2),
}
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}
# Keras' function for each of bnorm's activations that `keras.ops` does not have under bnorm's name
# with the same meaning.
_IN_KERAS: dict[str, Callable[..., Any]] = {
    "gelu": lambda z: ops.gelu(z, approximate=False),
    "gelu_tanh": lambda z: ops.gelu(z, approximate=True),
    "hardtanh": ops.clip,
    "hardswish": ops.hard_silu,
    "mish": keras.activations.mish,
}


class _KerasTerm(ArrayTerm):
    __slots__ = ()
    functions = primitives_of(ops, eq=ops.equal, ne=ops.not_equal)


def _of_function(function: Any) -> Activation | None:
    if function is ops.gelu:  # Its default is the approximation.
        return BUILT_IN["gelu_tanh"]
    for name, activation in _BY_KERAS_NAME.items():
        if function is getattr(keras.activations, name) or function is getattr(ops, name, name):
            return activation
    return None


def resolve(activation: Any) -> Activation | None:
    """As `activations.resolve`, and also for Keras' functions and layers and for what `for_config`
    returns. A name that Keras has means what it means there."""
    if isinstance(activation, dict):
        graph = tuple(Node(op, tuple(operands), v) for op, operands, v in activation["graph"])
        return activations.restore(activation["name"], tuple(activation["constants"]), graph)
    is_name = isinstance(activation, str)
    if activation is keras.activations.linear or (is_name and activation == "linear"):
        return None
    if is_name:
        known = _BY_KERAS_NAME.get(_ALIASES.get(activation, activation))
    else:
        known = _of_function(activation)
    try:
        return known or of_operation(activation) or activations.resolve(activation)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"activation is {getattr(activation, '__name__', activation)!r}, but must be one of "
            f"Keras' {', '.join(_BY_KERAS_NAME)}, or a function written with bnorm.ops; "
            "any other takes a layer of its own"
        ) from error


def for_config(activation: Activation | None) -> Any:
    """The activation as plain data for a layer's config, from which `resolve` makes it again."""
    if activation is None:
        return None
    for name, own in _BY_KERAS_NAME.items():
        if own == activation:
            return name
    name, graph = activation.function.name, activation.function.graph
    nodes = [[op, [*operands], value] for op, operands, value in graph if name == CUSTOM]
    return {"name": name, "constants": [*activation.values], "graph": nodes}


def apply(z: Any, activation: Activation | None) -> Any:
    """Applies the activation to z in Keras' operators."""
    if activation is None:
        return z
    name = activation.function.name
    if name != CUSTOM:
        return (_IN_KERAS.get(name) or getattr(ops, name))(z, *activation.values)
    constants = [_KerasTerm(ops.full_like(z, value)) for value in activation.values]
    return replay(activation.function.graph, [_KerasTerm(z), *constants]).array


def _of_relu(operation: Any) -> Activation | None:
    slope, limit = operation.negative_slope, operation.max_value
    if operation.threshold != 0 or (slope != 0 and limit is not None):
        return None
    if limit is not None:
        return activations.relu6() if limit == 6 else activations.hardtanh(0, limit)
    return activations.leaky_relu(slope) if slope else activations.relu()


# How to find the activation that a graph's node computes. A key is the class name of a layer, or of
# the operation that a function of `keras.ops` leaves in a graph.
_OF_OPERATION: dict[str, Callable[[Any], Activation | None]] = {
    "Activation": lambda layer: _of_function(layer.activation),
    "ReLU": _of_relu,
    **dict.fromkeys(("LeakyReLU", "LeakyRelu"), lambda o: activations.leaky_relu(o.negative_slope)),
    **dict.fromkeys(("ELU", "Elu"), lambda o: activations.elu(o.alpha)),
    "Gelu": lambda o: activations.gelu("tanh" if o.approximate else "none"),
    "HardSilu": lambda _: activations.hardswish(),
    **dict.fromkeys(
        ("Relu", "Relu6", "Selu", "Tanh", "Sigmoid", "Silu", "Mish"),
        lambda o: BUILT_IN[type(o).__name__.lower()],
    ),
}


def class_name(operation: Any) -> str | None:
    """The name of the operation's class if that is Keras' own, and otherwise None, since a subclass
    may do anything."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.") else None


def of_operation(operation: Any) -> Activation | None:
    """What a node of a graph computes, if that is an activation that can be fused."""
    find = _OF_OPERATION.get(class_name(operation) or "")
    return find(operation) if find else None


def to_fuse(operation: Any) -> Activation | None:
    """As `of_operation`, but None where the kernels would not give Keras' very gradient."""
    try:
        activation = of_operation(operation)
    except (TypeError, ValueError):  # Its slope or limit is no plain number.
        return None
    # At their kinks these have PyTorch's slope, and with a gamma of 0 every value is at one.
    differs = activation is not None and activation.function.name in ("leaky_relu", "hardtanh")
    return None if differs and keras.backend.backend() != "torch" else activation
