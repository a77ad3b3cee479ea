"""A drop-in for `flax.nnx.BatchNorm` that runs through `bnorm.jax`."""

from typing import Any

from flax import nnx

from bnorm.activations import ActivationLike
from bnorm.flax import calling
from bnorm.jax.activating import resolve
from bnorm.utilities.signatures import extending

__all__ = ["BatchNorm"]


class BatchNorm(nnx.BatchNorm):  # type: ignore[misc]
    """`flax.nnx.BatchNorm`, with its arguments and its variables.

    The variance is always exact, whatever `use_fast_variance` says.

    Args:
        activation: It follows the norm and any `residual`, in the same kernel. It is a function
            such as `nnx.relu`, or anything else that `bnorm.jax.batch_norm` takes.
        unbiased, skip_nonfinite, ghost, renorm, on_single: The options of `bnorm.jax.batch_norm`.
            `unbiased` is False by default, as in Flax.
    """

    @extending(nnx.BatchNorm.__init__)
    def __init__(
        self,
        num_features: int,
        *,
        activation: ActivationLike = None,
        unbiased: bool = calling.OPTIONS["unbiased"],
        skip_nonfinite: bool = calling.OPTIONS["skip_nonfinite"],
        ghost: int | None = calling.OPTIONS["ghost"],
        renorm: tuple[float, float] | None = calling.OPTIONS["renorm"],
        on_single: str = calling.OPTIONS["on_single"],
        **others: Any,
    ):
        super().__init__(num_features, **others)
        self.activation = resolve(activation)  # JAX's functions would not survive a copy.
        self.unbiased, self.skip_nonfinite, self.on_single = unbiased, skip_nonfinite, on_single
        self.ghost, self.renorm = ghost, renorm

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        residual: Any = None,
    ) -> Any:
        """`activation(norm(x) + residual)`."""
        mode = self.use_running_average if use_running_average is None else use_running_average
        if mode is None or calling.is_left_to_flax(self, x, residual):
            # Without a mode, this raises Flax's own error.
            return super().__call__(x, use_running_average, mask=mask)
        variables = self.mean, self.var, self.scale, self.bias
        stored: list[Any] = [None if variable is None else variable[...] for variable in variables]
        x, mean, var, scale, bias = self.promote_dtype((x, *stored), dtype=self.dtype)
        y, running = calling.normalize(
            self,
            x,
            (mean, var, scale, bias) if mode else (stored[0], stored[1], scale, bias),
            training=not mode,
            mask=mask,
            residual=residual,
            axis_name=self.axis_name,
        )
        if not mode:
            for variable, old, new in zip(variables, stored, running, strict=False):
                if new.dtype == old.dtype:
                    variable[...] = new
                else:  # Assigning to an index would round the statistics to 16 bits again.
                    variable.set_value(new)
        return y
