"""What a batch-norm module does when it is called, be it of bnorm's class or converted."""

import warnings
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bnorm import backends
from bnorm.core import depthwise, options
from bnorm.torch import compat, context
from bnorm.torch.dispatch import (
    devices,
    eager,
    first_runs,
    functional,
    masks,
    standard,
)
from bnorm.torch.dispatch.standard import HALF_DTYPES
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.nn import resets, statistics
from bnorm.torch.nn.handles import handle_of
from bnorm.torch.nn.layer_calls import ALONE, UPDATING, add_to_pool, call_of, redirected
from bnorm.torch.options import Act, NormCall, Settings

NO_PADDING = None, False
# What a layer has beyond PyTorch's attributes.
CHOICES = {"axis": 1, **options.DEFAULT.as_attributes(), "backend": backends.AUTO}
ATTRIBUTES = {
    **CHOICES,
    # If the layer is frozen, the names of the parameters that were made to stop training.
    "bnorm_frozen": None,
    # The padding of a `mask` block, and whether the block was entered in a backward pass.
    "bnorm_padding": NO_PADDING,
    # `layer_calls.PAUSED`, or the mean, variance and count of a `pool_updates` block.
    "bnorm_updates": None,
    # The layer's earlier momentum and buffers, if it has been reset while it was frozen.
    "bnorm_before_reset": None,
    "bnorm_statistics": statistics.FLOAT32,
    "bnorm_is_synchronized": False,
}
_attributes_of = attrgetter(
    *("training", "track_running_stats", "momentum", "eps", "axis", "backend"),
    *("bnorm_padding", "bnorm_is_synchronized", "bnorm_before_reset", "bnorm_updates"),
)
_options_of = attrgetter(*options.KEYWORDS)
_DEFAULTS = _options_of(options.DEFAULT)


class Trainable(Normalizer):
    """Normalizes for a module with the attributes of PyTorch's batch norms, and `ATTRIBUTES`."""

    remembers_calls = original_keeps_input = True

    def __init__(self, then: tuple[str, ...] = ()) -> None:
        self.then = then

    def keeps_input(self, module: Any) -> bool:
        return bool(module.training and not module.online)

    def normalize_again(
        self,
        module: Any,
        x: Tensor,
        mask: Tensor | None,
        residual: Tensor | None,
        activation: Act | None,
        saves_like_pytorch: bool,
        may_overwrite: bool,
    ) -> Tensor | None:
        training, tracks, momentum, eps, axis, backend, padding, is_synced, was_reset, updates = (
            _attributes_of(module)
        )
        if padding[0] or was_reset or (training and (is_synced or type(momentum) is not float)):
            return None
        compat.check_rank(module, x)
        mean, var, weight, bias, count, counter = compat.tensors_of_norm(module)
        chosen, held = _options_of(module), UPDATING
        if training and chosen != _DEFAULTS and _needs_extra_steps(module, x):
            return None
        if not training:
            count, counter, momentum = None, None, 0.0
            training = mean is None and var is None
        elif not tracks:
            mean = var = count = counter = None
        elif updates is not None:
            mean, var, count, momentum, held = redirected(module, mean, var, count, momentum)
            counter = None
        elif (
            getattr(mean, "dtype", None) in HALF_DTYPES
            and module.bnorm_statistics != statistics.MODEL
        ):
            return None
        # A plain tuple finds the same call as `Settings`, which take twice as long to build.
        fields = (
            training,
            (axis,),
            activation,
            backend,
            saves_like_pytorch,
            *ALONE,
            chosen + held,
        )
        tensors = x, mask, residual, mean, var, weight, bias, count
        return eager.run(tensors, counter, momentum, eps, fields, may_overwrite)

    def normalize(
        self,
        module: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        saves_like_pytorch: bool = False,
    ) -> Tensor:
        if mask is not None:
            mask = functional.as_mask(mask)
        if context.is_undisturbed():
            y = self.normalize_again(
                module, x, mask, residual, activation, saves_like_pytorch, False
            )
            if y is not None:
                return y
        _prepare(module, x)
        if mask is None and (padding := masks.current(module)) is not None:
            mask = padding.lined_up(x, module.axis)
            # This mask is for the norm alone, where a fused one would zero what follows too.
            if residual is not None or (activation is not None and not activation.keeps_zero):
                z = self.normalize(module, x, mask=mask)
                return standard.finish(z, residual, activation, None)
        call = call_of(module, x, activation, saves_like_pytorch)
        y = functional.normalize((x, mask, residual, *call.vectors), *call[1:])
        if call.settings.options.pooled and module.renorm is not None:
            add_to_pool(module.bnorm_updates, call.vectors)
        return y

    def as_link(self, module: Any, x: Tensor) -> NormCall | None:
        _prepare(module, x)
        call = _, _, momentum, eps, settings = call_of(module, None, None, False)
        if (
            not _can_be_a_link(settings, x.dim())
            or not (isinstance(momentum, float | int | Tensor) and eps > 0)
            or masks.current(module) is not None
        ):
            return None
        if settings.training and context.is_recomputing():
            return NormCall(functional.without_update(call.vectors), None, 0.0, eps, settings)
        return call


