"""Core's formulas and activations as ordinary tensor operations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core.derivative import chain
from bnorm.core.graph import replay
from bnorm.core.term import ArrayTerm, primitives_of
from bnorm.torch.options import Act

# Built-in activations run as PyTorch's own functions, so that an exported graph holds operators
# that runtimes know. Those not listed here have the same name in `torch.nn.functional`.
_STANDARD: dict[str, Callable[..., Tensor]] = {
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    "tanh": lambda v: torch.tanh(v),
    "sigmoid": lambda v: torch.sigmoid(v),
}


class TensorTerm(ArrayTerm):
    __slots__ = ()
    # Beyond this threshold softplus(v) is v in float64.
    functions = primitives_of(torch, softplus=lambda v: F.softplus(v, threshold=40))


def _inputs(z: Tensor, constants: tuple[float, ...]) -> list[TensorTerm]:
    return [TensorTerm(z), *[TensorTerm(z.new_full((), c)) for c in constants]]


def activate(z: Tensor, act: Act | None) -> Tensor:
    if act is None:
        return z
    if act.graph is None:
        return (_STANDARD.get(act.name) or getattr(F, act.name))(z, *act.constants)
    y: Tensor = replay(act.graph, _inputs(z, act.constants)).array
    return y


def through_activation(dy: Tensor, z: Tensor, act: Act) -> Tensor:
    """The gradient by z, itself differentiable."""
    graph = act.resolved().function.graph
    g: Tensor = chain(graph, _inputs(z, act.constants), TensorTerm(dy)).array
    return g
