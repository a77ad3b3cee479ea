"""`batch_norm` for JAX. It checks a call, prepares its operands, and hands them to `primitives` or,
if tracing already rules out the kernels, to plain operators."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnorm.activations import ActivationLike
from bnorm.core import call, checks, options
from bnorm.core.dtypes import native_float
from bnorm.jax import activating, paths, primitives
from bnorm.jax.norm import NormOperation
from bnorm.jax.settings import Operands, Settings, label

_ARRAYS = ("x", "mean", "var", "weight", "bias", "residual", "mask")


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} {checks.ON_MASKED_ARRAYS}")
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind} that does not form a JAX array: {error}") from None


def _is_traced(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer) and value.shape != ():
        raise TypeError(f"{name} has shape {value.shape}, but must be a number")
    return isinstance(value, jax.core.Tracer)


def _concrete(value: Any) -> Any:
    """Turns a JAX array that is not traced into NumPy's, which the checks take."""
    is_known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if is_known else value


def _numbers(eps: Any, momentum: Any, limits: Any) -> Any:
    """Checks the scalars and packs them into the operand "numbers". A traced value cannot be
    checked, so 1 stands in for it until the checks are done."""
    is_pair = isinstance(limits, tuple | list) and len(limits) == 2
    given = [momentum, *(limits if is_pair else options.ANY_LIMITS)]
    names = "momentum", "renorm's r_max", "renorm's d_max"
    traced = [*map(_is_traced, names, given)]
    known = [1.0 if is_traced else _concrete(v) for v, is_traced in zip(given, traced, strict=True)]
    checked = checks.limits("renorm", known[1:] if is_pair or limits is None else limits)
    values = checks.eps(_concrete(eps)), checks.momentum(known[0]), *(checked or ())
    numbers = _as_pairs(values, jax.dtypes.canonicalize_dtype(float))
    for row, (value, is_traced) in enumerate(zip(given, traced, strict=True), 1):
        if is_traced:
            value = jnp.asarray(jax.lax.stop_gradient(value), numbers.dtype)
            numbers = jnp.asarray(numbers).at[row, 0].set(value)
    return numbers


@functools.lru_cache(256)
def _as_pairs(values: tuple[float, ...], dtype: Any) -> Any:
    """Splits each value into its rounding to `dtype` and the remainder, a row for each."""
    with np.errstate(all="ignore"):
        high = np.array(values).astype(dtype)
        low = np.where(np.isfinite(high), np.array(values) - high, 0).astype(dtype)
    return np.stack([high, low], 1)


def _groups(groups: Any, axis_name: Hashable) -> tuple[tuple[int, ...], ...] | None:
    if groups is None:
        return None
    if axis_name is None:
        raise ValueError("axis_index_groups is given, but axis_name is None")
    return tuple(tuple(checks.integer("axis_index_groups", i) for i in group) for group in groups)


def _checked(given: SimpleNamespace) -> tuple[Operands, Settings]:
    """Checks all arguments of `batch_norm`, but leaves the arrays' shapes to `prepared`."""
    backend, axis_name, keywords = given.backend, given.axis_name, given.keywords
    if given.x is None:
        raise TypeError("x is None, but must be an array")
    if isinstance(given.training, jax.core.Tracer):
        raise TypeError("training is traced, but must be True or False; make it a static argument")
    if backend is not None and (not isinstance(backend, str) or backend not in paths.BACKENDS):
        raise ValueError(f"backend is {backend!r}, but must be 'auto' or 'plain'")
    arrays = {name: getattr(given, label(name)) for name in _ARRAYS}
    operands = {n: _as_array(label(n), a) for n, a in arrays.items() if a is not None}
    limits = keywords.get("renorm")
    operands["numbers"] = _numbers(given.eps, given.momentum, limits)
    keywords |= {} if limits is None else {"renorm": options.ANY_LIMITS}
    chosen = options.checked(keywords, "batch_norm")
    if chosen.online:
        raise ValueError("online is True, but bnorm.jax has no online statistics")
    if axis_name is not None:
        chosen.check_synchronized()
    return operands, Settings(
        checks.flag("training", _concrete(given.training)),
        checks.integers("axis", given.axis),
        activating.resolve(given.activation),
        chosen,
        tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        _groups(given.axis_index_groups, axis_name),
        backend or "auto",
    )


def _is_whole_batch(settings: Settings) -> bool:
    """Whether no other batch along `axis_name` joins this one's statistics."""
    if settings.axis_index_groups is not None:
        return all(len(group) == 1 for group in settings.axis_index_groups)
    return settings.axis_name is None or bool(jax.lax.axis_size(settings.axis_name) == 1)


def _in_floats(name: str, array: Any) -> Any:
    if name == "mask":
        return array.astype(bool)
    return array.astype(jax.dtypes.canonicalize_dtype(native_float(label(name), array.dtype)))


