"""Running a norm together with the add and the activation that follow it in a model's graph.

Nothing is stored. Each run looks at the graph and at its layers as they are then, and a norm takes
over the work of the nodes after it, which pass its result on.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from bnorm.activations import Activation
from bnorm.keras import activating, compat, entries, norms


class Fusion(NamedTuple):
    """One call of a norm, with the add and the activation that it takes over, if any. A node is
    given by its position in the order in which Keras runs them."""

    layer: Any
    norm_node: int
    add_node: int | None
    activation_node: int | None
    activation: Activation | None


def _is_converted_norm(operation: Any) -> bool:
    return isinstance(operation, norms.KERAS_NORM) and entries.is_marked(operation)


def _sets_the_mode(node: Any) -> bool:
    """Whether the call may be given `training`, which Keras hands on to the layers after it."""
    has_more = isinstance(node.operation, keras.Layer) and len(node.arguments.args) > 1
    return has_more or node.arguments.kwargs.get("training") is not None


def _can_overtake(node: Any, norm: Any) -> bool:
    """Whether the node may run before a norm that waits for its residual, without any effect."""
    operation = node.operation
    is_simple = len(compat.layers_within(operation)) <= 1 and entries.is_unwatched(operation)
    return is_simple and operation is not norm and not _sets_the_mode(node)


class Graph:
    def __init__(self, graph: Any) -> None:
        self.nodes = compat.nodes_in_order(graph)
        self._outputs = {*map(id, graph.outputs)}
        self._readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for tensor in node.input_tensors:
                self._readers[id(tensor)].append(position)

    def _only_reader(self, position: int, dtype: str) -> int | None:
        """The one node that reads this one's output, or None if the two cannot be fused: something
        else needs that output, something watches the reader, or it has another dtype."""
        (output,) = self.nodes[position].outputs
        readers = self._readers[id(output)]
        if len(readers) != 1 or id(output) in self._outputs:
            return None
        reader = self.nodes[readers[0]].operation
        fits = getattr(reader, "compute_dtype", dtype) == dtype and entries.is_unwatched(reader)
        return readers[0] if fits else None

    def _is_add(self, norm: int, position: int) -> bool:
        """Whether the node at `position` is an add that the norm can take as its residual."""
        node, own, between = self.nodes[position], self.nodes[norm], self.nodes[norm + 1 : position]
        output, arguments = node.outputs[0], own.arguments
        return (
            activating.class_name(node.operation) == "Add"
            and len(arguments.args) <= 1
            and arguments.kwargs.get("residual") is None
            and [(t.shape, t.dtype) for t in node.input_tensors]
            == [(output.shape, output.dtype)] * 2
            and not (between and _sets_the_mode(own))
            and all(_can_overtake(other, own.operation) for other in between)
        )

    def _fusion(self, norm: int, taken: set[int | None]) -> Fusion:
        layer, add, reader = self.nodes[norm].operation, None, None
        has_activation = getattr(layer, "activation", None) is not None
        if entries.is_unwatched(layer) and not (has_activation or norms.why_left(layer)):
            reader = self._only_reader(norm, layer.compute_dtype)
        if reader is not None and reader not in taken and self._is_add(norm, reader):
            add, reader = reader, self._only_reader(reader, layer.compute_dtype)
        activation = None if reader is None else activating.to_fuse(self.nodes[reader].operation)
        return Fusion(layer, norm, add, reader if activation else None, activation)

    def fusions(self) -> list[Fusion]:
        """A fusion for each call of a converted norm. Of two norms that meet in an add, the later
        takes it."""
        fusions: list[Fusion] = []
        taken: set[int | None] = set()
        for position, node in reversed([*enumerate(self.nodes)]):
            if _is_converted_norm(node.operation):
                fusions.append(self._fusion(position, taken))
                taken.add(fusions[-1].add_node)
        return fusions[::-1]


class _Waiting:
    """Stands for the output of a norm that runs when its residual is there."""

    def __init__(self, x: Any, norm: Callable[[], Any]) -> None:
        self.x, self.norm = x, norm


class _Activated:
    """Tells the activation's node that its work is done."""

    def __init__(self, y: Any) -> None:
        self.y = y


