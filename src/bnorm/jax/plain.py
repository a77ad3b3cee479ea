"""The operation in JAX's own operators, for wherever the kernels cannot go.

It computes in float32, or in float64 if an operand has that type, and keeps the bound that
docs/accuracy.md states for GPUs.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bnorm.core import formulas
from bnorm.core.formulas import Moments, Running
from bnorm.core.layout import Runs
from bnorm.jax.activating import JaxTerm, activate
from bnorm.jax.settings import NUMBERS, Operands, Settings


class _Batch:
    """Takes averages over the values that share their statistics. An average has x's rank. With
    `ghost` it also keeps x's first axis, so that each sample has the average of its run."""

    def __init__(self, x: Any, mask: Any, settings: Settings) -> None:
        self._mask, self._settings, self._ghost = mask, settings, settings.options.ghost
        self._others = [a for a in range(self._ghost is not None, x.ndim) if a not in settings.axes]
        counted = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
        size = counted.sum(self._others, keepdims=True).astype(x.dtype)
        size *= math.prod(jnp.asarray(x.shape[a], x.dtype) for a in self._repeated(counted))
        if self._ghost is not None:
            size = jnp.broadcast_to(size, (x.shape[0], *size.shape[1:]))
        self.size = self._joined(size)

    def _repeated(self, counted: Any) -> list[int]:
        """The reduced axes along which `counted` is broadcast."""
        return [a for a in self._others if counted.shape[a] == 1]

    def _joined(self, own: Any) -> Any:
        """Adds up each device's sums over `axis_name`, or each sample's over its run."""
        if self._settings.axis_name is not None:
            groups = self._settings.axis_index_groups
            return lax.psum(own, self._settings.axis_name, axis_index_groups=groups)
        if self._ghost in (None, 1):
            return own
        if own.shape[0] % self._ghost == 0:
            return _sum_over_runs(own, self._ghost)
        runs = Runs.of(own.shape, self._ghost)
        alike, last = jnp.split(own, [own.shape[0] - runs.longest if runs else 0])
        return jnp.concatenate(
            [_sum_over_runs(alike, self._ghost), _sum_over_runs(last, len(last))]
        )

    def average(self, values: Any) -> Any:
        values = values if self._mask is None else jnp.where(self._mask, values, 0)
        return self._joined(values.sum(self._others, keepdims=True)) / jnp.maximum(self.size, 1)

    def moments(self, x: Any) -> tuple[Moments[Any], Any]:
        """The moments of x, and its deviations from the mean."""
        center = formulas.center(x, self.average)
        low, var = formulas.about_center(x - center, self.average)
        return Moments(jnp.broadcast_to(self.size, var.shape), center, low, var), (x - center) - low

    def for_the_update(self, moments: Moments[Any]) -> Moments[JaxTerm]:
        """The moments for the running statistics. With `ghost` they are the mean over the runs."""
        if self._ghost is None:
            return Moments(*map(JaxTerm, moments))
        samples, unbiased = moments.size.shape[0], self._settings.options.unbiased
        whole = samples // self._ghost * self._ghost
        first_of_each = slice(0, jax.core.max_dim(whole, 1), self._ghost)
        addends = formulas.of_one_run(
            Moments(*(JaxTerm(m[first_of_each]) for m in moments)), unbiased
        )
        return formulas.mean_of_runs([JaxTerm(a.array.sum(0)) for a in addends], unbiased)


def _sum_over_runs(own: Any, length: int) -> Any:
    """Gives each sample the sum over its run of `length` samples."""
    by_run = own.reshape(own.shape[0] // length, length, *own.shape[1:])
    return jnp.broadcast_to(by_run.sum(1, keepdims=True), by_run.shape).reshape(own.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives(settings: Settings, x: Any, mask: Any, xhat: Any, inv_std: Any) -> Any:
    """Gives `xhat` and `inv_std`, which are constants to JAX, their derivatives by x. JAX's own
    would go through the cube of `inv_std`, which leaves the range of floats early."""
    return xhat, inv_std


def _tangents(settings: Settings, primals: Any, tangents: Any) -> Any:
    xhat, inv_std = _with_derivatives(settings, *primals)
    average, scaled = _Batch(primals[0], primals[1], settings).average, tangents[0] * inv_std
    tilt = average(xhat * scaled)
    return (xhat, inv_std), (scaled - average(scaled) - xhat * tilt, -inv_std * tilt)


_with_derivatives.defjvp(_tangents)


def _updated(
    operands: Operands,
    old: Running[JaxTerm],
    batch: Moments[JaxTerm],
    momentum: JaxTerm,
    settings: Settings,
) -> dict[str, Any]:
    def as_stored(field: int, value: JaxTerm) -> JaxTerm:
        # XLA would drop a conversion that the next one undoes.
        stored = value.array.astype(operands[Running._fields[field]].dtype)
        return JaxTerm(lax.optimization_barrier(stored).astype(value.array.dtype))

    new, _ = formulas.update(old, batch, momentum, None, as_stored, settings.options)
    return {
        name: value.array.reshape(operands[name].shape).astype(operands[name].dtype)
        for name, value in new._asdict().items()
    }


def forward(operands: Operands, settings: Settings) -> dict[str, Any]:
    """Returns the output as "y", and the new "mean" and "var" if the call updates them."""
    dtype = functools.reduce(
        jnp.promote_types,
        [a.dtype for name, a in operands.items() if name not in ("mask", "numbers")],
        jnp.float32,
    )
    lined_up = settings.arrange(operands).lined_up
    parameters = {n: operands[n].astype(dtype).reshape(shape) for n, shape in lined_up.items()}
    sums = operands["numbers"].astype(dtype).sum(1)
    eps, momentum, *limits = (JaxTerm(sums[i]) for i in range(len(NUMBERS)))
    mask, results = operands.get("mask"), {}

    def masked(values: Any) -> Any:
        return values if mask is None or settings.has_layer_rules else jnp.where(mask, values, 0)

    x = masked(operands["x"].astype(dtype))
    if settings.training:
        batch = _Batch(x, mask, settings)
        moments, deviation = batch.moments(lax.stop_gradient(x))
        inv_std = formulas.inverse_std(JaxTerm(moments.var), eps, training=True).array
        z, _ = _with_derivatives(settings, x, mask, masked(deviation * inv_std), inv_std)
        if settings.updates(operands):
            old = Running(*(JaxTerm(lax.stop_gradient(parameters[n])) for n in Running._fields))
            results = _updated(operands, old, batch.for_the_update(moments), momentum, settings)
            if settings.options.renorm is not None:
                r, d = formulas.correction(old, Moments(*map(JaxTerm, moments)), eps, *limits)
                z = z * r.array + d.array
    else:
        z = masked(x - parameters["mean"]) * lax.rsqrt(parameters["var"] + eps.array)
    if "weight" in parameters:
        z = z * parameters["weight"]
    if "bias" in parameters:
        z = z + parameters["bias"]
    if "residual" in operands:
        z = z + operands["residual"].astype(dtype)
    y = masked(activate(masked(z), settings.activation))
    return {"y": y.astype(operands["x"].dtype), **results}
