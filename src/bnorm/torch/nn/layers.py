"""The drop-in layers, and the conversion that they share with PyTorch's converted norms.

`norms` runs their calls.
"""

import functools
import inspect
import sys
import types
import weakref
from abc import ABCMeta
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.lazy import LazyModuleMixin

from bnorm.core import checks, options
from bnorm.core.options import Options
from bnorm.torch import compat
from bnorm.torch.dispatch import devices
from bnorm.torch.fusion import entries
from bnorm.torch.fusion.converted import Around, Conversion, Method, conversion_of
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.nn import foreign, forwards, instances, norms, reverting, statistics, upkeep
from bnorm.torch.nn.foreign import Description
from bnorm.torch.nn.recognition import is_norm, obstacle
from bnorm.torch.nn.replacements import checked
from bnorm.utilities.cache import REMEMBERED

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = compat.BatchNormBase

_PUBLIC_MODULE, _TIMMS_NORMS = "bnorm.torch", "timm.layers.norm_act"


class Layer(BatchNormBase):
    """PyTorch's batch-norm module on bnorm's kernels.

    One that has taken on this class, as a synchronized one does, has not been through `__init__`,
    and so the class has the defaults of `norms.ATTRIBUTES`.
    """

    bnorm_conversion: Conversion
    bnorm_base: ClassVar[Any] = BatchNormBase
    """The class whose `forward` this one calls, so that a patch of it runs here too."""

    @options.as_keywords
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        axis: int = 1,
        backend: str | None = None,
        **keywords: Any,
    ) -> None:
        """Takes `torch.nn`'s arguments, and from `axis` on those of `bnorm.forward`."""
        chosen = options.checked(keywords, type(self).__name__)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.axis = checks.integer("axis", axis)
        self.backend = devices.check_backend(backend)
        vars(self).update(chosen.as_attributes())
        statistics.fit_to_options(self, keywords)
        compat.compile_whole_call(self)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Only the true positions of `mask` enter the statistics; the others come out as 0."""
        if isinstance(input, Proxy):
            return reverting.record(self, input, mask)
        forward = self.bnorm_base.forward
        if forward not in self.bnorm_conversion.flowing:
            forward = functools.partial(checked, forward)
        y: Tensor = forward(self, input) if mask is None else forward(self, input, mask)
        return y

    bnorm_forward: ClassVar[Any] = forward

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def extra_repr(self) -> str:
        shown: str = super().extra_repr()  # type: ignore[no-untyped-call]
        chosen = norms.choices(self) | Options.of(self).changed()
        return shown + "".join(f", {name}={value!r}" for name, value in chosen.items())


for _name, _default in norms.ATTRIBUTES.items():
    setattr(Layer, _name, _default)


class _CountsConverted(ABCMeta):
    """A converted `nn.BatchNorm2d` keeps its class, but is an instance of `BatchNorm2d` too.

    It derives from `ABCMeta` so that a subclass of a layer may also be an abstract class.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        is_converted = DROP_INS.get(type(instance)) is cls and CONVERSION in vars(instance)
        return is_converted or super().__instancecheck__(instance)


