"""A call's settings as plain values, which can key a cache and pass through `torch.compile`."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from bnorm import activations, backends
from bnorm.core import checks
from bnorm.core.activation import CUSTOM, Activation, Function, record_callable
from bnorm.core.graph import Graph, record
from bnorm.core.options import DEFAULT, Mode, Options
from bnorm.core.term import where

# The positions of a call's tensors, which travel as a plain tuple for speed.
X, MASK, RESIDUAL, MEAN, VAR, WEIGHT, BIAS, COUNT = range(8)
RUNNING = MEAN, VAR, COUNT
# The back end of a layer's call while a patch of PyTorch's function for the norm has to run.
PATCHED = "patched"


class Act(NamedTuple):
    """An activation. A built-in one is known by its name, and has no graph here."""

    name: str
    constants: tuple[float, ...] = ()
    graph: Graph | None = None
    keeps_output: bool = False
    """Whether PyTorch would keep its output for backward, rather than its input."""

    @staticmethod
    def of(activation: Activation) -> "Act":
        function = activation.function
        return Act(
            function.name, activation.values, function.graph if function.name == CUSTOM else None
        )

    @property
    def keeps_zero(self) -> bool:
        """Whether the activation is known to take 0 to 0."""
        if self.name == "hardtanh":
            return self.constants[0] <= 0 <= self.constants[1]
        return self.graph is None and self.name in _KEEP_ZERO

    def of_output(self) -> "Act":
        """The activation that backward uses when it has kept the output rather than the input.

        Its slope at `y = f(z)` equals the slope of this activation `f` at `z`.
        """
        name = f"{self.name} of output"
        return Act(name if name in _GRAPHS else self.name, self.constants)

    def resolved(self) -> Activation:
        graph = self.graph or _GRAPHS[self.name]
        return Activation(Function(self.name, graph), self.constants)


_GRAPHS = {name: a.function.graph for name, a in activations.BUILT_IN.items()}
_KEEP_ZERO = tuple(name for name, a in activations.BUILT_IN.items() if a(0.0) == 0)
_SELU = activations.SELU_SCALE, activations.SELU_SCALE * activations.SELU_ALPHA
# The graphs for `Act.of_output`. An activation whose slope depends on the sign alone needs none.
_GRAPHS |= {
    "tanh of output": record(lambda y: y - y * y * y / 3, 1)[0],
    "sigmoid of output": record(lambda y: y * y * (0.5 - y / 3), 1)[0],
    "elu of output": record(lambda y, alpha: where(y > 0, y, y * (y / 2 + alpha)), 2)[0],
    "selu of output": record(lambda y: where(y > 0, y * _SELU[0], y * (y / 2 + _SELU[1])), 1)[0],
}
_NAMED = {name: Act.of(activations.BUILT_IN[name]) for name in activations.NAMES}


def as_act(activation: Any) -> Act | None:
    """Turn whatever a caller may pass as `activation` into an `Act`, or None for no activation."""
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    if isinstance(activation, FunctionType) and activation.__module__ != activations.__name__:
        # `activations.resolve` would make an array, which `torch.compile` could not follow.
        graph, constants = record_callable(activation)
        return Act(CUSTOM, constants, graph)
    resolved = activations.resolve(activation)
    return None if resolved is None else Act.of(resolved)


class Settings(NamedTuple):
    """All that a call depends on, but for its tensors, eps and momentum."""

    training: bool
    axis: tuple[int, ...] = (1,)
    activation: Act | None = None
    backend: str = backends.AUTO
    saves_like_pytorch: bool = False
    """Keep for backward only what the separate operations would, so that whatever the code around
    them may change in place, it still may."""
    group: str = ""
    """The name of the process group whose batches are joined."""
    ranks: int = 1
    options: Options = DEFAULT

    @property
    def mode(self) -> Mode:
        return self.options.mode(self.training)

    @property
    def in_effect(self) -> Options:
        """The options that change the result, beyond the running statistics."""
        return self.options.in_effect(self.mode, False)

    def with_options(self, **changes: Any) -> "Settings":
        return self._replace(options=self.options._replace(**changes))

    def without_limits(self) -> "Settings":
        """These settings with fixed limits for `renorm`, so that other limits are the same kind."""
        return self._replace(options=self.options.without_limits())

    def for_input(self, x: Any) -> "Settings":
        """The settings for `x`. If `on_single` applies to it, they are out of training and paused.

        That never holds for a synchronized batch, which is joined with the other ranks' instead.
        """
        if self.options.on_single != "running" or self.ranks > 1 or not isinstance(x, Tensor):
            return self
        axes = checks.channel_axes(self.axis, tuple(x.shape))
        if self.options.mode_for(self.training, tuple(x.shape), axes) == self.mode:
            return self
        return self.with_options(paused=True)._replace(training=False)

    @property
    def reads_statistics(self) -> bool:
        """Whether the result depends on the running statistics, which later calls may change."""
        return self.mode != "batch" or self.options.renorm is not None


class NormCall(NamedTuple):
    """All that a layer brings to a call."""

    vectors: tuple[Any, ...]
    """The running mean and variance, the weight, the bias and the running count."""
    counter: Any
    """The layer's `num_batches_tracked`, or None if this call is not counted."""
    momentum: Any
    eps: float
    settings: Settings
    padding: Any = None
    """The `BlockMask` of the `mask` block that the layer is in, or None."""
    afterwards: tuple[Callable[[], None], ...] = ()
    """What is left to do once the call has run. Until then, describing it has changed nothing."""

    def finish(self) -> None:
        for step in self.afterwards:
            step()
