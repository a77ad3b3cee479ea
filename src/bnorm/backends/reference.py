"""The definition, in plain float64 NumPy: the oracle that the other back ends are tested against.

It shares none of core's formulas and knows nothing of tiles. Only a user's own activation, which
exists as nothing but a graph, is evaluated by core.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bnorm.backends.reference_regions import RegionReference
from bnorm.core.derivative import chain
from bnorm.core.dtypes import Array
from bnorm.core.graph import replay
from bnorm.core.plan import OPERANDS, Host, Plan, Runner
from bnorm.core.region import Region

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_SELU = 1.0507009873554805, 1.6732632423543772


def _sigmoid(z: Array) -> Any:
    return np.exp(-np.logaddexp(0, -z))


def _normal_cdf(z: Array) -> Any:
    return _erfc(-z / math.sqrt(2)) / 2


def _gelu_tanh(z: Array) -> Any:
    return z * _sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))


def _gelu_tanh_slope(z: Array) -> Any:
    z = np.clip(z, -1e3, 1e3)
    t = math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)
    dt = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * z**2)
    return _sigmoid(t) + z * _sigmoid(t) * _sigmoid(-t) * dt


def _mish_slope(z: Array) -> Any:
    s = np.logaddexp(0, z)
    return np.tanh(s) + z * _sigmoid(z) / np.cosh(s) ** 2


# name: (y from z, the gradient by z from z and dy), each followed by the activation's constants.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "relu": (lambda z: np.maximum(z, 0), lambda z, dy: np.where(z <= 0, 0, dy)),
    "relu6": (lambda z: np.clip(z, 0, 6), lambda z, dy: np.where((z > 0) & (z < 6), dy, 0)),
    "hardtanh": (np.clip, lambda z, dy, low, high: np.where((z > low) & (z < high), dy, 0)),
    "leaky_relu": (
        lambda z, slope: np.where(z > 0, z, slope * z),
        lambda z, dy, slope: dy * np.where(z > 0, 1, slope),
    ),
    "elu": (
        lambda z, alpha: np.where(z <= 0, alpha * np.expm1(z), z),
        lambda z, dy, alpha: dy * np.where(z > 0, 1, alpha * np.exp(z)),
    ),
    "selu": (
        lambda z: _SELU[0] * np.where(z <= 0, _SELU[1] * np.expm1(z), z),
        lambda z, dy: dy * _SELU[0] * np.where(z > 0, 1, _SELU[1] * np.exp(z)),
    ),
    "tanh": (np.tanh, lambda z, dy: dy / np.cosh(z) ** 2),
    "sigmoid": (_sigmoid, lambda z, dy: dy * _sigmoid(z) * _sigmoid(-z)),
    "silu": (lambda z: z * _sigmoid(z), lambda z, dy: dy * _sigmoid(z) * (1 + z * _sigmoid(-z))),
    "gelu": (
        lambda z: z * _normal_cdf(z),
        lambda z, dy: dy * (_normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)),
    ),
    "gelu_tanh": (_gelu_tanh, lambda z, dy: dy * _gelu_tanh_slope(z)),
    "hardswish": (
        lambda z: np.where(z <= -3, 0, z * np.clip(z + 3, 0, 6) / 6),
        lambda z, dy: np.where(z <= -3, 0, dy * np.where(z >= 3, 1, z / 3 + 0.5)),
    ),
    "mish": (lambda z: z * np.tanh(np.logaddexp(0, z)), lambda z, dy: dy * _mish_slope(z)),
}


class _Call:
    """The operands of a call, or of one of its runs of samples.

    Tensors are seen as [channels, values], and vectors as [channels, 1].
    """

    def __init__(self, plan: Plan, given: dict[str, Any], shape: tuple[int, ...]) -> None:
        self.plan, self.given, self._shape = plan, given, shape
        self._channels = math.prod(shape[axis] for axis in plan.layout.channel_axes)
        self.x = self.tensor("x")
        self.valid = (
            self.tensor("mask") != 0 if "mask" in self.given else np.ones_like(self.x, bool)
        )
        self.count = self.valid.sum(axis=1, keepdims=True)

    def _channels_first(self, tensor: Array) -> Array:
        axes = self.plan.layout.channel_axes
        return np.moveaxis(tensor, axes, range(len(axes)))

    def tensor(self, name: str) -> Array:
        shape, axes = self._shape, self.plan.layout.channel_axes
        values = math.prod(size for axis, size in enumerate(shape) if axis not in axes)
        moved = self._channels_first(np.broadcast_to(self.given[name], shape))
        return moved.astype(np.float64, order="C").reshape(self._channels, values)

    def vector(self, name: str, absent: float = 0) -> Array:
        default = np.full(self._channels, absent)
        return np.array(self.given.get(name, default), np.float64).reshape(-1, 1)

    def store(self, name: str, values: Array) -> None:
        if name not in self.given:
            return
        target = self.given[name]
        if name in self.plan.layout.operands:
            target, values = self._channels_first(target), np.where(self.valid, values, 0)
        values = values.reshape(target.shape)
        target[...] = values + target.astype(np.float64) if name in self.plan.accumulate else values

    def total(self, values: Array) -> Array:
        total: Array = np.where(self.valid, values, 0).sum(axis=1, keepdims=True)
        return total

    def average(self, values: Array) -> Array:
        average: Array = self.total(values / np.maximum(self.count, 1))
        return average

    def moments(self) -> tuple[Array, Array, Array]:
        """The mean, what rounding took from it, and the variance."""
        mean = self.average(self.x)
        mean = mean + self.average(self.x - mean)
        mean_low = self.average(self.x - mean)
        return mean, mean_low, self.average((self.x - mean - mean_low) ** 2)

    def activation(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        function, constants = self.plan.activation, self.given.get("constants", ())
        constants = [self.vector("leak")] if "leak" in self.given else constants
        if function is None:
            return lambda z: z, lambda z, dy: dy
        if function.name not in _ACTIVATIONS:
            return (
                lambda z: replay(function.graph, [z, *constants]),
                lambda z, dy: chain(function.graph, [z, *constants], dy),
            )
        value, gradient = _ACTIVATIONS[function.name]
        return lambda z: value(z, *constants), lambda z, dy: gradient(z, dy, *constants)

    def factor(self) -> Any:
        return self.tensor("factor") if "factor" in self.given else 1

    def _normalized(self, name: str, statistics: str) -> tuple[Array, Array]:
        mean, mean_low, inv_std, weight, bias = self.given[statistics][:5, :, None]
        deviation = self.tensor(name) - mean - mean_low
        return deviation, deviation * inv_std * weight + bias

    def with_residual(self, values: Array) -> Any:
        if "residual_statistics" in self.given:
            return values * self.factor() + self._normalized("residual", "residual_statistics")[1]
        values = values * self.factor()
        return values + self.tensor("residual") if "residual" in self.given else values

    def normalized(self) -> tuple[Array, Array]:
        """`x - mean` and `z`, from the stored statistics."""
        deviation, z = self._normalized("x", "statistics")
        return deviation, z if self.plan.activates_first else self.with_residual(z)


def _runs(plan: Plan, operands: tuple[Any, ...]) -> list[_Call]:
    """Splits a call into the runs of a ghost batch. Without `ghost` there is one run."""
    named = zip(OPERANDS[plan.step], operands, strict=False)
    given = {name: operand for name, operand in named if operand is not None}
    shape, k = plan.layout.shape, plan.options.ghost
    if k is None or 0 in shape:
        return [_Call(plan, given, shape)]
    starts = range(0, max(shape[0] - k + 1, 1), k)
    records = given.keys() & {"statistics", "residual_statistics"}
    split = {name: np.split(given[name], len(starts), axis=1) for name in records}
    if "mask" in given:
        given["mask"] = np.broadcast_to(given["mask"], shape)
    runs = []
    for i, (start, stop) in enumerate(zip(starts, [*starts[1:], shape[0]], strict=True)):
        own = {name: given[name][start:stop] for name in plan.layout.operands}
        own |= {name: split[name][i] for name in records}
        runs.append(_Call(plan, given | own, (stop - start, *shape[1:])))
    return runs


def _mean_where(values: Array, counts: Array) -> Any:
    """The mean of `values` over those runs, along axis 0, for which `counts` is true."""
    return np.where(counts, values, 0).sum(axis=0) / counts.sum(axis=0)


def _new_running(call: _Call, sizes: Array, means: Array, variances: Array) -> dict[str, Array]:
    """The new running statistics and count, from the moments of each run."""
    plan, n, m = call.plan, sizes.sum(axis=0), call.given["momentum"]
    old_mean, old_var, seen = call.vector("mean"), call.vector("var"), call.vector("count")
    pools = plan.mode == "online" or plan.options.pooled
    added = n if pools else 1
    if "count" in call.given:
        m = np.maximum(m, added / (seen + added))
    if pools:
        mean = (sizes / n * means).sum(axis=0)
        var = (sizes / n * (variances + (means - mean) ** 2)).sum(axis=0)
        d = mean - old_mean
        new_mean = np.where(m == 1, mean, old_mean + m * d)
        new_var = np.where(m == 1, var, (1 - m) * (old_var + m * d * d) + m * var)
    else:
        lost = int(plan.options.unbiased)
        var = _mean_where(variances * (sizes / (sizes - lost)), sizes > lost)
        new_mean = (1 - m) * old_mean + m * _mean_where(means, sizes > 0)
        new_var = np.where((sizes > lost).any(axis=0), (1 - m) * old_var + m * var, old_var)
    new_mean, new_var = (
        new.astype(call.given[name].dtype).astype(np.float64)
        for name, new in (("mean", new_mean), ("var", new_var))
    )
    changes = n > 0
    if plan.options.skip_nonfinite:
        changes &= np.isfinite(new_mean) & np.isfinite(new_var)
    return {
        "mean": np.where(changes, new_mean, old_mean),
        "var": np.where(changes, new_var, old_var),
        "count": np.where(changes, seen + added, seen),
    }


def _moments(runs: list[_Call]) -> None:
    (call,) = runs
    call.store("moments", np.stack([call.count, *call.moments()]))


def _save(call: _Call, mean: Array, mean_low: Array, var: Array) -> None:
    """Stores a run's `statistics`. With `renorm`, their weight and bias include the correction."""
    eps = call.given["eps"]
    inv_std = call.vector("inv_std") if "inv_std" in call.given else 1 / np.sqrt(var + eps)
    if call.plan.mode != "given":
        inv_std[np.isinf(inv_std)] = 0
    weight, bias = call.vector("weight", absent=1), call.vector("bias")
    last = [weight, bias]
    if call.plan.options.renorm is not None:
        r_max = call.given["r_max"]
        d_max = call.given["d_max"]
        s = np.sqrt(call.vector("var") + eps)
        own, step = np.sqrt(var + eps), mean - call.vector("mean") + mean_low
        r = np.clip(np.where(own == s, 1, own / s), 1 / r_max, r_max)
        d = np.clip(np.where(step == 0, 0, step / s), -d_max, d_max)
        last = [weight * r, bias + weight * d, r, d]
    call.store("statistics", np.stack([mean, mean_low, inv_std, *last]))


