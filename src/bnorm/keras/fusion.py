"""Running a norm together with the add and the activation that follow it in a model's graph.

The graph itself stays as it is, so that its layers, its outputs and its files of weights are those
of the original. Only a run on real tensors goes another way: a norm takes over the work of the
nodes after it, and they pass its result on.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from bnorm.activations import Activation
from bnorm.keras import activating, compat, depthwise
from bnorm.keras.layer import BatchNormalization


class _Node(NamedTuple):
    operation: Any
    inputs: list[Any]
    """The tensors among the operation's arguments."""
    keywords: dict[str, Any]
    output: Any


class Fusion(NamedTuple):
    """One call of a norm, with the add and the activation that it takes over, if any. A node is
    given by its position in the order in which Keras runs them."""

    layer: BatchNormalization
    norm_node: int
    add_node: int | None
    activation_node: int | None
    activation: Activation | None


def _tensors(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


class _Graph:
    """The nodes of a functional model, recorded from one run on symbolic tensors."""

    def __init__(self, graph: Any) -> None:
        self.nodes: list[_Node] = []
        self._outputs = _tensors(compat.run_graph(graph, graph.inputs, call_fn=self._record))
        self._readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for tensor in node.inputs:
                self._readers[id(tensor)].append(position)

    def _record(self, operation: Any, *given: Any, **keywords: Any) -> Any:
        output = operation(*given, **keywords)
        self.nodes.append(_Node(operation, _tensors([given, keywords]), keywords, output))
        return output

    def _only_reader(self, position: int) -> int | None:
        """The one node that reads this one's output, or None if the two cannot be fused: something
        else needs that output, either has an activity regularizer, or the dtypes differ."""
        node = self.nodes[position]
        readers = self._readers[id(node.output)]
        if len(readers) != 1 or any(node.output is output for output in self._outputs):
            return None
        reader = self.nodes[readers[0]]
        if any(getattr(n.operation, "activity_regularizer", None) for n in (node, reader)):
            return None
        own = node.output.dtype
        dtypes = {getattr(reader.operation, "compute_dtype", own)}
        dtypes |= {tensor.dtype for tensor in _tensors([reader.inputs, reader.output])}
        return readers[0] if dtypes == {own} else None

    def _is_add(self, norm: int, position: int) -> bool:
        """Whether the node at `position` is an add that the norm can take as its residual."""
        node, layer = self.nodes[position], self.nodes[norm].operation
        # The norm waits for its residual, and a shared one must still update in the same order.
        between = (other.operation for other in self.nodes[norm + 1 : position])
        return (
            activating.class_name(node.operation) == "Add"
            and self.nodes[norm].keywords.get("residual") is None
            and [tensor.shape for tensor in node.inputs] == [node.output.shape] * 2
            and not any(layer in compat.layers_within(operation) for operation in between)
        )

    def _fusion(self, norm: int, taken: set[int | None]) -> Fusion:
        layer, add, reader = self.nodes[norm].operation, None, self._only_reader(norm)
        if layer.activation is not None or layer.runs_keras_code:
            reader = None
        if reader is not None and reader not in taken and self._is_add(norm, reader):
            add, reader = reader, self._only_reader(reader)
        activation = (
            None if reader is None else activating.of_operation(self.nodes[reader].operation)
        )
        return Fusion(layer, norm, add, reader if activation else None, activation)

    def fusions(self) -> list[Fusion]:
        """A fusion for each call of a norm. Of two norms that meet in an add, the later takes
        it."""
        fusions: list[Fusion] = []
        for position, node in reversed([*enumerate(self.nodes)]):
            if type(node.operation) is BatchNormalization:
                fusions.append(self._fusion(position, {fusion.add_node for fusion in fusions}))
        return fusions[::-1]

    def convolutions(self) -> dict[int, Any]:
        """The depthwise convolutions that bnorm can run and whose output goes to a norm, by the
        positions of their nodes."""
        return {
            position: node.operation
            for position, node in enumerate(self.nodes)
            if depthwise.supports(node.operation)
            and any(
                type(self.nodes[reader].operation) is BatchNormalization
                for reader in self._readers[id(node.output)]
            )
        }


class _Waiting:
    """Stands for the output of a norm that runs when its residual is there."""

    def __init__(self, x: Any, norm: Callable[..., Any]) -> None:
        self.x, self.norm = x, norm


class _Activated:
    """Tells the activation's node that its work is done."""

    def __init__(self, y: Any) -> None:
        self.y = y


def _finish(fusion: Fusion, norm: Callable[..., Any], **residual: Any) -> Any:
    y = norm(fused_activation=fusion.activation, **residual)
    return _Activated(y) if fusion.activation else y


def _at_norm(fusion: Fusion, layer: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    norm = functools.partial(layer, *given, **keywords)
    if fusion.add_node is None:
        return _finish(fusion, norm)
    return _Waiting(given[0] if given else keywords["inputs"], norm)


def _at_add(fusion: Fusion, add: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    leaves = [leaf for leaf in keras.tree.flatten([given, keywords]) if leaf is not None]
    waiting, residual = sorted(leaves, key=lambda leaf: not isinstance(leaf, _Waiting))
    # The add may broadcast sizes that the graph did not know, and it joins masks in its own way.
    has_masks = any(compat.get_keras_mask(t) is not None for t in (waiting.x, residual))
    shape = tuple(residual.shape)
    if tuple(waiting.x.shape) == shape and None not in shape and not has_masks:
        return _finish(fusion, waiting.norm, residual=residual)
    z = waiting.norm()
    given, keywords = keras.tree.map_structure(
        lambda a: z if a is waiting else a, (given, keywords)
    )
    return add(*given, **keywords)


def _at_activation(
    fusion: Fusion, activation: Callable[..., Any], *given: Any, **keywords: Any
) -> Any:
    for leaf in keras.tree.flatten([given, keywords]):
        if isinstance(leaf, _Activated):
            return leaf.y
    return activation(*given, **keywords)


def _at_convolution(layer: Any, usual: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
    y = depthwise.run(layer, given[0] if given else keywords["inputs"])
    return usual(*given, **keywords) if y is None else y


class FusedRun:
    """Takes the place of the method with which Keras runs a graph."""

    def __init__(self, graph: Any) -> None:
        recorded = _Graph(graph)
        self._graph, self.fusions = graph, recorded.fusions()
        self.convolutions = recorded.convolutions()
        self._names = [node.operation.name for node in recorded.nodes]
        self._roles = {
            node: functools.partial(role, fusion)
            for fusion in self.fusions
            for node, role in (
                (fusion.norm_node, _at_norm),
                (fusion.add_node, _at_add),
                (fusion.activation_node, _at_activation),
            )
        }
        for node, layer in self.convolutions.items():
            self._roles[node] = functools.partial(_at_convolution, layer)

    def __call__(
        self, inputs: Any, operation_fn: Callable[[Any], Any] = lambda op: op, **others: Any
    ) -> Any:
        if others or _tensors(inputs):  # Keras is cloning the model, or asking for its shapes.
            return compat.run_graph(self._graph, inputs, operation_fn, **others)
        position = -1

        def in_its_role(operation: Any) -> Any:
            nonlocal position
            position += 1
            if operation.name != self._names[position]:
                raise RuntimeError(f"Keras {keras.__version__} runs a graph in a way new to bnorm")
            role, usual = self._roles.get(position), operation_fn(operation)
            return usual if role is None else functools.partial(role, usual)

        return compat.run_graph(self._graph, inputs, in_its_role)


def fuse(model: Any) -> None:
    """Makes the model run its graph through a `FusedRun`, if it has a graph."""
    if (graph := compat.graph_of(model)) is not None:
        compat.replace_run(graph, FusedRun(graph))
