"""Turns the attributes that the layers for `linen` and `nnx` share into a call of `bnorm.jax`."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax.numpy as jnp

from bnorm.core import options
from bnorm.jax import functional

# The options of `batch_norm` that a layer takes. Flax's running variance is biased.
OPTIONS = {name: options.DEFAULTS[name] for name in options.KEYWORDS if name != "online"}
OPTIONS["unbiased"] = False


def _changed_options(layer: Any) -> dict[str, Any]:
    """The options that do not have their defaults. An older pickle may lack some."""
    held = {name: getattr(layer, name, default) for name, default in OPTIONS.items()}
    return {name: value for name, value in held.items() if value != OPTIONS[name]}


def feature_axes(x: Any, axis: int | Iterable[int]) -> tuple[int, ...]:
    """The feature axes, ascending and distinct. Flax takes them in any order, and with repeats."""
    given = axis if isinstance(axis, Iterable) else (axis,)
    if not all(-x.ndim <= a < x.ndim for a in given):
        raise ValueError(f"axis is {axis}, but x has shape {x.shape}")
    return tuple(sorted({a % x.ndim for a in given}))


def is_left_to_flax(layer: Any, x: Any, residual: Any) -> bool:
    """Whether Flax's own code has to run this call: bnorm has no complex numbers, and no statistics
    without a feature axis."""
    is_left = bool(jnp.iscomplexobj(x)) or not feature_axes(x, layer.axis)
    if is_left and (
        layer.activation is not None or residual is not None or _changed_options(layer)
    ):
        raise TypeError(
            f"x has dtype {x.dtype} and axis is {layer.axis}, "
            "but activation, residual and bnorm's options need real numbers and a feature axis"
        )
    return is_left


def _updates_in_float32(layer: Any, x: Any) -> bool:
    """Whether the running statistics are widened to float32, as they are by linen's own layer. In
    16 bits, the small steps of an update are rounded away."""
    reduced = jnp.result_type(x if layer.dtype is None else layer.dtype)
    return getattr(layer, "force_float32_reductions", True) or reduced.itemsize >= 4


def normalize(
    layer: Any,
    x: Any,
    vectors: tuple[Any, Any, Any, Any],
    *,
    training: bool,
    mask: Any,
    residual: Any,
    axis_name: Hashable,
) -> tuple[Any, tuple[Any, Any]]:
    """Returns the output and the running statistics after this call. `vectors` are the running mean
    and variance, the scale and the bias."""
    mean, var, scale, bias = vectors
    if training and _updates_in_float32(layer, x):
        mean, var = (jnp.asarray(v, jnp.promote_types(v.dtype, jnp.float32)) for v in (mean, var))
    dtype = layer.dtype
    if dtype is None:
        dtype = jnp.result_type(float, *(a for a in (x, scale, bias, residual) if a is not None))
    y, running = functional.for_a_layer(
        jnp.asarray(x, jnp.result_type(x, dtype)),
        *(mean, var, scale, bias),
        training=training,
        decay=layer.momentum,
        mask=mask,
        axis=feature_axes(x, layer.axis),
        axis_name=axis_name,
        axis_index_groups=None if axis_name is None else layer.axis_index_groups,
        eps=layer.epsilon,
        activation=layer.activation,
        residual=residual,
        **_changed_options(layer),
    )
    return y.astype(dtype), running
