"""What a call consists of: its arrays, which JAX traces, and its settings, which it does not."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from bnorm.core import call
from bnorm.core.activation import Activation
from bnorm.core.options import Mode, Options
from bnorm.core.plan import LIMITS, PARAMETERS

# Arrays or their types, by the names of `bnorm.core.plan`. "numbers" has a row for each of
# `NUMBERS`, with two floats whose sum it is.
Operands: TypeAlias = Mapping[str, Any]
NUMBERS = ("eps", "momentum", *LIMITS)

_LABELS = {"mean": "running_mean", "var": "running_var"}


def label(name: str) -> str:
    return _LABELS.get(name, name)


class Settings(NamedTuple):
    training: bool
    axes: tuple[int, ...]
    activation: Activation | None
    options: Options
    axis_name: Hashable = None
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None
    backend: str = "auto"
    has_layer_rules: bool = False
    """Whether the rules are those of Flax and Keras: one value is a batch, and a mask only chooses
    what enters the statistics. It may then differ between channels, and sets no output to 0."""

    @property
    def mode(self) -> Mode:
        return self.options.mode(self.training)

    def updates(self, operands: Operands) -> bool:
        return self.training and "mean" in operands

    def arrange(self, operands: Operands) -> call.Arrangement:
        """JAX hands every array to a kernel in the order of its axes."""
        shape = operands["x"].shape
        parameters = {name: operands[name].shape for name in PARAMETERS if name in operands}
        order = tuple(range(len(shape)))
        return call.arrange(self.mode, shape, self.axes, order, parameters, self.options, label)
