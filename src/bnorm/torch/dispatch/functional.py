"""`batch_norm`, and the choice between the eager kernels, the custom operator and standard ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm.activations import ActivationLike
from bnorm.core import checks, options
from bnorm.torch import compat, context
from bnorm.torch.dispatch import devices, eager, first_runs, library, operands, standard, updates
from bnorm.torch.options import MEAN, PATCHED, NormCall, Settings, X, as_act
from bnorm.torch.tensors import DEVICES, is_plain, only_carries_metadata, through_subclass
from bnorm.utilities import system

_NUMBERS = (float, int, Tensor, np.floating)


def as_mask(mask: Any) -> Any:
    """Check a caller's mask, and return it as a boolean tensor."""
    if not isinstance(mask, Tensor):
        if isinstance(mask, torch.fx.Proxy):
            raise TypeError("torch.fx cannot trace a mask; torch.export can")
        raise TypeError(f"mask is a {type(mask).__name__}, but must be a tensor")
    if mask.dtype is torch.bool:
        return mask
    # Looking at the values would break a graph, and make the host wait for a device.
    hidden = (
        context.is_compiling() or context.needs_standard_operators() or context.is_transforming()
    )
    is_readable = not hidden and is_plain(mask) and devices.is_host(mask.device)
    if is_readable and (wrong := (mask != 0) & (mask != 1)).any():
        raise ValueError(f"mask holds {mask[wrong][0]}, but must be boolean or hold only 0 and 1")
    return mask != 0


def _counted(y: Tensor, counter: Any) -> Tensor:
    if counter is not None:
        counter.add_(1)
    return y


def _unfused(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor:
    """Run the norm alone, and then the add and the activation as standard operators."""
    operands.check(tensors, settings)
    x, mask, residual, *vectors = tensors
    alone = settings._replace(activation=None)
    z = _dispatched((x, mask, None, *vectors), counter, momentum, eps, alone)
    return standard.finish(z, residual, settings.activation, mask)


def _through_subclass(tensors: tuple[Any, ...], *rest: Any) -> Tensor:
    x, _, residual, *vectors = tensors
    # PyTorch's batch norm does not see the mask, so the mask's class has no say in the result.
    asked = x, *vectors, residual
    y: Tensor = through_subclass(lambda *plain: _dispatched(plain, *rest), *tensors, asked=asked)
    return y


def _on_kernels(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor | None:
    """Run the call on the kernels, or return None if standard operators have to serve."""
    x, _, residual, mean, var, *_ = tensors
    rest = counter, momentum, eps, settings
    if context.needs_standard_operators() or context.is_transforming():
        return None
    # Stand-ins for a GPU's tensors, such as fake ones, must not put Triton to the test.
    is_asked = is_plain(x) or (isinstance(x, Tensor) and x.device.type not in DEVICES)
    if is_asked and devices.backend_for(x.device, settings.backend, settings.ranks) is None:
        return None
    if any(only_carries_metadata(t) for t in tensors):
        unknown = (
            isinstance(t, Tensor) and not is_plain(t)
            for t in tensors
            if not only_carries_metadata(t)
        )
        return None if any(unknown) else _through_subclass(tensors, *rest)
    if not is_plain(x):
        return None
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in (mean, var)):
        return None
    if residual is not None and not operands.can_fuse(x, residual):
        return _unfused(tensors, *rest)
    if not all(t is None or is_plain(t) for t in (*tensors, counter)):
        return None
    compiling = context.is_compiling()
    if not compiling and not compat.has_dispatch_modes():
        prepared = eager.prepare(tensors, counter, settings)
        return prepared and eager.run(tensors, *rest, prepared=prepared)
    # With given statistics the norm is pointwise, and the compiler can fuse it further than that.
    if compiling and not settings.training:
        return None
    if settings.activation is not None and settings.activation.graph is not None:
        return _unfused(tensors, *rest)
    operands.check(tensors, settings)
    if not operands.kernels_accept(tensors, settings):
        return None
    if compiling:
        return library.forward(tensors, *rest)
    try:
        return library.forward(tensors, *rest)
    except library.NoKernelError:
        return None


def _updating_in_a_transform(tensors: tuple[Any, ...], counter: Any, *rest: Any) -> Tensor:
    """Run a call that updates the running statistics inside `torch.func`, or explain its failure.

    It works only if the statistics are among the transformed function's own arguments.
    """
    try:
        if counter is not None:
            counter.add_(0)  # If this is refused, nothing has changed yet.
        return _counted(standard.forward(tensors, *rest), counter)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("in-place", "inplace", "in place")):
            raise
        raise RuntimeError(
            "a norm cannot update its running statistics inside torch.func; put the call in "
            "`with bnorm.torch.pause_updates(model):`, or the model in eval mode"
        ) from error


