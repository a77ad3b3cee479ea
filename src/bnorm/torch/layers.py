"""The drop-in layers."""

import importlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from bnorm import backends
from bnorm.core import checks
from bnorm.torch import context, devices, eager, functional, masks, standard
from bnorm.torch.fusion.run import Norm, Run, flows_as
from bnorm.torch.options import Act, Options

STATISTICS = ("running_mean", "running_var", "running_count")
ALONE = "", 1
# Adding a Python number would make such a tensor each time.
with torch.inference_mode(False):
    _ONE = torch.tensor(1, device="cpu")


def _twins() -> Any:
    # It needs `revert`, which needs these classes.
    return importlib.import_module("bnorm.torch.twins")


def scriptable(module: nn.Module) -> Any:
    """What `torch.jit.script` compiles in place of a converted module."""
    return _twins().twin(module)


def _defer(run: Run, norm: Norm, x: Any) -> Any:
    return run.defer(norm, x)


class Layer(Norm, _BatchNorm):
    """PyTorch's batch-norm module on bnorm's kernels.

    A converted layer has not been through `__init__`, and takes the class's defaults.
    """

    axis = 1
    unbiased = True
    online = False
    skip_nonfinite = False
    backend = backends.AUTO
    bnorm_frozen: tuple[str, ...] | None = None
    """If it is frozen, the parameters that were made to stop training."""
    bnorm_padding: tuple[masks.Padding | None, bool] = None, False
    """That of a `mask` block, and whether the block was entered in a backward pass."""

    def bnorm_ranks(self) -> tuple[str, int]:
        """As `collectives.describe`."""
        return ALONE

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no `mask` block."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("bnorm_padding", None)
        return state

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.training = mode and self.bnorm_frozen is None
        return self

    def normalize(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        as_unfused: bool = False,
    ) -> Tensor:
        routine = type(x) is Tensor and context.is_routine()
        if not routine and isinstance(x, Proxy):
            return standard.finish(_twins().record(self, x, mask), residual, activation, None)
        padding = self.bnorm_padding[0] if routine else masks.current(self)
        if mask is None and padding is not None:
            self._check_input_dim(x)  # type: ignore[no-untyped-call]
            mask = padding.lined_up(x, self.axis)
            # This mask is for the norm alone, where a fused one would zero what follows too.
            if residual is not None or (activation is not None and not activation.keeps_zero):
                return standard.finish(self.normalize(x, mask=mask), residual, activation, None)
        mean, var, weight, bias, counter = self._tensors()
        training = self.training
        tracks = training and self.track_running_stats
        if training and not tracks:
            mean = var = None
        # The fields of `Options`, which take twice as long to build.
        options: Any = (
            training or (mean is None and var is None),
            self.online,
            (self.axis,),
            activation,
            self.unbiased,
            self.skip_nonfinite,
            self.backend,
            as_unfused,
        ) + (self.bnorm_ranks() if training else ALONE)
        count = self._buffers.get("running_count") if tracks else None
        mask = None if mask is None else functional.as_mask(mask)
        tensors = x, mask, residual, mean, var, weight, bias, count
        self._check_input_dim(x)  # type: ignore[no-untyped-call]

        counts = tracks and counter is not None
        momentum: Any = self.momentum
        if momentum is None:
            momentum = 1 / (counter + 1).double() if counts and count is None else 0.0
        if (
            routine
            and type(momentum) is float
            and self.eps > 0
            and (ready := eager.recall(tensors, options))
        ):
            y = eager.run(ready, tensors, momentum, self.eps)
        else:
            y = functional.normalize(tensors, momentum, self.eps, Options(*options))
        if counts and (routine or not context.is_recomputing()):
            counter.add_(_ONE if routine else 1)
        return y

    def keeps_input(self) -> bool:
        return self.training and not self.online

    def _tensors(self) -> tuple[Any, ...]:
        # `Module.__getattr__` takes a microsecond each. Pruning and sharding make them attributes.
        buffers, parameters = self._buffers, self._parameters
        if "weight" not in self.__dict__:
            try:
                statistics = buffers["running_mean"], buffers["running_var"]
                return (
                    *statistics,
                    parameters["weight"],
                    parameters["bias"],
                    buffers["num_batches_tracked"],
                )
            except KeyError:
                pass
        return self.running_mean, self.running_var, self.weight, self.bias, self.num_batches_tracked

    @flows_as(_defer)
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Only the true positions of `mask` enter the statistics; the others come out as 0."""
        return self.normalize(input, None, None, mask)

    def widen_statistics(self, before: dict[str, Any]) -> None:
        """Where a running statistic has become too narrow, take it from `before` instead."""
        for name in STATISTICS:
            now, exact = self._buffers.get(name), self.online or name == "running_count"
            wide = torch.float64 if exact else torch.float32
            if now is not None and (now.dtype in standard.NARROW or (exact and now.dtype != wide)):
                source = now if before[name].is_meta else before[name]
                self._buffers[name] = source.to(now.device, wide)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.widen_statistics(before)
        return self

    __prepare_scriptable__ = scriptable

    def become(self, original: type[nn.Module]) -> None:
        self.__class__ = original  # type: ignore[assignment]
        vars(self).pop("bnorm_frozen", None)
        weight = self._parameters.get("weight")  # Under `torch.fx` the attribute is a proxy.
        if weight is not None and weight.dtype in standard.NARROW:
            self.to(weight.dtype)


class Constructed(Layer):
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
        unbiased: bool = True,
        online: bool = False,
        skip_nonfinite: bool = False,
        backend: str | None = None,
    ) -> None:
        """Takes `torch.nn`'s arguments, and from `axis` on those of `bnorm.forward`."""
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.axis = checks.integer("axis", axis)
        self.unbiased = checks.flag("unbiased", unbiased)
        self.online = checks.flag("online", online)
        self.skip_nonfinite = checks.flag("skip_nonfinite", skip_nonfinite)
        self.backend = devices.check_backend(backend)
        if checks.keeps_count(track_running_stats, momentum, online, skip_nonfinite):
            assert self.running_mean is not None
            self.register_buffer("running_count", torch.zeros_like(self.running_mean))
        self.widen_statistics(self._buffers)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        if (count := self._buffers.get("running_count")) is not None:
            count.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def extras(self) -> dict[str, Any]:
        """The options in use that PyTorch's layer does not have."""
        names = ["axis", "unbiased", "online", "skip_nonfinite"]
        names += ["backend"] * (not devices.is_default(self.backend))
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(Layer, n)}

    def extra_repr(self) -> str:
        shown: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return shown + "".join(f", {name}={value!r}" for name, value in self.extras().items())


class BatchNorm1d(Constructed, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, for input of shape `(N, C)` or `(N, C, L)`."""


class BatchNorm2d(Constructed, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, for input of shape `(N, C, H, W)`."""


class BatchNorm3d(Constructed, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, for input of shape `(N, C, D, H, W)`."""


DROP_INS: dict[type[Any], type[Constructed]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}
# Pickles name a class by its module, and this one is public.
for _layer in DROP_INS.values():
    _layer.__module__ = __package__
