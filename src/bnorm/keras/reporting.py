"""What each norm and depthwise convolution of a model runs on, and what is fused."""

from collections import defaultdict
from typing import Any

import keras

from bnorm.core import checks
from bnorm.keras import compat, depthwise, entries, fusion, norms, passes, tracing
from bnorm.utilities import system


def _line(layer: Any, why_left: str | None, work: str) -> str:
    if why_left:
        return f"{layer.name!r}: left to Keras: {why_left}"
    is_usual = "call" not in vars(layer) and entries.is_unpatched(type(layer).call)
    return f"{layer.name!r}: {work}{'' if is_usual else ', if its own call comes to that of Keras'}"


def report(model: Any, x: Any = None, *, training: bool = True) -> str:
    """A line for each norm, which says whose code runs it and what is fused into each of its calls.
    The depthwise convolutions follow, each with the reason if it is left to Keras.

    On JAX, traced code such as that of `fit` joins more. Given a batch `x`, the report ends with
    what `bnorm.jax.explain` says of a traced call on it. Nothing is computed.
    """
    training = checks.flag("training", training)
    for part in keras.tree.flatten(x):
        if part is not None and (
            isinstance(part, keras.KerasTensor) or not hasattr(part, "__array__")
        ):
            raise TypeError(f"x holds a {type(part).__name__}, but must be a batch of arrays")
    layers, fused = compat.layers_within(model), defaultdict(list)
    for graph in map(compat.graph_of, layers):
        for found in fusion.Graph(graph).fusions() if graph is not None else ():
            activations = found.activation, getattr(found.layer, "activation", None)
            parts = ["add"] * (found.add_node is not None) + [repr(a) for a in activations if a]
            fused[id(found.layer)].append(" + ".join(["norm", *parts]))
    backend = keras.backend.backend()
    has_kernels = backend in passes.WITH_KERNELS and not system.IS_DISABLED
    way = f"through bnorm.{backend}" if has_kernels else "on plain operators"
    has_regions = has_kernels and tracing.HAS_REGIONS and any(map(entries.is_marked, layers))
    more = " Traced code joins more steps, which report(model, x) lists." * has_regions
    lines = [f"On Keras' {backend} back end, bnorm's norms run {way}.{more if x is None else ''}"]
    for norm in (layer for layer in layers if isinstance(layer, norms.KERAS_NORM)):
        own = f"norm + {norm.activation!r}" if getattr(norm, "activation", None) else "norm"
        lines.append(_line(norm, norms.why_left(norm), "; ".join(fused[id(norm)]) or own))
    for layer in filter(depthwise.is_candidate, layers):
        lines.append(_line(layer, depthwise.why_left(layer), "depthwise convolution"))
    if has_regions and x is not None:
        lines += "In traced code:", tracing.explained(model, x, training)
    return "\n".join(lines)
