"""`moments`, and their merge."""

from typing import Any

import numpy as np

from bnorm.arrays.call import Call, Calls, Request, Roles
from bnorm.arrays.convert import as_mask
from bnorm.arrays.forward import Axis
from bnorm.core import call, checks, formulas
from bnorm.core.channels import Channels
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.layout import memory_order

_ROLES = Roles("moments", frozenset({"moments"}))


class Moments:
    """Per-channel statistics in float64. `a + b` gives those of both sets of values together.

    Attributes:
        count: The number of values in each channel. If it is 0, so are `mean` and `var`.
        mean: The mean of each channel.
        var: The biased variance, which divides by `count`.
    """

    def __init__(self, count: int, mean: Any, var: Any, *, mean_low: Any = None) -> None:
        """`mean_low` is what rounding to float64 took from the mean. It keeps merges exact."""
        self.count = checks.integer("count", count)
        checks.number("count", count, low=0)
        self.mean: Array = np.array(mean, FLOAT64)
        self.var: Array = np.array(var, FLOAT64)
        self.mean_low = (
            np.zeros_like(self.mean) if mean_low is None else np.array(mean_low, FLOAT64)
        )
        checks.same_shape("var", self.var.shape, "mean", self.mean.shape)
        checks.same_shape("mean_low", self.mean_low.shape, "mean", self.mean.shape)

    def _fields(self) -> Any:
        size: Any = np.float64(self.count)
        return formulas.Moments(size, self.mean, self.mean_low, self.var)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        checks.same_shape("the right mean", other.mean.shape, "the left", self.mean.shape)
        with np.errstate(all="ignore"):
            m = formulas.merge(self._fields(), other._fields())
        return Moments(self.count + other.count, m.mean, m.var, mean_low=m.mean_low)

    def __radd__(self, other: int) -> "Moments":
        """Lets `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean!r}, var={self.var!r})"


def _new_call(request: Request, axis: tuple[int, ...]) -> tuple[Call, Channels]:
    specs, x = request.specs(), request.arrays["x"]
    arranged = call.arrange("batch", x.shape, axis, memory_order(x.shape, x.strides), {})
    decision = call.decide("moments", specs, {"moments": FLOAT64}, arranged)
    return request.call(arranged, decision), arranged.channels


_calls = Calls(_new_call)


def moments(x: Any, *, axis: Axis = 1, mask: Any = None, backend: str | None = None) -> Moments:
    """The count, mean and biased variance of each channel of `x`, in one pass.

    `x`, `axis`, `mask` and `backend` are as for `forward`.
    """
    operands: list[Any] = [x, None if mask is None else as_mask(mask), None]
    prepared, channels = _calls.find(operands, _ROLES, backend, (checks.integers("axis", axis),))
    prepared.run(operands)
    shape = tuple(channels.kept[a] for a in channels.axes)
    size, mean, mean_low, var = (channels.arranged(row).reshape(shape) for row in operands[-1])
    return Moments(int(size.max(initial=0)), mean, var, mean_low=mean_low)
