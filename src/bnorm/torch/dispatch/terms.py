"""Core's formulas and activations as ordinary tensor operations."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core.derivative import chain
from bnorm.core.graph import replay
from bnorm.core.term import OPERATORS, Term
from bnorm.torch.options import Act

_SAME_NAME = ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "where")
_LOWERED: dict[str, Callable[..., Tensor]] = {
    **OPERATORS,
    **{op: getattr(torch, op) for op in (*_SAME_NAME, "minimum", "maximum")},
    **{op: getattr(torch, f"logical_{op}") for op in ("and", "or", "not")},
    # Beyond this threshold softplus(v) is v in float64.
    "softplus": lambda v: F.softplus(v, threshold=40),
}

# PyTorch's own, so that an exported graph holds the operators that runtimes know.
_STANDARD: dict[str, Callable[..., Tensor]] = {
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class TensorTerm(Term):
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def primitive(self, op: str, *operands: Any) -> Self:
        values = [o.tensor if isinstance(o, TensorTerm) else o for o in operands]
        return type(self)(_LOWERED[op](*values))


def _inputs(z: Tensor, constants: tuple[float, ...]) -> list[TensorTerm]:
    return [TensorTerm(z), *[TensorTerm(z.new_full((), c)) for c in constants]]


def activate(z: Tensor, act: Act | None) -> Tensor:
    if act is None:
        return z
    if act.graph is None:
        return (_STANDARD.get(act.name) or getattr(F, act.name))(z, *act.constants)
    y: Tensor = replay(act.graph, _inputs(z, act.constants)).tensor
    return y


def through_activation(dy: Tensor, z: Tensor, act: Act) -> Tensor:
    """The gradient by z, itself differentiable."""
    graph = act.resolved().function.graph
    g: Tensor = chain(graph, _inputs(z, act.constants), TensorTerm(dy)).tensor
    return g