def _can_be_a_link(settings: Settings, rank: int) -> bool:
    """Whether a norm with these settings can be part of a depthwise chain."""
    is_on_channels = settings.axis in ((1,), (1 - rank,))
    is_plain = settings.options == options.DEFAULT or not depthwise.refused_option(
        settings.in_effect
    )
    return (
        is_on_channels and is_plain and settings.ranks == 1 and devices.is_default(settings.backend)
    )


def _needs_extra_steps(module: Any, x: Tensor) -> bool:
    """Whether the layer's options may need steps around the kernel in this training call."""
    is_pooled = type(module.bnorm_updates) is tuple
    if module.renorm is not None and (is_pooled or first_runs.may_be_checkpointed()):
        return True
    # With one value for each channel, the channel axis holds all of x.
    return module.on_single != "raise" and x.numel() in x.shape


def _prepare(module: Any, x: Tensor) -> None:
    """Check the input's rank, and put the layer's running statistics in order before a call."""
    compat.check_rank(module, x)
    if module.bnorm_before_reset is not None:
        resets.undo_if_mistaken(module)
    if module.training and not context.is_recording():
        statistics.widen_in_place(module)


class Delegating(Trainable):
    """Normalizes for a subclass whose own code runs around `normalize`. Nothing is fused."""

    remembers_calls = fuses = False


class Frozen(Normalizer):
    """Normalizes for another library's norm with fixed statistics.

    The norm's own code runs instead wherever that would promote or broadcast the input or
    differentiate the statistics, and inside a `mask` block.
    """

    def __init__(self, then: tuple[str, ...], eps: float | None) -> None:
        self.then, self._eps = then, eps

    def accepts(self, module: Any, x: Any) -> bool:
        mean, var = module.running_mean, module.running_var
        return (
            isinstance(x, Tensor)
            and x.dim() == 4
            and (self._eps is not None or isinstance(module.eps, int | float))
            and masks.current(module) is None
            and all(
                t is None or (t.dtype, t.shape) == (x.dtype, x.shape[1:2])
                for t in (mean, var, module.weight, module.bias)
            )
            and not (torch.is_grad_enabled() and (mean.requires_grad or var.requires_grad))
        )

    def normalize(
        self,
        module: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        saves_like_pytorch: bool = False,
    ) -> Tensor:
        mask = None if mask is None else functional.as_mask(mask)
        vectors, _, _, eps, _ = self._call_of(module)
        settings = Settings(False, activation=activation, saves_like_pytorch=saves_like_pytorch)
        return functional.normalize((x, mask, residual, *vectors), None, 0.0, eps, settings)

    def as_link(self, module: Any, x: Tensor) -> NormCall | None:
        call = self._call_of(module)
        return call if call.eps >= 0 else None

    def _call_of(self, module: Any) -> NormCall:
        eps = module.eps if self._eps is None else self._eps
        vectors = module.running_mean, module.running_var, module.weight, module.bias, None
        return NormCall(vectors, None, 0.0, eps, Settings(False))


def without_padding(frozen: Any, y: Any) -> Any:
    """The result of a `Frozen` norm's own code, with 0 where a `mask` block has padding."""
    if (padding := masks.current(frozen)) is None or not isinstance(y, Tensor):
        return y
    try:
        return torch.where(padding.lined_up(y, 1), y, 0)
    except ValueError as error:
        warnings.warn(
            f"the frozen norm {padding.names[id(frozen)]!r} leaves its padding as it is: {error}. "
            "Give each part of the model a mask block of its own.",
            stacklevel=2,
        )
        return y


def norm_of(module: nn.Module) -> Normalizer | None:
    """The `Normalizer` of one of bnorm's layers or of a converted norm. Other modules have None."""
    if (handle := handle_of(module)) is None:
        return getattr(type(module), "bnorm_norm", None)
    return None if handle.bnorm_forward is None else handle.bnorm_forward.norm


def is_trainable_norm(module: nn.Module) -> bool:
    """Whether the module is a norm that runs on bnorm and can train."""
    return isinstance(norm_of(module), Trainable)


def choices(layer: nn.Module) -> dict[str, Any]:
    """The layer's axis, options and back end, where they differ from what PyTorch's layer does."""
    found = {name: getattr(layer, name) for name in CHOICES}
    if devices.is_default(found["backend"]):
        del found["backend"]
    return {name: value for name, value in found.items() if value != CHOICES[name]}


def keep_frozen(layer: Any) -> None:
    """After `train`, put a frozen layer back in eval mode, and undo a mistaken reset."""
    if layer.bnorm_frozen is not None:
        layer.training = False
    if layer.bnorm_before_reset is not None and layer.momentum is None:
        resets.undo_if_mistaken(layer)
