"""What a call consists of: its arrays, which JAX traces, and its settings, which it does not."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from bnorm.core import call
from bnorm.core.activation import Activation
from bnorm.core.options import Mode, Options
from bnorm.core.plan import LIMITS, PARAMETERS, RUNNING

# Operands are arrays, or their shapes and dtypes, under the names of `bnorm.core.plan`. The operand
# "numbers" has a row for each of `NUMBERS`, with two floats whose sum is that number.
Operands: TypeAlias = Mapping[str, Any]
NUMBERS = ("eps", "momentum", *LIMITS)


def label(name: str) -> str:
    """An operand's name among the parameters of `batch_norm`, which is also its name in errors."""
    return RUNNING.get(name, name)


class Settings(NamedTuple):
    training: bool
    axes: tuple[int, ...]
    activation: Activation | None
    options: Options
    axis_name: Hashable = None
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None
    backend: str = "auto"
    has_layer_rules: bool = False
    """Whether the rules of Flax and Keras apply. There a single value can be a batch, and a mask
    only chooses what enters the statistics: it may differ between channels, and zeroes no
    output."""

    @property
    def mode(self) -> Mode:
        return self.options.mode(self.training)

    def updates(self, operands: Operands) -> bool:
        """Whether the call updates the running statistics."""
        return self.training and "mean" in operands

    def arrange(self, operands: Operands) -> call.Arrangement:
        """How the parameters line up with x. JAX hands every array to a kernel in C order."""
        shape = operands["x"].shape
        parameters = {name: operands[name].shape for name in PARAMETERS if name in operands}
        order = tuple(range(len(shape)))
        return call.arrange(self.mode, shape, self.axes, order, parameters, self.options, label)
