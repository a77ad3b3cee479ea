"""Records a function as plain data, so that it can be compared, stored and replayed."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from bnorm.core.term import COMPARISONS, CONNECTIVES, Term, apply, conditions_of

# Compile time grows with a function's length; this many steps take a few seconds.
MAX_NODES = 1000


class Node(NamedTuple):
    """One step of a graph, which applies `op` to the earlier nodes at the positions `operands`.

    An "input" node holds its position among the inputs in `value`, and a "number" node its number.
    """

    op: str
    operands: tuple[int, ...] = ()
    value: float = 0


# The last node is the result.
Graph: TypeAlias = tuple[Node, ...]


class _Recorder:
    def __init__(self, lift_numbers: bool, inputs: int) -> None:
        self.nodes = [Node("input", value=position) for position in range(inputs)]
        self.inputs = inputs
        self.lifted: list[float] | None = [] if lift_numbers else None

    def add(self, node: Node) -> "_Traced":
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"the function takes more than {MAX_NODES} steps")
        self.nodes.append(node)
        return _Traced(self, len(self.nodes) - 1)

    def number(self, operand: Any) -> "_Traced":
        """`operand` as a traced number. A condition counts as 0 or 1."""
        if isinstance(operand, _Traced):
            if operand.recorder is not self:
                raise TypeError("a traced value was kept from another call of the function")
            return operand.primitive("where", operand, 1, 0) if operand.is_condition else operand
        if getattr(operand, "shape", None) == () and hasattr(operand, "__array_interface__"):
            operand = operand.item()
        if not isinstance(operand, numbers.Real):
            raise TypeError(f"expected the traced value or a number, got {type(operand).__name__}")
        if self.lifted is None:
            return self.add(Node("number", value=float(operand)))
        self.lifted.append(float(operand))
        return self.add(Node("input", value=self.inputs + len(self.lifted) - 1))

    def condition(self, operand: Any) -> "_Traced":
        if isinstance(operand, _Traced) and operand.recorder is self and operand.is_condition:
            return operand
        raise TypeError("a condition must be a comparison of the traced value, such as v > 0")


class _Traced(Term):
    __slots__ = ("index", "recorder")

    def __init__(self, recorder: _Recorder, index: int) -> None:
        self.recorder = recorder
        self.index = index

    @property
    def is_condition(self) -> bool:
        op = self.recorder.nodes[self.index].op
        return op in COMPARISONS or op in CONNECTIVES

    def primitive(self, op: str, *operands: Any) -> Self:
        recorder = self.recorder
        conditions = conditions_of(op)
        traced = [recorder.condition(operand) for operand in operands[:conditions]]
        traced += [recorder.number(operand) for operand in operands[conditions:]]
        return type(self)(recorder, recorder.add(Node(op, tuple(t.index for t in traced))).index)


def record(
    function: Callable[..., Any], inputs: int, *, lift_numbers: bool = False
) -> tuple[Graph, tuple[float, ...]]:
    """The graph of `function`, and the values of its lifted numbers.

    With `lift_numbers`, each number in the function becomes a further input, so that functions
    which differ only in their constants have equal graphs.
    """
    recorder = _Recorder(lift_numbers, inputs)
    result = recorder.number(function(*(_Traced(recorder, i) for i in range(inputs))))
    return tuple(recorder.nodes[: result.index + 1]), tuple(recorder.lifted or ())


def without_nan_guard(graph: Graph) -> Graph:
    """The graph of `f` if `graph` computes `where(v != v, v, f(v))`, and otherwise `graph`."""
    op, operands, _ = graph[-1]
    guarded = graph[1:2] == (Node("ne", (0, 0)),) and (op, operands[:2]) == ("where", (1, 0))
    return graph[: operands[2] + 1] if guarded else graph


def replay(graph: Graph, inputs: Sequence[Any]) -> Any:
    """The graph's result on `inputs`, which are arrays, numbers or terms."""
    values: list[Any] = []
    for op, operands, value in graph:
        if op == "input":
            values.append(inputs[int(value)])
        elif op == "number":
            values.append(value)
        else:
            values.append(apply(op, *(values[index] for index in operands)))
    return values[-1]
