"""What each norm of a model runs on, and what is fused into it."""

from collections import defaultdict
from typing import Any

import keras

from bnorm.keras import compat, passes, rebuilding
from bnorm.keras.layer import BatchNormalization
from bnorm.utilities import system


def _norms(model: Any) -> list[Any]:
    return [*filter(rebuilding.is_norm, compat.layers_within(model))]


def left_to_keras(model: Any) -> list[tuple[Any, str]]:
    """The norms that run Keras' code, each with the reason."""
    holders = {id(norm): holder for norm, holder in rebuilding.hidden_norms(model)}

    def reason(norm: Any) -> str | None:
        if getattr(norm, "renorm", False):
            return "it has Keras' own renorm"
        if isinstance(norm, BatchNormalization):
            return None
        if type(norm) is not keras.layers.BatchNormalization:
            return f"it is of the subclass {type(norm).__name__}"
        if id(norm) in holders:
            return (
                f"the Python of {type(holders[id(norm)]).__name__} calls it; "
                "use bnorm.keras.BatchNormalization there"
            )
        return "the model has not been converted"

    return [(norm, why) for norm in _norms(model) if (why := reason(norm))]


def report(model: Any) -> str:
    """A line for each norm, which says whose code runs it and what is fused into each of its calls.
    The convolutions that bnorm runs follow."""
    fused, convolutions = defaultdict(list), dict[int, str]()
    for graph in map(compat.graph_of, compat.layers_within(model)):
        if graph is None or (run := compat.replaced_run(graph)) is None:
            continue
        convolutions |= {id(layer): layer.name for layer in run.convolutions.values()}
        for fusion in run.fusions:
            parts = ["add"] * (fusion.add_node is not None)
            parts += [repr(a) for a in (fusion.activation, fusion.layer.activation) if a]
            fused[id(fusion.layer)].append(" + ".join(["norm", *parts]))
    left = {id(norm): f"left to Keras: {reason}" for norm, reason in left_to_keras(model)}
    backend = keras.backend.backend()
    has_kernels = backend in passes.WITH_KERNELS and not system.IS_DISABLED
    way = f"through bnorm.{backend}" if has_kernels else "on plain operators"
    lines = [f"On Keras' {backend} back end, bnorm's norms run {way}."]
    for norm in _norms(model):
        own = f"norm + {norm.activation!r}" if getattr(norm, "activation", None) else "norm"
        lines.append(f"{norm.name!r}: {left.get(id(norm)) or '; '.join(fused[id(norm)]) or own}")
    lines += [f"{name!r}: depthwise convolution" for name in convolutions.values()]
    return "\n".join(lines)
