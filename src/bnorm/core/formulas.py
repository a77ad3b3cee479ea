"""The arithmetic of batch normalization, for every back end but the reference.

Per-channel values are float64. A mean is kept as the sum of two, `mean + mean_low`, because data
may sit so far from zero that float64 cannot place its mean within the tolerance of its spread.
"""

# mypy does not see that `==` on a type variable bound to Term gives a Term.
# mypy: disable-error-code="comparison-overlap"

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

from bnorm.core.options import Options
from bnorm.core.term import T, clip, fma, magnitude, sqrt, where


class Moments(NamedTuple, Generic[T]):
    """The count, mean and biased variance of some values of a channel. All are 0 without values."""

    size: T
    mean: T
    mean_low: T
    var: T


class Statistics(NamedTuple, Generic[T]):
    """What a channel is normalized with, and all that backward needs to know of it."""

    mean: T
    mean_low: T
    inv_std: T
    weight: T
    bias: T


class Running(NamedTuple, Generic[T]):
    mean: T
    var: T


class Correction(NamedTuple, Generic[T]):
    """Batch renormalization puts `xhat * r + d` in the place of `xhat`."""

    r: T
    d: T


class Affine(NamedTuple, Generic[T]):
    """`z = u * gain + shift` with `u = x * unit + offset`, in the type of x's arithmetic.

    `unit` is a power of two near inv_std, and `offset` is `-center * unit`, for the float nearest
    to the mean. Both products are exact, so one operation does as well as `x - center`. That keeps
    the digits of data far from zero, and `u`, being of order 1, keeps every later product in range.
    """

    offset: T
    unit: T
    gain: T
    shift: T


class Sums(NamedTuple, Generic[T]):
    """A channel's count, and its sums of `g` and `g * u`, where `g` is the gradient by `z`."""

    size: T
    g: T
    gu: T


class Slope(NamedTuple, Generic[T]):
    """`dx = (g - u * tilt - level) * weight * inv_std` under batch statistics."""

    tilt: T
    level: T


# Rounds a float64 value to the nearest finite value of the type of x's arithmetic.
Narrow = Callable[[T], T]


def is_finite(v: T) -> T:
    return magnitude(v) < math.inf


def _share(part: T, whole: T) -> T:
    """`part / whole`, or 0 if `whole` is 0."""
    return where(whole == 0, 0.0, part / whole)


def _two_sum(a: T, b: T) -> tuple[T, T]:
    """The rounded sum, and exactly what rounding took from it."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def moments_about(pivot: T, size: T, deviations: T, squares: T) -> Moments[T]:
    """The moments of `size` values, from the sums of `x - pivot` and of its square."""
    offset = _share(deviations, size)
    var = _share(squares, size) - offset * offset
    return Moments(size, *_two_sum(pivot, offset), where(var < 0, 0.0, var))


def center(x: Any, average: Callable[[Any], Any]) -> Any:
    """Finds the float nearest to the mean, on a framework's arrays that may have no float64.

    The first average can be several floats off, which is more than the spread of some data. No
    value is nearer to the mean than the center is, so `about_center` loses no digits.
    """
    rough = average(x)
    return rough + average(x - rough)


def about_center(deviation: Any, average: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Returns `mean_low` and the variance, from the deviation `x - center`."""
    low = average(deviation)
    return low, average(deviation * deviation) - low * low


def is_far(pivot: T, m: Moments[T], variances: float) -> T:
    """Whether the pivot's squared distance from the mean is more than that many variances.

    That ratio multiplies the rounding error of the sums that were taken about the pivot.
    """
    distance = (m.mean - pivot) + m.mean_low
    return distance * distance > m.var * variances


def merge(a: Moments[T], b: Moments[T]) -> Moments[T]:
    """The moments of two sets of values taken together."""
    size = a.size + b.size
    of_a, of_b = _share(a.size, size), _share(b.size, size)
    step = (b.mean - a.mean) + (b.mean_low - a.mean_low)
    # Stepping from the larger set's mean keeps the step's rounding small against the spread.
    from_a = a.size >= b.size
    mean, mean_low = _two_sum(
        where(from_a, a.mean, b.mean),
        where(from_a, a.mean_low + step * of_b, b.mean_low - step * of_a),
    )
    return Moments(
        size, mean, mean_low, a.var * of_a + b.var * of_b + (step * of_a) * (step * of_b)
    )