class BatchNorm1d(Layer, nn.BatchNorm1d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm1d`, for input of shape `(N, C)` or `(N, C, L)`."""

    __module__ = _PUBLIC_MODULE
    bnorm_original = bnorm_base = nn.BatchNorm1d


class BatchNorm2d(Layer, nn.BatchNorm2d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm2d`, for input of shape `(N, C, H, W)`."""

    __module__ = _PUBLIC_MODULE
    bnorm_original = bnorm_base = nn.BatchNorm2d


class BatchNorm3d(Layer, nn.BatchNorm3d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm3d`, for input of shape `(N, C, D, H, W)`."""

    __module__ = _PUBLIC_MODULE
    bnorm_original = bnorm_base = nn.BatchNorm3d


DROP_INS: dict[type[Any], type[Layer]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}


class SyncBatchNorm(Layer):
    """Batch norm over the batches of all ranks, with the arguments of `torch.nn.SyncBatchNorm`.

    It is no subclass of that, which DistributedDataParallel refuses on the CPU. In eval mode, and
    without a process group, it is a plain norm.
    """

    __module__ = _PUBLIC_MODULE
    bnorm_original = bnorm_base = nn.SyncBatchNorm
    bnorm_is_synchronized = True
    process_group: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """The keyword `options` are those of `BatchNorm2d`."""
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*arguments, **options)
        Options.of(self).check_synchronized()
        self.process_group = process_group

    @staticmethod
    def convert_sync_batchnorm(module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's method, but in place. `convert(module, sync=True)` also fuses the norms."""
        for norm in filter(norms.is_trainable_norm, module.modules()):
            Options.of(norm).check_synchronized()
        for norm in filter(is_norm, module.modules()):
            convert_norm(norm)
            synchronize(norm, True if process_group is None else process_group)
            if norms.is_trainable_norm(norm):
                statistics.fit_to_options(norm, ())
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if isinstance(self, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            super()._check_input_dim(input)  # type: ignore[no-untyped-call]
        elif input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


def _reduce_synchronized(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle through a function, since a class from `_synchronized_class` cannot be imported."""
    cls = type(self)
    reduced: tuple[Any, ...] = cls.bnorm_original.__reduce_ex__(self, max(protocol, 2))
    is_made = "bnorm_recipe" in vars(cls)
    return (empty_synchronized, cls.bnorm_recipe, *reduced[2:]) if is_made else reduced


@functools.lru_cache(REMEMBERED)
def _synchronized_class(original: Any, kind: str, description: tuple[Any, ...]) -> type[Layer]:
    """A subclass of `SyncBatchNorm`, and if need be of `original`, with the original's name."""
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": _reduce_synchronized,
        "bnorm_original": original,
        "bnorm_base": getattr(original, "bnorm_base", original),
        "bnorm_recipe": (original, kind, description),
    }
    if kind == "trainable":

        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return original.forward(self, *args, **kwargs)

        namespace |= {"forward": forward, "bnorm_forward": forward}
    if issubclass(original, LazyModuleMixin) and original.cls_to_become is not None:
        later: Any = DROP_INS.get(original.cls_to_become, original.cls_to_become)
        namespace["cls_to_become"] = _synchronized_class(later, kind, description)
    # DistributedDataParallel refuses anything derived from `nn.SyncBatchNorm` on the CPU.
    own = [name for name in vars(original) if name != "forward" and not name.startswith("__")]
    is_needed = original.__bases__ != (nn.SyncBatchNorm,) or Description(*description).calls_super
    bases = (SyncBatchNorm, original) if is_needed or own else (SyncBatchNorm,)
    cls = types.new_class(original.__name__, bases, exec_body=lambda body: body.update(namespace))
    setattr(cls, CONVERSION, norm_conversion(cls, kind, description))
    return cls


def empty_synchronized(original: Any, kind: str, description: tuple[Any, ...]) -> nn.Module:
    """An empty norm of the class that `synchronize` gives one of the `original` class."""
    cls = _synchronized_class(original, kind, description)
    return cls.__new__(cls)


def synchronize(module: Any, process_group: Any) -> None:
    """Make a norm that has been through `convert_norm` a `SyncBatchNorm`, by changing its class.

    If `process_group` is True, the norm keeps the group that it has.
    """
    cls: Any = type(module)
    conversion = conversion_of(module)
    if isinstance(module, SyncBatchNorm):
        pass
    elif isinstance(module, nn.SyncBatchNorm) and obstacle(module, sync=True) is None:
        is_own = cls is not nn.SyncBatchNorm
        cls = _synchronized_class(cls, *foreign.recipe(module)) if is_own else SyncBatchNorm
    elif conversion is not None and norms.is_trainable_norm(module):
        vars(module).pop("bnorm_is_synchronized", None)
        original: Any = DROP_INS.get(cls, cls)
        cls = _synchronized_class(original, *conversion.recipe[1:])
    else:
        return
    module.__class__ = cls
    vars(module).pop(CONVERSION, None)
    compat.compile_whole_call(module)
    if process_group is not True:
        module.process_group = process_group


def _instead_of_a_new_norm(module: Any, process_group: Any) -> Any:
    """A converter would build a new norm, without the options, `freeze` or the guard.

    A norm with `ghost` stays as it is, since its statistics are of fewer samples than one rank has.
    """
    if module.ghost is None:
        synchronize(module, process_group)
    return module


def _convert_sync_batchnorm(_: Any, module: Any, cls: Any, process_group: Any) -> Any:
    for name, child in module.named_children():
        module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
    return _instead_of_a_new_norm(module, process_group)


class _Timm:
    """Stands in for timm's converter in each `waiting` conversion, as soon as that is imported."""

    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[Conversion] = weakref.WeakSet()

    def enter_converter(self) -> None:
        converter = getattr(sys.modules.get(_TIMMS_NORMS), "convert_sync_batchnorm", None)
        while self.waiting and type(converter) is types.FunctionType:
            method = Around(inspect.unwrap(converter), lambda _, *a: _instead_of_a_new_norm(*a))
            self.waiting.pop().methods.update(method.install())

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        """As a finder it finds nothing, but hears of the modules that follow timm's norms."""
        if name.startswith("timm."):
            self.enter_converter()


sys.meta_path.insert(0, _timm := _Timm())


def norm_conversion(cls: Any, kind: str, description: tuple[Any, ...]) -> Conversion:
    """The conversion for a norm whose `kind` is "layer", "instance", "trainable" or "frozen"."""
    has_own_forward = kind not in ("layer", "instance")
    own = foreign.own_forward(getattr(cls, "bnorm_base", cls)) if has_own_forward else None
    return _norm_conversion(cls, kind, description, own, own and entries.code_of(own))


@functools.lru_cache(REMEMBERED)
def _norm_conversion(
    cls: Any, kind: str, description: tuple[Any, ...], own: Any, *version: Any
) -> Conversion:
    """`own` is the class's own `forward`. `version` keys the cache, so that a reload is noticed."""
    if kind == "instance":
        normalizing = [forwards.NormForward(instances.PYTORCHS_FORWARD, instances.InstanceNorm())]
    else:
        normalizing = forwards.described(own, Description(*description))
    methods: list[Method] = [*normalizing]
    if issubclass(cls, Layer):
        methods.append(forwards.Forwarder(cls.bnorm_forward, normalizing))
    if kind != "frozen":
        methods += upkeep.methods()
        reverting.prepare_for_scripting()
    if kind in ("layer", "trainable"):
        converter = inspect.unwrap(nn.SyncBatchNorm.convert_sync_batchnorm.__func__)  # type: ignore[attr-defined]
        methods.append(Around(converter, _convert_sync_batchnorm, position=1))
    conversion = Conversion(methods, normalizing[0].norm, norm_conversion, cls, kind, description)
    if kind in ("layer", "trainable"):
        _timm.waiting.add(conversion)
        _timm.enter_converter()
    return conversion


def attach(module: nn.Module, kind: str, description: tuple[Any, ...]) -> None:
    """Give a norm of another class its conversion, and the attributes that it does not have yet."""
    attributes = {"bnorm_blocks": None} if kind == "frozen" else norms.ATTRIBUTES
    vars(module).update(attributes | vars(module))
    vars(module)[CONVERSION] = norm_conversion(type(module), kind, description)
    compat.compile_whole_call(module, kind != "frozen")


def convert_norm(module: nn.Module, instance: bool = False) -> None:
    """Convert a batch norm, or with `instance` an instance norm, unless it has an obstacle."""
    instance = instance and isinstance(module, compat.InstanceNormBase)
    if (instance or is_norm(module)) and norms.norm_of(module) is None and not obstacle(module):
        attach(module, *(("instance", ()) if instance else foreign.recipe(module)))


# The layers hold their conversion in their class.
setattr(Layer, CONVERSION, norm_conversion(Layer, "layer", ()))
# Pickles name them by this module.
norm_conversion.__module__ = empty_synchronized.__module__ = "bnorm.torch.classes"
