"""What a forward pass leaves for backward."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from bnorm.arrays.dlpack import Loan
from bnorm.core.activation import Activation
from bnorm.core.call import Arrangement
from bnorm.core.dtypes import Array, DType, Shape
from bnorm.core.formulas import Statistics
from bnorm.core.options import Mode, Options

# The mode, the channel axes, x's order in memory, each parameter's name and dtype, and the options.
Kind: TypeAlias = tuple[
    Mode, tuple[int, ...], tuple[int, ...], tuple[tuple[str, DType], ...], Options
]


class ForwardSetup(NamedTuple):
    """What stays the same from one forward call to the next with the same shapes."""

    arranged: Arrangement
    backend: str
    kind: Kind
    """With `shapes`, this restates `arranged` in the form by which a backward call is looked up."""
    shapes: tuple[Shape, ...]
    """The shape of x, and then that of each parameter."""


class Saved:
    """Returned by `forward`, to be passed to `backward`.

    It owns the statistics and copies of weight and bias. It borrows `x`, `residual` and `mask`,
    which must stay unchanged until `backward`.
    """

    __slots__ = ("_activation", "_borrowed", "_loans", "_setup", "_statistics")
    _activation: Activation | None
    _borrowed: list[Array | None]
    _loans: Iterable[Loan]
    _setup: ForwardSetup
    _statistics: Array

    def _view(self, field: str, *given_as: str) -> Array:
        """A read-only view of a saved field, shaped like the parameter in `given_as`, if any."""
        check_saved(self)
        setup = self._setup.arranged
        shape, lined_up = tuple(setup.shape[a] for a in setup.axes), setup.channels.kept
        for name in setup.given.keys() & given_as:
            shape, lined_up = setup.given[name], setup.lined_up[name]
        vector = self._statistics[Statistics._fields.index(field)]
        channels = setup.channels
        if setup.options.ghost is not None:
            runs = setup.runs.number if setup.runs else 1
            lined_up, shape = (runs, *lined_up[1:]), (runs, *shape)
            channels = channels._replace(kept=lined_up)
        view = channels.as_given(vector, lined_up, shape)
        view.flags.writeable = False
        return view

    @property
    def mean(self) -> Array:
        """The mean that was used, in float64. With `ghost` its first axis has each run's."""
        return self._view("mean", "mean")

    @property
    def inv_std(self) -> Array:
        """The `1 / sqrt(var + eps)` that was used, in float64 and in the shape of `mean`."""
        return self._view("inv_std", "var", "inv_std")

    def __repr__(self) -> str:
        if not hasattr(self, "_setup"):
            return "Saved(empty)"
        arranged = self._setup.arranged
        return f"Saved(x of shape {arranged.shape}, {arranged.mode} statistics)"


def check_saved(saved: object, *, to_refill: bool = False) -> None:
    """Checks that `saved` comes from a `forward` call that finished.

    With `to_refill`, one that Ctrl-C has emptied passes too, since it still has its buffer.
    """
    if not isinstance(saved, Saved):
        raise TypeError(f"saved is a {type(saved).__name__}, but must come from bnorm.forward")
    if not hasattr(saved, "_statistics" if to_refill else "_setup"):
        raise TypeError("saved is empty, but must come from bnorm.forward, in a call that finished")
