"""What a batch-norm module does when it is called, be it of bnorm's class or converted."""

import warnings
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bnorm import backends
from bnorm.core import options
from bnorm.torch import compat, context, patches, stack, tables
from bnorm.torch.dispatch import devices, eager, first_runs, functional, standard
from bnorm.torch.dispatch.standard import HALF_DTYPES
from bnorm.torch.fusion import outcomes
from bnorm.torch.fusion.converted import Normalizer, conversion_of
from bnorm.torch.nn import blocks, resets, statistics
from bnorm.torch.nn.layer_calls import ALONE, UPDATING, call_of, redirected
from bnorm.torch.options import Act, NormCall, Settings

# What a layer has beyond PyTorch's attributes.
CHOICES = {"axis": 1, **options.DEFAULT.as_attributes(), "backend": backends.AUTO}
ATTRIBUTES = {
    **CHOICES,
    # If the layer is frozen, the names of the parameters that were made to stop training.
    "bnorm_frozen": None,
    # The `blocks.Blocks` that the layer is in, if any.
    "bnorm_blocks": None,
    # With `momentum=None`, how many batches each channel has skipped as not finite.
    "bnorm_skipped": None,
    # The layer's earlier momentum and buffers, if it has been reset while it was frozen.
    "bnorm_before_reset": None,
    # If the layer is frozen, copies of its buffers.
    "bnorm_remembered": None,
    "bnorm_statistics": statistics.FLOAT32,
    "bnorm_is_synchronized": False,
}
_attributes_of = attrgetter(
    *("training", "track_running_stats", "momentum", "eps", "axis", "backend"),
    *("bnorm_is_synchronized", "bnorm_blocks", "bnorm_before_reset"),
)
_options_of = attrgetter(*options.KEYWORDS)
_DEFAULTS = _options_of(options.DEFAULT)


class Trainable(Normalizer):
    """Normalizes for a module with the attributes of PyTorch's batch norms, and `ATTRIBUTES`."""

    remembers_calls = original_keeps_input = True
    functions = patches.BATCH_NORM
    """The functions that PyTorch's own layer would call."""

    def __init__(self, then: tuple[str, ...] = ()) -> None:
        self.then = then

    def keeps_input(self, module: Any) -> bool:
        return bool(module.training and not module.online)

    def may_repeat(self, cls: type[Any]) -> bool:
        is_watched = self.functions.are_patched() or stack.may_be_in_checkpoint()
        return not is_watched and tables.leaves_to_tables(cls)

    def is_steady(self, module: Any) -> bool:
        *settings, is_synced, around, was_reset = _attributes_of(module)
        has_state = is_synced or around or was_reset or module.bnorm_frozen is not None
        is_usual = self.remembers_calls and self.functions is patches.BATCH_NORM
        are_plain = all(type(value) in (bool, int, float, str) for value in settings)
        return is_usual and are_plain and not has_state and _options_of(module) == _DEFAULTS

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
        if (call := _usual_call(module, x, activation, saves_like_pytorch)) is None:
            return None
        vectors, counter, momentum, eps, settings, _, _ = call
        tensors = x, mask, residual, *vectors
        if devices.unserved and devices.falls_back(x.device, module.backend):
            return standard.run_usual(tensors, counter, momentum, eps, settings)
        return eager.run(tensors, counter, momentum, eps, settings, may_overwrite)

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
        if context.is_ordinary() and self.may_repeat(type(module)):
            y = self.normalize_again(
                module, x, mask, residual, activation, saves_like_pytorch, False
            )
            if y is not None:
                outcomes.note_call(module, y.nbytes, activation, residual is not None)
                return y
        _prepare(module, x)
        outcomes.note_input(module, x, activation, residual)
        if not self.functions.are_patched():
            return _run(call_of(module, x, activation, saves_like_pytorch), x, mask, residual)
        with statistics.narrow_meanwhile(module):
            return _run(call_of(module, x, activation, saves_like_pytorch, True), x, mask, residual)

    def in_region(self, module: Any, x: Tensor, may_repeat: bool) -> NormCall | None:
        call: NormCall | None = _usual_call(module, x, None, False) if may_repeat else None
        if call is not None and type(call[3]) is float and call[3] > 0 and module.renorm is None:
            return call
        _prepare(module, x)
        call = call_of(module, None, None, False, self.functions.are_patched())
        if not (isinstance(call.momentum, float | int | Tensor) and call.eps > 0):
            return None
        if call.settings.options.paused and not call.settings.training:
            return None  # It repeats a call that `on_single` has applied to, which ran apart.
        if call.settings.in_effect.renorm is not None:
            return None  # Its limits would become constants of a compiled graph.
        if (chosen := call.settings.options).renorm is not None:
            settings = call.settings._replace(options=chosen._replace(renorm=None))
            call = call._replace(settings=settings)
        if not context.is_compiling():
            call = call._replace(momentum=float(call.momentum), eps=float(call.eps))
        return call if call.padding is None else None


