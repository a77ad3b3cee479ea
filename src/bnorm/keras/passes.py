"""A layer's forward pass on each of Keras' back ends: through `bnorm.jax`, through `bnorm.torch`,
or in Keras' operators. Each returns the output and, in training, the new moving statistics."""

from typing import Any, NamedTuple

import keras
from keras import ops

from bnorm.activations import Activation
from bnorm.core import checks, formulas
from bnorm.core.options import Options
from bnorm.keras import activating

# A float32 sum of this many values, added one after another, keeps the bound in docs/accuracy.md.
_MAX_FLOAT32_SUM = 256


class LayerCall(NamedTuple):
    layer: Any
    x: Any
    training: bool
    mask: Any
    """The mask chooses only what enters the statistics, so it is None in inference. It has x's
    rank."""
    residual: Any
    activation: Activation | None

    @property
    def vectors(self) -> list[Any]:
        layer = self.layer
        variables = layer.moving_mean, layer.moving_variance, layer.gamma, layer.beta
        return [None if v is None else ops.convert_to_tensor(v) for v in variables]

    @property
    def axis(self) -> int:
        return int(self.layer.axis % len(self.x.shape))

    @property
    def is_synchronized(self) -> bool:
        return self.training and self.layer.synchronized


def _over_replicas(own: Any) -> Any:
    """Sums a value over the replicas of a distributed run. JAX needs no such sum, since under `jit`
    an array is the whole batch, wherever its parts lie."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        replica = tf.distribute.get_replica_context()
        return replica.all_reduce(tf.distribute.ReduceOp.SUM, own) if replica else own
    if keras.backend.backend() == "torch":
        from bnorm.torch.dispatch import collectives

        group, _ = collectives.describe(None)
        return collectives.Total.apply(own, group) if group else own  # type: ignore[no-untyped-call]
    return own


def _sum(values: Any, axis: int) -> Any:
    """Sums along one axis, which is kept. TensorFlow adds one value after another, so there a long
    or unknown axis is summed in float64."""
    length = values.shape[axis]
    is_long = length is None or length > _MAX_FLOAT32_SUM
    if not (is_long and keras.backend.backend() == "tensorflow"):
        return ops.sum(values, axis, keepdims=True)
    return ops.cast(ops.sum(ops.cast(values, "float64"), axis, keepdims=True), values.dtype)


def _moments(call: LayerCall, x: Any) -> tuple[Any, Any, Any, Any]:
    """The count, the mean, the variance and the deviations from the mean."""

    def total(values: Any) -> Any:
        values = values if call.mask is None else ops.where(call.mask, values, 0)
        # One axis at a time keeps the sums short.
        for axis in reversed(range(len(x.shape))):
            values = values if axis == call.axis else _sum(values, axis)
        return _over_replicas(values) if call.is_synchronized else values

    def average(values: Any) -> Any:
        return total(values) / ops.maximum(size, 1)

    channel = tuple(slice(1 if a == call.axis else None) for a in range(len(x.shape)))
    size = total(ops.ones_like(x[channel]))
    center = ops.stop_gradient(formulas.center(ops.stop_gradient(x), average))
    deviation = x - center
    low, var = formulas.about_center(deviation, average)
    return size, center + low, var, deviation - low


def in_keras_operators(call: LayerCall) -> tuple[Any, Any]:
    dtype = keras.backend.result_type(call.x.dtype, "float32")
    shape = [-1 if a == call.axis else 1 for a in range(len(call.x.shape))]
    x, running = ops.cast(call.x, dtype), None
    mean, var, gamma, beta = (
        None if vector is None else ops.reshape(ops.cast(vector, dtype), shape)
        for vector in call.vectors
    )
    if call.training:
        old, decay = (mean, var), call.layer.momentum
        size, mean, var, deviation = _moments(call, x)
        batch = map(ops.stop_gradient, (mean, var))
        new = [was * decay + now * (1 - decay) for was, now in zip(old, batch, strict=True)]
        takes = ops.logical_and(size > 0, ops.logical_and(*map(ops.isfinite, new)))
        running = [
            ops.reshape(ops.where(takes, *pair), [-1]) for pair in zip(new, old, strict=True)
        ]
    else:
        deviation = x - mean
    gain = ops.rsqrt(var + call.layer.epsilon)
    z = deviation * (gain if gamma is None else gain * gamma)
    for term in (beta, call.residual):
        z = z if term is None else z + ops.cast(term, dtype)
    return activating.apply(z, call.activation), running


def on_jax(call: LayerCall) -> tuple[Any, Any]:
    from bnorm.jax import functional

    result: tuple[Any, Any] = functional.for_a_layer(
        call.x,
        *call.vectors,
        training=call.training,
        decay=call.layer.momentum,
        mask=call.mask,
        axis=call.axis,
        eps=call.layer.epsilon,
        activation=call.activation,
        residual=call.residual,
    )
    return result


def on_torch(call: LayerCall) -> tuple[Any, Any]:
    from bnorm.torch.dispatch import collectives, functional
    from bnorm.torch.options import Settings, as_act

    group, ranks = collectives.describe(None) if call.is_synchronized else ("", 1)
    is_single = ranks == 1 and checks.is_single(tuple(call.x.shape), (call.axis,))
    if call.training and (call.mask is not None or is_single or call.layer.epsilon == 0):
        return in_keras_operators(call)
    mean, var, gamma, beta = call.vectors
    # The kernels update in place, and only `assign` may change a variable.
    running = [mean.clone(), var.clone()] if call.training else [mean, var]
    settings = Settings(call.training, (call.axis,), as_act(call.activation))
    settings = settings._replace(group=group, ranks=ranks, options=Options(unbiased=False))
    tensors = call.x, None, call.residual, *running, gamma, beta, None
    momentum, eps = 1 - call.layer.momentum, call.layer.epsilon
    return functional.normalize(tensors, momentum, eps, settings, call.layer), running


WITH_KERNELS = {"jax": on_jax, "torch": on_torch}


def run(call: LayerCall) -> tuple[Any, Any]:
    return WITH_KERNELS.get(keras.backend.backend(), in_keras_operators)(call)