def _finish(fusion: Fusion, norm: Callable[[], Any], residual: Any = None) -> Any:
    norms.fused.residual, norms.fused.activation = residual, fusion.activation
    try:
        y = norm()
    finally:
        norms.fused.residual = norms.fused.activation = None
    return _Activated(y) if fusion.activation else y


def _at_norm(fusion: Fusion, layer: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    norm = functools.partial(layer, *given, **keywords)
    x = given[0] if given else keywords["inputs"]
    # An add and an activation each pass a mask on in their own way, or drop it.
    masks = compat.get_keras_mask(x), *given[2:3], keywords.get("mask"), keywords.get("inputs_mask")
    if any(mask is not None for mask in masks):
        return norm()
    return _finish(fusion, norm) if fusion.add_node is None else _Waiting(x, norm)


def _at_add(fusion: Fusion, add: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    leaves = [leaf for leaf in keras.tree.flatten([given, keywords]) if leaf is not None]
    waiting, residual, *_ = sorted(leaves, key=lambda leaf: not isinstance(leaf, _Waiting))
    if not isinstance(waiting, _Waiting):
        return add(*given, **keywords)
    # The add may broadcast sizes that the graph did not know.
    shape = tuple(residual.shape)
    is_alike = tuple(waiting.x.shape) == shape and None not in shape
    is_alike &= keras.backend.standardize_dtype(residual.dtype) == fusion.layer.compute_dtype
    if is_alike and compat.get_keras_mask(residual) is None:
        return _finish(fusion, waiting.norm, residual)
    z = waiting.norm()
    given, keywords = keras.tree.map_structure(
        lambda a: z if a is waiting else a, (given, keywords)
    )
    return add(*given, **keywords)


def _at_activation(activation: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    for leaf in keras.tree.flatten([given, keywords]):
        if isinstance(leaf, _Activated):
            return leaf.y
    return activation(*given, **keywords)


@entries.untraced
def _roles(graph: Any) -> list[tuple[str, Callable[..., Any] | None]]:
    """The name of each node's operation, and what runs in its place if it is part of a fusion."""
    found = Graph(graph)
    roles: dict[int | None, Callable[..., Any]] = {}
    for fusion in found.fusions():
        if fusion.add_node is not None or fusion.activation:
            roles[fusion.norm_node] = functools.partial(_at_norm, fusion)
            roles[fusion.add_node] = functools.partial(_at_add, fusion)
            roles[fusion.activation_node] = _at_activation
    return [(node.operation.name, roles.get(i)) for i, node in enumerate(found.nodes)]


def _run(
    own: Any,
    graph: Any,
    inputs: Any,
    operation_fn: Callable[[Any], Any] = lambda op: op,
    **rest: Any,
) -> Any:
    if rest or any(isinstance(t, keras.KerasTensor) for t in keras.tree.flatten(inputs)):
        return own(graph, inputs, operation_fn, **rest)  # Keras clones it, or asks for its shapes.
    if entries.is_compiling():  # The compiler fuses the add and the activation itself.
        return own(graph, inputs, operation_fn)
    expected = iter(_roles(graph))

    def in_its_role(operation: Any) -> Any:
        name, role = next(expected)
        if operation.name != name:
            raise RuntimeError(f"Keras {keras.__version__} runs a graph in a way new to bnorm")
        usual = operation_fn(operation)
        return usual if role is None else functools.partial(role, usual)

    return own(graph, inputs, in_its_role)


def _has_converted_norm(graph: Any) -> bool:
    return any(map(_is_converted_norm, graph.operations))


entries.install(keras.Function, compat.RUN_GRAPH, _run, _has_converted_norm)
