"""The operation in PyTorch's own operators, for wherever the kernels cannot go: other devices,
exported graphs, `torch.func`, and derivatives beyond the first.

What `F.batch_norm` can express goes to it, so that it also raises PyTorch's own errors.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.core import checks, formulas, options
from bnorm.core.options import Options
from bnorm.core.passes import SavedChannel
from bnorm.torch import compat, context
from bnorm.torch.dispatch import collectives, devices, updates
from bnorm.torch.dispatch.terms import TensorTerm, activate, through_activation
from bnorm.torch.options import COUNT, MASK, MEAN, PATCHED, RESIDUAL, VAR, Act, Settings, X

HALF_DTYPES = (torch.float16, torch.bfloat16)
_SKIPS = options.NAMES.index("skip_nonfinite")
# The options of PyTorch's own layers, with and without the guard.
_OF_BATCH_NORMS = Options(), Options(skip_nonfinite=False)
_OF_INSTANCE_NORMS = tuple(chosen._replace(ghost=1) for chosen in _OF_BATCH_NORMS)


def _run_of_each_sample(x: Tensor, ghost: int) -> Tensor:
    """The index of each sample's run, in operators alone, so that a graph fits any batch size."""
    samples = torch.arange(x.shape[0], device=x.device)
    last = ((samples[-1:] + 1) // ghost - 1).clamp(min=0)
    return torch.minimum(samples // ghost, last)


class _Channels:
    """Sums over the channels of x, and broadcasts back, in the widest dtype that the device has.

    With `ghost`, sums have a row for each run, followed by empty ones up to the size of the batch.
    """

    def __init__(
        self,
        x: Tensor,
        axis: tuple[int, ...],
        mask: Tensor | None,
        group: str = "",
        ghost: int | None = None,
    ) -> None:
        self._group = group
        axes = checks.channel_axes(axis, tuple(x.shape))
        self.dtype = devices.widest(x.device)
        self._kept = [n if a in axes else 1 for a, n in enumerate(x.shape)]
        self._runs = None if ghost is None else _run_of_each_sample(x, ghost)
        self._others = [a for a in range(ghost is not None, x.dim()) if a not in axes]
        self._mask = mask
        self.x = self.masked(x.to(self.dtype))
        self.size = self._over_ranks(self.total(torch.ones_like(self.x)))

    def lined_up(self, vector: Tensor) -> Tensor:
        return vector.to(self.dtype).reshape(self._kept)

    def of_statistics(self, field: Tensor) -> Tensor:
        """Line up one field of the statistics that the kernels have saved with x."""
        if self._runs is None:
            return self.lined_up(field)
        return self.by_sample(field.to(self.dtype).reshape([-1, *self._kept[1:]]))

    def by_sample(self, by_run: Tensor) -> Tensor:
        return by_run if self._runs is None else by_run.index_select(0, self._runs)

    def masked(self, t: Tensor) -> Tensor:
        return t if self._mask is None else torch.where(self._mask, t, 0)

    def total(self, t: Tensor) -> Tensor:
        t = self.masked(t).sum(self._others, keepdim=True) if self._others else self.masked(t)
        if self._runs is None:
            return t
        runs = self._runs.reshape([-1] + [1] * (t.dim() - 1)).expand_as(t)
        return torch.zeros_like(t).scatter_add(0, runs, t)

    def _over_ranks(self, t: Tensor) -> Tensor:
        return collectives.Total.apply(t, self._group) if self._group else t  # type: ignore[no-untyped-call]

    def _mean(self, t: Tensor) -> Tensor:
        return self._over_ranks(self.total(t)) / self.size.clamp(min=1)

    def average(self, t: Tensor) -> Tensor:
        return self.by_sample(self._mean(t))

    def moments(self) -> tuple[Any, Tensor]:
        """The batch's `formulas.Moments`, and each value's deviation from the mean."""
        mean = self._mean(self.x)
        deviation = self.x - self.by_sample(mean)
        mean_low = self._mean(deviation)
        deviation = deviation - self.by_sample(mean_low)
        fields = self.size, mean, mean_low, self._mean(deviation * deviation)
        return formulas.Moments(*fields), deviation


def moments(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """The `formulas.Moments` of x, with a row for each field."""
    return torch.stack(_Channels(x, (axis,), mask).moments()[0]).flatten(1)


def _terms(fields: Any) -> list[TensorTerm]:
    return [TensorTerm(field.detach()) for field in fields]


def _inverse_std(var: Tensor, eps: float, training: bool) -> Tensor:
    inv_std: Tensor = formulas.inverse_std(TensorTerm(var), eps, training=training).array
    return inv_std


def updated(batch: Any, running: list[Tensor], momentum: Any, chosen: Options) -> list[Tensor]:
    """The running mean, variance and any count after an update with `batch`, without writing them.

    `batch` is a `formulas.Moments` whose fields have the shape of the running statistics.
    """
    dtype = batch.mean.dtype
    old = [TensorTerm(buffer.to(dtype)) for buffer in running]
    new, count = formulas.update(
        formulas.Running(old[0], old[1]),
        formulas.Moments(*map(TensorTerm, batch)),
        TensorTerm(torch.zeros_like(batch.size) + momentum),
        old[2] if len(old) > 2 else None,
        lambda field, v: TensorTerm(v.array.to(running[field].dtype).to(dtype)),
        chosen,
    )
    return [value.array for value in (*new, count) if value is not None]


def _update(
    batch: Any, tensors: tuple[Any, ...], momentum: Any, settings: Settings
) -> list[Tensor]:
    """Return the new running statistics, and write them to their buffers unless that is paused."""
    chosen = settings.options
    running = [tensors[i] for i in (MEAN, VAR, COUNT) if tensors[i] is not None]
    if settings.in_effect.ghost is not None and chosen.pooled:
        batch, _ = _Channels(tensors[X].detach(), settings.axis, tensors[MASK]).moments()
    elif settings.in_effect.ghost is not None:
        addends = formulas.of_one_run(formulas.Moments(*_terms(batch)), chosen.unbiased)
        totals = [TensorTerm(addend.array.sum(0)) for addend in addends]
        batch = [field.array for field in formulas.mean_of_runs(totals, chosen.unbiased)]
    batch = formulas.Moments(*[t.detach().reshape(running[0].shape) for t in batch])
    new = updated(batch, running, momentum, chosen)
    if not chosen.paused:
        for buffer, value in zip(running, new, strict=True):
            buffer.copy_(value)
    return new


def _correction(batch: Any, old: list[Tensor], eps: float, limits: Any) -> list[Tensor]:
    """The factor r and the shift d with which `renorm` corrects the normalized values."""
    limits = limits if torch.compiler.is_compiling() else checks.limits("renorm", limits)
    scalars = _terms([torch.ones_like(old[0]) * value for value in (eps, *limits)])
    running, measured = formulas.Running(*_terms(old)), formulas.Moments(*_terms(batch))
    return [field.array for field in formulas.correction(running, measured, *scalars)]


def _composed(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    """The norm alone, in elementary operators, for what `F.batch_norm` cannot express."""
    x, mask, _, mean, var, weight, bias, _ = tensors
    channels = _Channels(x, settings.axis, mask, settings.group, settings.in_effect.ghost)
    correction = None
    if settings.mode != "given":
        batch, deviation = channels.moments()
        used_var = channels.by_sample(batch.var)
        if settings.options.renorm is not None:
            old = [channels.lined_up(mean), channels.lined_up(var)]
            correction = _correction(batch, old, eps, settings.options.renorm)
        if mean is not None:
            mean, var, *_ = _update(batch, tensors, momentum, settings)
    if settings.mode != "batch":
        deviation, used_var = channels.x - channels.lined_up(mean), channels.lined_up(var)
    z = deviation * _inverse_std(used_var, eps, settings.mode != "given")
    if correction is not None:
        z = z * channels.by_sample(correction[0]) + channels.by_sample(correction[1])
    if weight is not None:
        z = z * channels.lined_up(weight)
    if bias is not None:
        z = z + channels.lined_up(bias)
    return z.to(x.dtype)


def _beside(mean: Any, x: Tensor, parameters: tuple[Any, Any]) -> list[Any]:
    """The weight and bias for 16-bit input. PyTorch wants them in float32 if the statistics are."""
    is_wide = getattr(mean, "dtype", None) == torch.float32
    return [
        p.float() if is_wide and isinstance(p, Tensor) and p.dtype == x.dtype else p
        for p in parameters
    ]


def _would_wait(momentum: Any, settings: Settings) -> bool:
    """Whether the host would wait to read the momentum, unless a patch or an export needs that."""
    is_on_device = isinstance(momentum, Tensor) and not devices.is_host(momentum.device)
    return is_on_device and settings.backend != PATCHED and not context.is_exporting()


def _by_pytorchs_norm(
    tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings
) -> Tensor:
    """The norm alone, by `F.batch_norm`, or by `F.instance_norm` for `ghost=1`."""
    x, _, _, mean, var, weight, bias, count = tensors
    if isinstance(x, Tensor) and x.dtype in HALF_DTYPES:
        weight, bias = _beside(mean, x, (weight, bias))
    (axis,), is_batch = settings.axis, settings.mode == "batch"
    moved = x if axis == 1 else x.movedim(axis, 1)
    norm = F.instance_norm if is_batch and settings.options.ghost is not None else F.batch_norm
    is_update = is_batch and isinstance(mean, Tensor) and isinstance(var, Tensor)
    skips = is_update and settings.options.skip_nonfinite
    try:
        if is_update and (count is not None or _would_wait(momentum, settings)):
            z = norm(moved, *(batch := updates.unmeasured(mean)), weight, bias, True, 1.0, eps)
            updates.blend((mean, var, count), batch, momentum, batch[1] != -1, skips)
        else:
            momentum = float(momentum) if isinstance(momentum, Tensor) else momentum
            given = moved, mean, var, weight, bias, is_batch, momentum, eps
            in_graph = context.is_recording() or compat.has_dispatch_modes()
            guard = updates.guarded_in_graph if in_graph else updates.guarded
            z = guard(norm, *given) if skips else norm(*given)
    except ValueError as error:
        if "1 value per channel" not in str(error):
            raise
        raise ValueError(f"{error}; {checks.FOR_ONE_VALUE}") from None
    return z if axis == 1 else z.movedim(1, axis)


def _can_blend(x: Tensor, count: Any, momentum: Any, skips: bool) -> bool:
    """Whether these are the count or the momentum of a layer with `momentum=None`."""
    if count is None:
        return isinstance(momentum, Tensor) and momentum.device == x.device and x.numel() > 0
    return skips and count.shape == x.shape[1:2] and count.is_floating_point() and x.numel() > 0


def run_usual(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Any
) -> Tensor | None:
    """Run an eager call that PyTorch's own layers could make, or return None for any other.

    It takes the place of `eager.run` on a device without kernels, in as few steps as it can.
    """
    x, mask, residual, mean, var, weight, bias, count = tensors
    training, axis, activation, _, _, _, ranks, chosen = settings
    fits = residual is None or getattr(residual, "shape", None) == x.shape
    if not fits or mask is not None or axis != (1,) or ranks > 1:
        return None
    is_update = training and mean is not None and var is not None
    is_cumulative = count is not None or type(momentum) is not float
    if is_cumulative and not (is_update and _can_blend(x, count, momentum, chosen[_SKIPS])):
        return None
    if chosen in _OF_BATCH_NORMS:
        norm: Callable[..., Tensor] = F.batch_norm
    elif chosen in _OF_INSTANCE_NORMS and x.numel():
        norm = F.instance_norm
    else:
        return None
    if x.dtype in HALF_DTYPES:
        weight, bias = _beside(mean, x, (weight, bias))
    try:
        if is_cumulative:
            y = norm(x, *(batch := updates.unmeasured(mean)), weight, bias, True, 1.0, eps)
            updates.blend((mean, var, count), batch, momentum, None, chosen[_SKIPS])
        elif is_update and chosen[_SKIPS]:
            y = updates.guarded(norm, x, mean, var, weight, bias, True, momentum, eps)
        else:
            y = norm(x, mean, var, weight, bias, training, momentum, eps)
    except ValueError:  # Nothing has changed, and the longer way explains the error.
        return None
    if counter is not None:
        counter.add_(1)
    return y if residual is None and activation is None else finish(y, residual, activation, None)


def f_batch_norm_supports(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether `F.batch_norm` can do the norm itself."""
    is_update = settings.mode != "given" and tensors[MEAN] is not None
    changed = settings.options.in_effect(settings.mode, is_update).changed()
    return not (
        settings.options.online
        or settings.ranks > 1
        or len(settings.axis) > 1
        or (tensors[MASK] is not None and (settings.mode != "given" or torch.is_grad_enabled()))
        or (is_update and tensors[COUNT] is not None and not settings.options.skip_nonfinite)
        or len(changed) > ("skip_nonfinite" in changed)
        or (settings.axis != (1,) and isinstance(tensors[X], Tensor) and tensors[X].dim() == 1)
    )


def _is_instance_norm(tensors: tuple[Any, ...], settings: Settings) -> bool:
    """Whether `F.instance_norm` can do the norm. For an empty batch its statistics would be NaN."""
    return (
        settings.in_effect.ghost == 1
        and f_batch_norm_supports(tensors, settings.with_options(ghost=None))
        and (not isinstance(tensors[X], Tensor) or tensors[X].numel() != 0)
    )


def finish(z: Tensor, residual: Tensor | None, act: Act | None, mask: Tensor | None) -> Tensor:
    """Apply all that follows the norm to its output `z`: the add, the activation and the mask."""
    z = z if residual is None else z + residual
    if mask is None:
        return activate(z, act)
    return torch.where(mask, activate(torch.where(mask, z, 0), act), 0)


def pytorch_supports(tensors: tuple[Any, ...], settings: Settings) -> bool:
    return f_batch_norm_supports(tensors, settings) or _is_instance_norm(tensors, settings)


def forward(tensors: tuple[Any, ...], momentum: Any, eps: float, settings: Settings) -> Tensor:
    norm = _by_pytorchs_norm if pytorch_supports(tensors, settings) else _composed
    z = norm(tensors, momentum, eps, settings)
    return finish(z, tensors[RESIDUAL], settings.activation, tensors[MASK])


def for_any_batch(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor:
    """A training call with `on_single` in a graph, which does not know its batch until it runs."""
    x, mask, residual, *_ = tensors
    given = forward(updates.on_copies(tensors), 0.0, eps, settings._replace(training=False))
    copies = updates.on_copies(tensors)
    y = finish(_composed(copies, momentum, eps, settings), residual, settings.activation, mask)
    is_batch = _Channels(x.detach(), settings.axis, None).size.amax() != 1
    updates.commit(tensors, copies, counter, is_batch, settings)
    return torch.where(is_batch, y, given)


def backward(
    dy: Tensor,
    dz: Tensor | None,
    saved: tuple[Any, ...],
    statistics: Tensor,
    eps: float,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients by x, residual, weight and bias, to be differentiated again."""
    x, mask, residual, z, weight, bias = saved
    group = settings.group if settings.mode == "batch" else ""
    if x is None:
        # No gradient that is asked for depends on it. It has no part in a batch of dy either.
        x = statistics.new_zeros(()).expand(dy.shape)
    channels = _Channels(x, settings.axis, mask, group, settings.in_effect.ghost)
    used, correction = SavedChannel.of([*map(channels.of_statistics, statistics)])  # type: ignore[type-var]
    r, d = correction or (1, 0)
    if settings.mode == "batch":
        batch, deviation = channels.moments()
        inv_std = _inverse_std(channels.by_sample(batch.var), eps, training=True)
    else:
        deviation, inv_std = channels.x - used.mean, used.inv_std
    xhat = deviation * inv_std
    gain = used.weight if weight is None else channels.lined_up(weight) * r

    g = channels.masked(dy.to(channels.dtype))
    if settings.activation is not None:
        if z is None:
            # `used.bias` already has the parameters' values, so the loop adds only derivatives.
            z = xhat * gain + used.bias
            for parameter, factor in ((bias, 1), (weight if correction else None, d)):
                if parameter is not None:
                    z = z + channels.lined_up(parameter - parameter.detach()) * factor
            z = z if residual is None else z + residual
        g = through_activation(g, channels.masked(z.to(channels.dtype)), settings.activation)
    g = channels.masked(g if dz is None else g + dz)
    direct = g
    if settings.mode == "batch":
        direct = g - channels.average(g) - xhat * channels.average(g * xhat)
    dweight, dbias = channels.total(g * (xhat * r + d if correction else xhat)), channels.total(g)
    if settings.in_effect.ghost is not None:
        dweight, dbias = dweight.sum(0), dbias.sum(0)
    return channels.masked(direct * gain * inv_std), g, dweight, dbias