def _usual_call(module: Any, x: Tensor, activation: Act | None, saves_like_pytorch: bool) -> Any:
    """What `call_of` gives, as plain tuples and in a fraction of the time, or else None.

    Call it only while `context.is_ordinary()` and `may_repeat` hold.
    """
    training, tracks, momentum, eps, axis, backend, is_synced, around, was_reset = _attributes_of(
        module
    )
    if was_reset or (training and (is_synced or type(momentum) is not float)):
        return None
    if around and blocks.padding_of(module):
        return None
    compat.check_rank(module, x)
    mean, var, weight, bias, count, counter = tables.tensors_of_norm(module, True)
    chosen, held = _options_of(module), UPDATING
    updates = around and blocks.updates_of(module)
    if training and chosen != _DEFAULTS:
        # Two options may need steps around the kernel. With one value for each channel, the
        # channel axis holds all of x.
        is_single = module.on_single != "raise" and x.numel() in x.shape
        if is_single or (module.renorm is not None and type(updates) is tuple):
            return None
    if not training:
        count, counter, momentum = None, None, 0.0
        training = mean is None and var is None
        if module.bnorm_frozen is not None:
            resets.follow_writes(module, mean, var)
    elif not tracks:
        mean = var = count = counter = None
    elif updates is not None:
        mean, var, count, momentum, held = redirected(module, updates, mean, var, count, momentum)
        counter = None
    elif (
        getattr(mean, "dtype", None) in HALF_DTYPES and module.bnorm_statistics != statistics.MODEL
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
    return (mean, var, weight, bias, count), counter, momentum, eps, fields, None, ()


def _run(call: NormCall, x: Tensor, mask: Tensor | None, residual: Tensor | None) -> Tensor:
    """Run a layer's call. Without a mask of its own, it takes that of its `mask` block."""
    activation = call.settings.activation
    if mask is None and call.padding is not None:
        mask = call.padding.lined_up(x, call.settings.axis[0])
        # This mask is for the norm alone, where a fused one would zero what follows too.
        if residual is not None or (activation is not None and not activation.keeps_zero):
            alone = call._replace(settings=call.settings._replace(activation=None))
            return standard.finish(functional.run(alone, x, mask, None), residual, activation, None)
    return functional.run(call, x, mask, residual)


def _prepare(module: Any, x: Tensor) -> None:
    """Check the input's rank, and put the layer's running statistics in order before a call."""
    compat.check_rank(module, x)
    if module.bnorm_before_reset is not None:
        resets.undo_if_mistaken(module)
        module.bnorm_before_reset = module.bnorm_remembered = None
        if context.is_eager():
            resets.remember(module)
    if module.bnorm_frozen is not None and context.is_eager():
        resets.follow_writes(module, *tables.tensors_of_norm(module)[:2])
    if module.training and not context.is_recording():
        statistics.widen_in_place(module)


class Delegating(Trainable):
    """Normalizes for a subclass whose own code runs around `normalize`. Nothing is fused."""

    remembers_calls = fuses = False


class Frozen(Normalizer):
    """Normalizes for another library's norm with fixed statistics.

    The norm's own code runs instead wherever that would promote or broadcast the input or
    differentiate the statistics, where a function of its formula is patched, and in a `mask` block.
    """

    def __init__(self, then: tuple[str, ...], eps: float | None) -> None:
        self.then, self._eps = then, eps

    def accepts(self, module: Any, x: Any) -> bool:
        mean, var = module.running_mean, module.running_var
        return (
            isinstance(x, Tensor)
            and x.dim() == 4
            and (self._eps is not None or isinstance(module.eps, int | float))
            and not patches.ALGEBRA.are_patched()
            and all(
                t is None or (t.dtype, t.shape) == (x.dtype, x.shape[1:2])
                for t in (mean, var, module.weight, module.bias)
            )
            and not (torch.is_grad_enabled() and (mean.requires_grad or var.requires_grad))
            and self._call_of(module).padding is None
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
        call = self._call_of(module, activation, saves_like_pytorch)
        outcomes.note_input(module, x, activation, residual)
        return functional.run(call, x, mask, residual)

    def in_region(self, module: Any, x: Tensor, may_repeat: bool) -> NormCall | None:
        call = self._call_of(module)
        return call._replace(eps=float(call.eps)) if call.eps >= 0 else None

    def _call_of(
        self, module: Any, activation: Act | None = None, saves_like_pytorch: bool = False
    ) -> NormCall:
        eps = module.eps if self._eps is None else self._eps
        vectors = module.running_mean, module.running_var, module.weight, module.bias, None
        settings = Settings(False, activation=activation, saves_like_pytorch=saves_like_pytorch)
        call = NormCall(vectors, None, 0.0, eps, settings, blocks.padding_of(module))
        return first_runs.as_in_first_run(call, module)

    def without_padding(self, module: Any, y: Any) -> Any:
        """The result of the norm's own code, with 0 where a `mask` block has padding."""
        (call := self._call_of(module)).finish()
        if call.padding is None or not isinstance(y, Tensor):
            return y
        try:
            return torch.where(call.padding.lined_up(y, 1), y, 0)
        except ValueError as error:
            name = call.padding.names.get(id(module), "")
            warnings.warn(
                f"the frozen norm {name!r} leaves its padding as it is: {error}. "
                "Give each part of the model a mask block of its own.",
                stacklevel=2,
            )
            return y


def norm_of(module: nn.Module) -> Normalizer | None:
    """The `Normalizer` of one of bnorm's layers or of a converted norm. Other modules have None."""
    conversion = conversion_of(module)
    return None if conversion is None else conversion.norm


def is_trainable_norm(module: nn.Module) -> bool:
    """Whether the module is a norm that runs on bnorm and can train."""
    return isinstance(norm_of(module), Trainable)


def choices(layer: nn.Module) -> dict[str, Any]:
    """The layer's axis, options and back end, where they differ from what PyTorch's layer does.

    The guard against statistics that are not finite does not count: it may be dropped with bnorm.
    """
    found = {name: getattr(layer, name) for name in CHOICES if name != "skip_nonfinite"}
    return {name: value for name, value in found.items() if value != CHOICES[name]}