def _forward(runs: list[_Call]) -> None:
    first, mode, new = runs[0], runs[0].plan.mode, {}
    moments = [] if mode == "given" else [run.moments() for run in runs]
    if moments and "mean" in first.given:
        means, _, variances = np.stack(moments, axis=1)
        new = _new_running(first, np.stack([run.count for run in runs]), means, variances)
    if mode != "batch":
        mean, var = (new.get(name, first.vector(name)) for name in ("mean", "var"))
        moments = [(mean, np.zeros_like(mean), var)]
    for run, own in zip(runs, moments, strict=True):
        _save(run, *own)
    for name in () if first.plan.options.paused else new:
        first.store(name, new[name])
    _output(runs)


def _output(runs: list[_Call]) -> None:
    for call in runs:
        _, z = call.normalized()
        call.store("z", z)
        y = call.activation()[0](z)
        call.store("y", call.with_residual(y) if call.plan.activates_first else y)


def _backward_of_a_run(call: _Call) -> dict[str, Array]:
    """Stores a run's gradients of tensors, and returns its share of the parameters' gradients."""
    _, _, inv_std, weight, _, *correction = call.given["statistics"][:, :, None]
    r, d = correction or (1, 0)
    deviation, z = call.normalized()
    xhat = deviation * inv_std
    z, dy = call.tensor("z") if "z" in call.given else z, call.tensor("dy")
    before, after = (1, call.factor()) if call.plan.activates_first else (call.factor(), 1)
    by_z = call.activation()[1](z, dy * after)
    g = by_z * before
    dxhat = g * weight
    direct = dxhat
    if call.plan.mode == "batch":
        direct = dxhat - call.average(dxhat) - xhat * call.average(dxhat * xhat)
    call.store("dx", direct * inv_std)
    call.store("dresidual", by_z)
    return {
        "dweight": call.total(g * (xhat * r + d)) * call.given["scale"],
        "dbias": call.total(g) * call.given["scale"],
        "dleak": call.total(np.where(z > 0, 0, z * dy * after)) * call.given["scale"],
        "dmean": call.total(-dxhat * inv_std),
        "dinv_std": call.total(dxhat * deviation),
        "dvar": call.total(-0.5 * dxhat * xhat * inv_std**2),
    }


def _backward(runs: list[_Call]) -> None:
    shares = [*map(_backward_of_a_run, runs)]
    for name in shares[0]:
        runs[0].store(name, np.sum([share[name] for share in shares], axis=0))


class _Reference:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def bind(self, host: Host) -> Runner:
        return self._run

    def _run(self, *operands: Any) -> None:
        step = {"moments": _moments, "forward": _forward, "backward": _backward}[self._plan.step]
        step = _output if self._plan.part == "output" else step
        with np.errstate(all="ignore"):
            step(_runs(self._plan, operands))

    def describe(self) -> dict[str, str]:
        return {"kernel": "reference, in float64 NumPy over whole tensors", "threads": "1"}


def prepare(plan: Plan | Region) -> _Reference | RegionReference:
    return RegionReference(plan, _Reference) if isinstance(plan, Region) else _Reference(plan)