def _on_standard_operators(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor:
    mean, chosen = tensors[MEAN], settings.options
    if context.is_exporting():
        settings = settings.with_options(skip_nonfinite=False)
        if settings.training and mean is not None and chosen.on_single == "running":
            return standard.for_any_batch(tensors, counter, momentum, eps, settings)
    operands.check(tensors, settings)
    is_training = (settings.training or chosen.paused) and mean is not None
    if is_training and not context.is_exporting():
        if not context.is_compiling():
            if context.is_transforming() and not chosen.paused:
                return _updating_in_a_transform(tensors, counter, momentum, eps, settings)
        elif is_plain(mean) and (settings.reads_statistics or not system.IS_DISABLED):
            copies, is_first = library.recalled(tensors, settings, settings.reads_statistics)
            y = standard.forward(copies, momentum, eps, settings)
            updates.commit(tensors, copies, counter, is_first, settings)
            return y
    return _counted(standard.forward(tensors, momentum, eps, settings), counter)


def run(call: NormCall, x: Any, mask: Tensor | None, residual: Any) -> Tensor:
    """Run a call that has been through `first_runs.as_in_first_run`."""
    tensors, settings = (x, mask, residual, *call.vectors), call.settings
    if settings.backend != PATCHED:
        y = _dispatched(tensors, call.counter, call.momentum, call.eps, settings)
    elif standard.pytorch_supports(tensors, settings):
        y = _on_standard_operators(tensors, call.counter, call.momentum, call.eps, settings)
    else:
        raise RuntimeError(
            "PyTorch's function for this norm has been patched, and cannot take its mask, its "
            "options or its pool of updates; undo the patch, or do without those"
        )
    call.finish()
    return y


def normalize(
    tensors: tuple[Any, ...],
    momentum: Any,
    eps: float,
    settings: Settings,
    layer: Any = None,
) -> Tensor:
    """Run a call whose `tensors` are in the order of the positions in `bnorm.torch.options`.

    A checkpoint knows it again by the `layer`, or without one by its running mean.
    """
    call = NormCall(tensors[MEAN:], None, momentum, eps, settings)
    return run(first_runs.as_in_first_run(call, layer), *tensors[X:MEAN])


def _dispatched(
    tensors: tuple[Any, ...], counter: Any, momentum: Any, eps: float, settings: Settings
) -> Tensor:
    # Any other momentum or eps is an error, which PyTorch raises itself where it can.
    if isinstance(momentum, _NUMBERS) and (eps > 0 or (eps == 0 and not settings.training)):
        given = tensors, counter, momentum, eps, settings
        x, is_eager = tensors[X], context.is_eager()
        may_fall_back = is_eager and devices.unserved and isinstance(x, Tensor)
        if may_fall_back and devices.falls_back(x.device, settings.backend, settings.ranks):
            y = standard.run_usual(*given)
        elif not is_eager or (y := eager.run(*given)) is None:
            y = _on_kernels(*given)
        if y is not None:
            return y
    elif not standard.f_batch_norm_supports(tensors, settings):
        checks.number("momentum", momentum)
        raise ValueError(f"eps is {eps}, but must be positive")
    return _on_standard_operators(tensors, counter, momentum, eps, settings)


@options.as_keywords
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    axis: int | tuple[int, ...] = 1,
    running_count: Tensor | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `+ residual`, then `activation`, fused.

    The keyword-only arguments are those of `bnorm.forward`.
    """
    if not isinstance(running_count, Tensor | torch.fx.Proxy | None):
        raise TypeError(f"running_count is a {type(running_count).__name__}, but must be a tensor")
    if running_count is not None and running_count.dtype != devices.widest(running_count.device):
        wide = str(devices.widest(running_count.device)).removeprefix("torch.")
        raise TypeError(f"running_count has dtype {running_count.dtype}, but must be {wide}")
    settings = Settings(
        checks.flag("training", training),
        checks.integers("axis", axis),
        as_act(activation),
        devices.check_backend(backend),
        options=options.checked(keywords, "batch_norm"),
    )
    settings.options.check_running_statistics(running_mean is not None or not settings.training)
    settings = settings if context.is_exporting() else settings.for_input(input)
    mask = None if mask is None else as_mask(mask)
    count = running_count if settings.training else None
    tensors = input, mask, residual, running_mean, running_var, weight, bias, count
    return normalize(tensors, momentum, eps, settings)