def inverse_std(var: T, eps: T | float, *, training: bool) -> T:
    inv_std = (var + eps) ** -0.5
    return where(var + eps == 0, 0.0, inv_std) if training else inv_std


def _averaged(old: Running[T], batch: Moments[T], momentum: T, unbiased: bool) -> Running[T]:
    """The usual update, which averages the means and the variances separately."""
    var = batch.var * (batch.size / (batch.size - 1)) if unbiased else batch.var
    new_var = (1 - momentum) * old.var + momentum * var
    return Running(
        (1 - momentum) * old.mean + momentum * batch.mean,
        where(batch.size > 1, new_var, old.var) if unbiased else new_var,
    )


def _pooled(old: Running[T], batch: Moments[T], momentum: T) -> Running[T]:
    """The moments of the old values and the batch together, where the batch's share is `momentum`.

    A momentum of 1 leaves no trace of the old values.
    """
    step = (batch.mean - old.mean) + batch.mean_low
    var = (1 - momentum) * (old.var + momentum * step * step) + momentum * batch.var
    return Running(
        where(momentum == 1, batch.mean, old.mean + momentum * step),
        where(momentum == 1, batch.var, var),
    )


def update(
    old: Running[T],
    batch: Moments[T],
    momentum: T,
    count: T | None,
    as_stored: Callable[[int, T], T],
    options: Options,
) -> tuple[Running[T], T | None]:
    """The new running statistics, as `as_stored(field, value)` rounds them, and the new count.

    The count is of values if the options say so, and otherwise of batches.
    """
    if count is not None:
        added = batch.size if options.counts_values else 1
        total = count + added
        # The first batch's share is exactly 1, also where a back end divides less exactly.
        share = where(count == 0, 1.0, added / total)
        momentum = where(share > momentum, share, momentum)
    if options.counts_values:
        exact = _pooled(old, batch, momentum)
    else:
        exact = _averaged(old, batch, momentum, options.unbiased)
    new = Running(as_stored(0, exact.mean), as_stored(1, exact.var))
    changes = batch.size > 0
    if options.skip_nonfinite:
        changes = changes & is_finite(new.mean) & is_finite(new.var)
    return (
        Running(where(changes, new.mean, old.mean), where(changes, new.var, old.var)),
        None if count is None else where(changes, total, count),
    )


def of_one_run(run: Moments[T], unbiased: bool) -> tuple[T, ...]:
    """What a run of a ghost batch adds to the totals that `mean_of_runs` takes."""
    has_values = where(run.size > 0, run.size * 0 + 1, 0.0)
    has_var = where(run.size > int(unbiased), has_values, 0.0)
    var = run.var * _share(run.size, run.size - 1) if unbiased else run.var
    return run.size, has_values, run.mean, has_var, var


# How many values `of_one_run` returns.
RUN_TOTALS = 5


def mean_of_runs(totals: Sequence[T], unbiased: bool) -> Moments[T]:
    """Moments from which `update` takes the plain mean of the runs' means and variances.

    Their size is 1 more than the runs' degrees of freedom, and so over 1 if any has a variance.
    """
    values, runs, means, runs_with_var, variances = totals
    size, var = where(runs == 0, 0.0, values - runs + 1), _share(variances, runs_with_var)
    return Moments(
        size, _share(means, runs), size * 0, var * _share(size - 1, size) if unbiased else var
    )


def correction(old: Running[T], batch: Moments[T], eps: T, r_max: T, d_max: T) -> Correction[T]:
    """Batch renormalization's `r` and `d`, clipped to their limits.

    With eps 0, a channel that has no variance and has not moved needs no correction.
    """
    spread, own = sqrt(old.var + eps), sqrt(batch.var + eps)
    step = (batch.mean - old.mean) + batch.mean_low
    return Correction(
        clip(where(own == spread, 1.0, own / spread), 1 / r_max, r_max),
        clip(where(step == 0, 0.0, step / spread), -d_max, d_max),
    )


