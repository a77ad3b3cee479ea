"""The drop-in layers: `BatchNorm1d`, `2d`, `3d` and `SyncBatchNorm`. `norms` runs their calls."""

from abc import ABCMeta
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from bnorm.core import checks, options
from bnorm.core.options import Options
from bnorm.torch import compat
from bnorm.torch.dispatch import devices
from bnorm.torch.fusion.converted import HANDLE, Method
from bnorm.torch.nn import handles, norms, resets, reverting, statistics

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = compat.BatchNormBase

_PUBLIC_MODULE = "bnorm.torch"


class Layer(BatchNormBase):
    """PyTorch's batch-norm module on bnorm's kernels.

    One that has taken on this class, as a synchronized one does, has not been through `__init__`,
    and so the class has the defaults of `norms.ATTRIBUTES`.
    """

    bnorm_norm = norms.Trainable()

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
        statistics.fit_to_options(self)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Only the true positions of `mask` enter the statistics; the others come out as 0."""
        if isinstance(input, Proxy):
            return reverting.record(self, input, mask)
        return self.bnorm_norm.normalize(self, input, None, None, mask)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        norms.keep_frozen(self)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        before = statistics.of(self)
        getattr(super(), compat.CAST)(*args, **kwargs)
        statistics.widen(self, before)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return handles.outside_blocks(state)

    def __prepare_scriptable__(self) -> Any:
        return reverting.twin(self)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, statistics.admitted(self, name, tensor), persistent)

    def reset_running_stats(self) -> None:
        resets.reset(self, super().reset_running_stats)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def extra_repr(self) -> str:
        shown: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return shown + "".join(f", {n}={value!r}" for n, value in norms.choices(self).items())


for _name, _default in norms.ATTRIBUTES.items():
    setattr(Layer, _name, _default)
_forward = Method()
_forward.norm, _forward.flow = Layer.bnorm_norm, Layer.bnorm_norm.flow
_forward.mark(Layer.forward)


class _CountsConverted(ABCMeta):
    """A converted `nn.BatchNorm2d` keeps its class, but is an instance of `BatchNorm2d` too.

    It derives from `ABCMeta` so that a subclass of a layer may also be an abstract class.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        is_converted = DROP_INS.get(type(instance)) is cls and HANDLE in vars(instance)
        return is_converted or super().__instancecheck__(instance)


class BatchNorm1d(Layer, nn.BatchNorm1d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm1d`, for input of shape `(N, C)` or `(N, C, L)`."""

    __module__, bnorm_original = _PUBLIC_MODULE, nn.BatchNorm1d


class BatchNorm2d(Layer, nn.BatchNorm2d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm2d`, for input of shape `(N, C, H, W)`."""

    __module__, bnorm_original = _PUBLIC_MODULE, nn.BatchNorm2d


class BatchNorm3d(Layer, nn.BatchNorm3d, metaclass=_CountsConverted):
    """`torch.nn.BatchNorm3d`, for input of shape `(N, C, D, H, W)`."""

    __module__, bnorm_original = _PUBLIC_MODULE, nn.BatchNorm3d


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

    __module__, bnorm_original = _PUBLIC_MODULE, nn.SyncBatchNorm
    bnorm_is_synchronized = True
    process_group: Any = None
    # It converts a whole model, so `bnorm.torch.tools.conversion` defines it.
    convert_sync_batchnorm: ClassVar[Callable[..., nn.Module]]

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

    def _check_input_dim(self, input: Tensor) -> None:
        if isinstance(self, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            super()._check_input_dim(input)  # type: ignore[no-untyped-call]
        elif input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
