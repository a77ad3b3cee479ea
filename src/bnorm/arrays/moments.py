"""The public `moments`, which measures each channel, and `Moments`, whose results can be merged."""

from typing import Any

import numpy as np

from bnorm.arrays.call import ArrayCall, ArrayCalls, CallMetadata, Roles
from bnorm.arrays.convert import as_array, as_mask
from bnorm.arrays.forward import Axis
from bnorm.core import call, checks, formulas
from bnorm.core.channels import Channels
from bnorm.core.dtypes import FLOAT64, Array, Shape, native_float
from bnorm.core.layout import memory_order

_ROLES = Roles("moments", frozenset({"moments"}))


def _checked_count(count: Any, shape: Shape) -> Any:
    if np.ndim(count) == 0:
        checks.number("count", checks.integer("count", count), low=0)
        return int(count)
    counts = np.array(count)
    if counts.dtype.kind not in "iu":
        raise TypeError(f"count has dtype {counts.dtype}, but must hold integers")
    checks.same_shape("count", counts.shape, "mean", shape)
    checks.number("count", counts.min(initial=0), low=0)
    return counts.astype(np.int64)


class Moments:
    """Per-channel statistics in float64. `a + b` gives those of both sets of values together.

    Attributes:
        count: The number of values in each channel: an `int`, or where values were to be skipped an
            array. Where it is 0, so are `mean` and `var`.
        mean: The mean of each channel.
        var: The biased variance, which divides by `count`.
    """

    def __init__(self, count: Any, mean: Any, var: Any, *, mean_low: Any = None) -> None:
        """`mean_low` is what rounding to float64 took from the mean. It keeps merges exact."""
        self.mean: Array = np.array(mean, FLOAT64)
        self.count: Any = _checked_count(count, self.mean.shape)
        self.var: Array = np.array(var, FLOAT64)
        low = np.zeros_like(self.mean) if mean_low is None else mean_low
        self.mean_low = np.array(low, FLOAT64)
        checks.same_shape("var", self.var.shape, "mean", self.mean.shape)
        checks.same_shape("mean_low", self.mean_low.shape, "mean", self.mean.shape)

    @property
    def std(self) -> Array:
        """The square root of `var`."""
        return np.asarray(np.sqrt(self.var))

    def _fields(self) -> Any:
        size: Any = np.asarray(self.count, FLOAT64)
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
        return f"Moments(count={self.count!r}, mean={self.mean!r}, var={self.var!r})"


def _new_call(
    request: CallMetadata, axis: tuple[int, ...], skips: bool
) -> tuple[ArrayCall, Channels]:
    specs, x = request.specs(), request.arrays["x"]
    arranged = call.arrange("batch", x.shape, axis, memory_order(x.shape, x.strides), {})
    # A caller's mask has to be the same for all channels, but one of the values to skip is not.
    checked = arranged._replace(axes=()) if skips else arranged
    decision = call.decide("moments", specs, {"moments": FLOAT64}, checked)
    return request.call(arranged, decision), arranged.channels


_calls = ArrayCalls(_new_call)


def _present(x: Array, hidden: Any, skip_nan: bool, mask: Any, axis: Any) -> Array:
    """Where x has a value that counts, in x's own order in memory."""
    native_float("x", x.dtype)
    present = np.ones_like(x, bool)
    if skip_nan:
        np.equal(x, x, out=present)
    if hidden is not np.ma.nomask:
        present &= ~hidden
    if mask is not None:
        checks.mask_shape(mask.shape, x.shape, checks.channel_axes(axis, x.shape))
        present &= mask
    return present


def moments(
    x: Any, *, axis: Axis = 1, mask: Any = None, skip_nan: bool = False, backend: str | None = None
) -> Moments:
    """The count, mean and biased variance of each channel of `x`, in one pass.

    `x`, `axis`, `mask` and `backend` are as for `forward`. `x` may also be a masked array, whose
    masked values are skipped, and with `skip_nan` so is every NaN. In both cases each channel has a
    count of its own.
    """
    mask = None if mask is None else as_mask(mask)
    is_masked = hasattr(x, "mask") and isinstance(x, np.ma.MaskedArray)
    if skips := checks.flag("skip_nan", skip_nan) or is_masked:
        x, hidden = (x.data, x.mask) if is_masked else (as_array("x", x), np.ma.nomask)
        with np.errstate(invalid="ignore"):
            mask = _present(x, hidden, skip_nan, mask, axis)
        # The kernels take their first guess of a mean from positions that another channel counts.
        x = np.where(mask, x, np.zeros((), x.dtype))
    operands: list[Any] = [x, mask, None]
    choices = checks.integers("axis", axis), skips
    prepared, channels = _calls.find(operands, _ROLES, backend, choices)
    prepared.run(operands)
    shape = tuple(channels.kept[a] for a in channels.axes)
    size, mean, mean_low, var = (channels.arranged(row).reshape(shape) for row in operands[-1])
    count = size.astype(np.int64) if skips else int(size.max(initial=0))
    return Moments(count, mean, var, mean_low=mean_low)