def prepared(given: Operands, settings: Settings) -> tuple[Operands, Settings]:
    """Checks the arrays' dtypes and shapes, and returns the operands and settings as they will run.
    The mask then has x's rank, and every parameter has a value for each channel."""
    operands = {name: _in_floats(name, array) for name, array in given.items()}
    shape, chosen, training = operands["x"].shape, settings.options, settings.training
    axes = checks.channel_axes(
        settings.axes[0] if len(settings.axes) == 1 else settings.axes, shape
    )
    checks.statistics({name: a.dtype for name, a in operands.items()}, settings.mode)
    chosen.check_running_statistics("mean" in operands or not training)
    is_whole_batch = training and _is_whole_batch(settings)
    if is_whole_batch:
        training = chosen.mode_for(training, shape, axes) == "batch"
    settings = settings._replace(training=training, axes=axes)
    arranged = settings.arrange(operands)
    settings = settings._replace(options=arranged.options)
    if not training:
        settings = settings._replace(axis_name=None, axis_index_groups=None)

    if "residual" in operands:
        checks.same_shape("residual", operands["residual"].shape, "x", shape)
    if "mask" in operands:
        fixed = () if settings.has_layer_rules else axes
        lined_up = checks.mask_shape(operands["mask"].shape, shape, fixed)
        operands["mask"] = operands["mask"].reshape(lined_up)
    elif training and is_whole_batch and not settings.has_layer_rules:
        checks.enough_to_train(shape, axes, arranged.options.ghost)
    return operands | _broadcast(operands, arranged), settings


def _broadcast(operands: Operands, arranged: call.Arrangement) -> dict[str, Any]:
    """The parameters, broadcast to one shape, or {} if each already has the channels' shape. Given
    statistics and their weight and bias may each vary along different axes."""
    channels = tuple(arranged.shape[a] for a in arranged.axes)
    if all(shape == channels for shape in arranged.given.values()):
        return {}
    varying = {*arranged.axes, *arranged.channels.axes}
    kept = [size if a in varying else 1 for a, size in enumerate(arranged.shape)]
    return {
        name: jnp.broadcast_to(operands[name].reshape(shape), kept)
        for name, shape in arranged.lined_up.items()
    }


# It is inlined, so that `fuse` finds the primitive in one jaxpr with what follows it.
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _batch_norm(given: Operands, settings: Settings) -> Any:
    operands, settings = prepared(given, settings)
    norm = NormOperation(settings)
    if not norm.reason_against_kernels(operands):
        return primitives.run(norm, operands)
    forward = norm.plain
    if mesh := paths.mesh_with_explicit_axes(operands):
        # XLA shards all that lies between, and each result is sharded like its operand.
        sources = {"y": "x"} | {
            name: name for name in ("mean", "var") if settings.updates(operands)
        }
        specs = {name: jax.typeof(operands[own]).sharding.spec for name, own in sources.items()}
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(forward, axes=mesh.explicit_axes, out_sharding=specs)(
                operands
            )
    return forward(operands)


def run(operands: Operands, settings: Settings) -> tuple[Any, tuple[Any, Any]]:
    # JAX's transfer guard allows only an explicit transfer to the device.
    if not isinstance(operands["x"], jax.core.Tracer):
        operands = {**operands, "numbers": jax.device_put(operands["numbers"])}
    results = {**operands, **_batch_norm(operands, settings)}
    return results["y"], (results.get("mean"), results.get("var"))


def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool,
    axis: int | tuple[int, ...] = -1,
    axis_name: Hashable = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    momentum: Any = 0.1,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    residual: Any = None,
    mask: Any = None,
    backend: str | None = None,
    **keywords: Any,
) -> tuple[Any, tuple[Any, Any]]:
    """The norm, then `+ residual`, then `activation`. It takes every option but `online`.

    Arguments not listed here are those of `bnorm.forward`.

    Args:
        axis: The channel axis, which is the last by default, or an ascending tuple of them.
        axis_name, axis_index_groups: In training, the statistics are those of all batches along
            this axis of `pmap`, `shard_map` or `vmap`, or within each of its groups.
        momentum: The weight of this batch in the running statistics. It may be traced, and so may
            the limits of `renorm`.
        activation: It may also be a function of `jax.nn` that bnorm has, such as `jax.nn.relu`.
        backend: `"plain"` keeps to JAX's own operators.

    Returns:
        `y, (mean, var)`: the output, and the running statistics after this call. Those are None
        where None was given, and an update passes no gradient on.
    """
    return run(*_checked(SimpleNamespace(**locals())))


_SIGNATURE = inspect.signature(batch_norm)  # Here it still has `**keywords`.
options.as_keywords(batch_norm)


def checked_call(*arguments: Any, **keywords: Any) -> tuple[Operands, Settings]:
    """Checks arguments of `batch_norm`, and returns the operands and settings that it would run."""
    bound = _SIGNATURE.bind(*arguments, **keywords)
    bound.apply_defaults()
    return _checked(SimpleNamespace(**bound.arguments))


def for_a_layer(*arrays: Any, training: bool, decay: Any, mask: Any, **others: Any) -> Any:
    """`batch_norm` under the rules of Flax and Keras, whose `decay` weighs the old statistics."""
    if training and not _is_traced("momentum", decay):
        checks.momentum(_concrete(decay))
    operands, settings = checked_call(
        *arrays,
        training=training,
        momentum=1 - decay if training else 0.0,
        mask=mask if training else None,
        **{"unbiased": False} | others,
    )
    return run(operands, settings._replace(has_layer_rules=True))