def corrected(s: Statistics[T], by: Correction[T]) -> Statistics[T]:
    """The statistics with the correction folded into the weight and the bias.

    Nothing else has to change, because backward treats the correction as a constant.
    """
    return s._replace(weight=s.weight * by.r, bias=s.bias + s.weight * by.d)


def _unit(s: Statistics[T], narrow: Narrow[T]) -> T:
    """The power of two near inv_std that becomes `Affine.unit`."""
    size = magnitude(s.inv_std)
    # Added to 2**53 times itself, a number rounds up to a power of two, or to 0 if it is one.
    rounded = (size * 2.0**53 + size) - size * 2.0**53
    unit = where(rounded == 0, size, rounded)
    # 1 serves where the offset would overflow, and for an inv_std of 0, whose gradient needs `u`.
    reach = unit * (magnitude(s.mean) + 1)
    return where(narrow(reach * 2) > reach, unit, 1.0)


def _off_center(s: Statistics[T], narrow: Narrow[T]) -> T:
    """Returns `mean - center`. No value of x is nearer to the mean than the center is."""
    return (s.mean - narrow(s.mean)) + s.mean_low


def affine(s: Statistics[T], narrow: Narrow[T]) -> Affine[T]:
    off_center, unit = _off_center(s, narrow), _unit(s, narrow)
    gain = s.inv_std / unit * s.weight
    return Affine(
        -narrow(s.mean) * unit,
        unit,
        # A finite gain must not overflow when it is narrowed, so that 0 stays 0.
        where(is_finite(gain), narrow(gain), gain),
        where(off_center == 0, s.bias, s.bias - off_center * s.inv_std * s.weight),
    )


def scaled_deviation(x: T, a: Affine[T]) -> T:
    return fma(x, a.unit, a.offset)


def preactivation(u: T, a: Affine[T], residual: T | None) -> T:
    z = fma(u, a.gain, a.shift)
    return z if residual is None else z + residual


def by_leak(z: T, by_result: T) -> T:
    """An element's share of the gradient by the slope of a leaky ReLU."""
    return where(z > 0, 0.0, z * by_result)


def _sum_of_g_times_deviation(s: Statistics[T], sums: Sums[T], narrow: Narrow[T]) -> T:
    return sums.gu / _unit(s, narrow) - _off_center(s, narrow) * sums.g


def parameter_gradients(
    s: Statistics[T], sums: Sums[T], scale: T, narrow: Narrow[T], by: Correction[T] | None
) -> dict[str, T]:
    """Each parameter's gradient, by operand name. The last three hold for given statistics only."""
    by_deviation = _sum_of_g_times_deviation(s, sums, narrow)
    by_weight = by_deviation * s.inv_std
    gradients = {
        "dweight": (by_weight if by is None else by_weight * by.r + sums.g * by.d) * scale,
        "dbias": sums.g * scale,
        "dmean": -sums.g * s.weight * s.inv_std,
        "dinv_std": by_deviation * s.weight,
        "dvar": -0.5 * by_weight * s.weight * s.inv_std * s.inv_std,
    }
    return {name: where(sums.size == 0, 0.0, value) for name, value in gradients.items()}


def slope(s: Statistics[T], sums: Sums[T], narrow: Narrow[T]) -> Slope[T]:
    tilt = _share(_sum_of_g_times_deviation(s, sums, narrow) * s.inv_std, sums.size)
    level = _share(sums.g, sums.size) - tilt * _off_center(s, narrow) * s.inv_std
    return Slope(tilt * (s.inv_std / _unit(s, narrow)), level)


def input_gradient(g: T, u: T, a: Affine[T], through_statistics: Slope[T] | None) -> T:
    if through_statistics is not None:
        g = fma(-u, through_statistics.tilt, g - through_statistics.level)
    return g * a.gain * a.unit
