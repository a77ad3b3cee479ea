"""A call's options as plain values, which can key a cache and pass through `torch.compile`."""

from types import FunctionType
from typing import Any, NamedTuple

from bnorm import activations
from bnorm.core.activation import CUSTOM, Activation, Function, record_callable
from bnorm.core.graph import Graph
from bnorm.core.plan import Mode


class Act(NamedTuple):
    """An activation. A built-in one is known by its name, and has no graph here."""

    name: str
    constants: tuple[float, ...] = ()
    graph: Graph | None = None

    @staticmethod
    def of(activation: Activation) -> "Act":
        function = activation.function
        return Act(
            function.name, activation.values, function.graph if function.name == CUSTOM else None
        )

    def resolved(self) -> Activation:
        graph = self.graph or _GRAPHS[self.name]
        return Activation(Function(self.name, graph), self.constants)


_BUILT_IN = [*(getattr(activations, n)() for n in activations.NAMES), activations.gelu("tanh")]
_GRAPHS = {a.function.name: a.function.graph for a in _BUILT_IN}
_NAMED = {a.function.name: Act.of(a) for a in _BUILT_IN if a.function.name in activations.NAMES}


def as_act(activation: Any) -> Act | None:
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    if isinstance(activation, FunctionType) and activation.__module__ != activations.__name__:
        # This way there is no array, which `torch.compile` could not follow.
        graph, constants = record_callable(activation)
        return Act(CUSTOM, constants, graph)
    resolved = activations.resolve(activation)
    return None if resolved is None else Act.of(resolved)


class Options(NamedTuple):
    training: bool
    online: bool = False
    axis: tuple[int, ...] = (1,)
    activation: Act | None = None
    unbiased: bool = True
    skip_nonfinite: bool = False
    backend: str = "cpu"
    as_unfused: bool = False
    """Keep for backward only what the separate operations would, so that whatever the code around
    them may change in place, it still may."""

    @property
    def mode(self) -> Mode:
        return "given" if not self.training else "online" if self.online else "batch"
