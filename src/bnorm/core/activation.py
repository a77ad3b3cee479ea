"""An activation as the back ends see it: a structure that keys kernels, and run-time constants."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bnorm.core.graph import MAX_NODES, Graph, record, replay, without_nan_guard
from bnorm.core.term import (
    COMPARISONS,
    CONNECTIVES,
    TRANSCENDENTALS,
    Term,
    arity,
    conditions_of,
    where,
)

CUSTOM = "custom"
_SELECTING = {"input", "number", "where", *COMPARISONS, *CONNECTIVES}


class Function:
    """An activation's named graph, whose first input is the value and the others constants."""

    __slots__ = ("_hash", "graph", "name")

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.graph = graph
        self._hash = hash((name, graph))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and (self.name, self.graph) == (other.name, other.graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.name, self.graph)

    @property
    def only_selects(self) -> bool:
        """Whether the result is always an input or a number, so that a gradient passes or is 0."""
        return {node.op for node in self.graph} <= _SELECTING

    @property
    def is_costly(self) -> bool:
        """Whether it takes about as long as moving a value to or from memory."""
        return any(node.op in TRANSCENDENTALS for node in self.graph)

    @property
    def constants(self) -> int:
        """How many constants the graph takes."""
        return max(int(node.value) for node in self.graph if node.op == "input")


class Activation:
    """A function of one value that can be fused into a norm; see `bnorm.activations`.

    Calling it evaluates it: on an array in float64, or on the value inside your own function.
    """

    # JAX's caches refer weakly to any callable among a primitive's parameters.
    __slots__ = ("__weakref__", "constants", "function", "values")

    def __init__(self, function: Function, constants: tuple[float, ...] = ()) -> None:
        self.function = function
        self.values = constants
        self.constants = np.array(constants, np.float64) if constants else None

    def __call__(self, v: Any) -> Any:
        if isinstance(v, Term):
            return replay(self.function.graph, [v, *self.values])
        with np.errstate(all="ignore"):
            return replay(self.function.graph, [np.asarray(v, np.float64), *np.array(self.values)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.function, self.values)

    def _identity(self) -> tuple[Any, ...]:
        """What equality and the hash compare.

        A built-in activation goes by its name, since a pickle from another release may hold another
        formula for it.
        """
        return self.function if self.function.name == CUSTOM else self.function.name, self.values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        if self.function.name == CUSTOM or not self.values:
            return self.function.name
        return f"{self.function.name}({', '.join(f'{c:g}' for c in self.values)})"


def record_callable(function: Callable[[Any], Any]) -> tuple[Graph, tuple[float, ...]]:
    """Records a user's function so that NaN passes it, and returns its graph and its constants."""

    def keeping_nan(v: Any) -> Any:
        return where(v != v, v, function(v))

    try:
        return record(keeping_nan, 1, lift_numbers=True)
    except (TypeError, AttributeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        hint = "; write ops.tanh for np.tanh, and so on" if "ufunc" in str(error) else ""
        raise kind(
            "activation must be a function of one value, written with arithmetic and bnorm.ops: "
            f"{error}{hint}"
        ) from error


def check_traced(graph: Graph) -> Graph:
    """Checks that a graph from outside is one that `record_callable` could have made."""
    if not 3 <= len(graph) <= MAX_NODES:
        raise ValueError(f"an activation has {len(graph)} steps, but must have 3 to {MAX_NODES}")
    inputs = 0
    is_condition: list[bool] = []
    for op, operands, value in graph:
        conditions = conditions_of(op)
        if (
            len(operands) != (0 if op == "input" else arity(op))
            or max(operands, default=-1) >= len(is_condition)
            or any(is_condition[o] != (i < conditions) for i, o in enumerate(operands))
            or (op == "input" and value != inputs)
        ):
            raise ValueError(f"step {len(is_condition)} of an activation has the wrong operands")
        inputs += op == "input"
        is_condition.append(op in COMPARISONS or op in CONNECTIVES)
    if without_nan_guard(graph) == graph:
        raise ValueError("an activation does not pass NaN on")
    return graph


def from_callable(function: Callable[[Any], Any]) -> Activation:
    graph, constants = record_callable(function)
    return Activation(Function(CUSTOM, graph), constants)
