"""What a forward pass leaves for backward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bnorm.arrays.channels import Channels
from bnorm.core.activation import Activation
from bnorm.core.dtypes import Array, DType, Shape
from bnorm.core.formulas import Statistics
from bnorm.core.plan import Mode


class Parameter(NamedTuple):
    shape: Shape
    lined_up: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Setup:
    """What stays the same from one forward call of a kind to the next. Compared by identity."""

    mode: Mode
    shape: Shape
    axes: tuple[int, ...]
    channels: Channels
    parameters: Mapping[str, Parameter]
    backend: str


class Saved:
    """Returned by `forward`, to be passed to `backward`.

    It owns the statistics and copies of weight and bias. It borrows `x`, `residual` and `mask`,
    which must stay unchanged until `backward`.
    """

    __slots__ = ("_activation", "_borrowed", "_setup", "_statistics")
    _activation: Activation | None
    _borrowed: list[Array | None]
    _setup: Setup
    _statistics: Array

    def _view(self, field: str, *given_as: str) -> Array:
        check_saved(self)
        setup = self._setup
        shape, lined_up = tuple(setup.shape[a] for a in setup.axes), setup.channels.kept
        for name in setup.parameters.keys() & given_as:
            shape, lined_up, _ = setup.parameters[name]
        vector = self._statistics[Statistics._fields.index(field)]
        view = setup.channels.as_given(vector, lined_up, shape)
        view.flags.writeable = False
        return view

    @property
    def mean(self) -> Array:
        """The mean that was used, in float64."""
        return self._view("mean", "mean")

    @property
    def inv_std(self) -> Array:
        """The `1 / sqrt(var + eps)` that was used, in float64."""
        return self._view("inv_std", "var", "inv_std")

    def __repr__(self) -> str:
        if not hasattr(self, "_setup"):
            return "Saved(empty)"
        return f"Saved(x of shape {self._setup.shape}, {self._setup.mode} statistics)"


def check_saved(saved: object, *, to_refill: bool = False) -> None:
    """One that Ctrl-C has emptied still has its buffer, and can be filled again."""
    if not isinstance(saved, Saved):
        raise TypeError(f"saved is a {type(saved).__name__}, but must come from bnorm.forward")
    if not hasattr(saved, "_statistics" if to_refill else "_setup"):
        raise TypeError("saved is empty, but must come from bnorm.forward, in a call that finished")
