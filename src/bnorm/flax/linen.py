"""A drop-in for `flax.linen.BatchNorm` that runs through `bnorm.jax`."""

from typing import Any

import jax.numpy as jnp
from flax import linen

from bnorm.activations import ActivationLike
from bnorm.flax import calling
from bnorm.jax.activating import resolve

__all__ = ["BatchNorm"]


class BatchNorm(linen.BatchNorm):  # type: ignore[misc]
    """`flax.linen.BatchNorm`, with its arguments, its variables and its automatic name.

    The variance is always exact, whatever `use_fast_variance` says.

    Attributes:
        activation: It follows the norm and any `residual`, in the same kernel. It is a function
            such as `nn.relu`, or anything else that `bnorm.jax.batch_norm` takes.
        unbiased, skip_nonfinite, ghost, renorm, on_single: The options of `bnorm.jax.batch_norm`.
            `unbiased` is False by default, as in Flax.
    """

    activation: ActivationLike = None
    unbiased: bool = calling.OPTIONS["unbiased"]
    skip_nonfinite: bool = calling.OPTIONS["skip_nonfinite"]
    ghost: int | None = calling.OPTIONS["ghost"]
    renorm: tuple[float, float] | None = calling.OPTIONS["renorm"]
    on_single: str = calling.OPTIONS["on_single"]

    def __post_init__(self) -> None:
        self.activation = resolve(self.activation)  # JAX's functions would not survive a copy.
        super().__post_init__()

    @linen.compact  # type: ignore[untyped-decorator]
    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        residual: Any = None,
    ) -> Any:
        """`activation(norm(x) + residual)`."""
        if calling.is_left_to_flax(self, x, residual):
            return super().__call__(x, use_running_average, mask=mask)
        training = not linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = [x.shape[axis] for axis in calling.feature_axes(x, self.axis)]
        dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        scale, bias = (
            self.param(name, initializer, shape, self.param_dtype) if is_used else None
            for name, initializer, is_used in (
                ("scale", self.scale_init, self.use_scale),
                ("bias", self.bias_init, self.use_bias),
            )
        )
        y, running = calling.normalize(
            self,
            x,
            (mean.value, var.value, scale, bias),
            training=training,
            mask=mask,
            residual=residual,
            axis_name=None if self.is_initializing() else self.axis_name,
        )
        if training and not self.is_initializing():
            mean.value, var.value = running
        return y
