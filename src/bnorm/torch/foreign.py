"""Other libraries' batch norms, and how to describe one more."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnorm.core import checks
from bnorm.torch import functional
from bnorm.torch.fusion.run import Norm, Run, flows_as
from bnorm.torch.layers import Layer
from bnorm.torch.options import Act, Options


class Description(NamedTuple):
    frozen: bool = False
    eps: float | None = None
    then: tuple[str, ...] = ()


# By top-level package and class name, so that nothing has to be imported.
_KNOWN = {
    ("timm", "BatchNormAct2d"): Description(then=("drop", "act")),
    ("timm", "FrozenBatchNormAct2d"): Description(frozen=True, then=("drop", "act")),
    ("torchvision", "FrozenBatchNorm2d"): Description(frozen=True),
    **{
        ("transformers", f"{model}FrozenBatchNorm2d"): Description(frozen=True, eps=1e-5)
        for model in (
            "Detr",
            "ConditionalDetr",
            "DeformableDetr",
            "DabDetr",
            "RTDetr",
            "TableTransformer",
        )
    },
}
_registered: dict[type[Any], Description] = {}


def register(
    cls: type[nn.Module],
    *,
    frozen: bool = False,
    eps: float | None = None,
    then: Sequence[str] = (),
) -> None:
    """Let `convert` treat a class with a `forward` of its own as a batch norm.

    Args:
        cls: Its `forward(x)` must do what is described here, and nothing else.
        frozen: It normalizes 4-D input with its `running_mean`, `running_var`, `weight` and `bias`,
            in training too. Otherwise it is a subclass of one of `torch.nn`'s batch norms, and
            starts by doing what that does.
        eps: For a frozen norm that has no attribute `eps`.
        then: The names of the child modules that it applies to the result, in order.
    """
    if not isinstance(cls, type) or not issubclass(cls, nn.Module if frozen else _BatchNorm):
        expected = "torch.nn.Module" if frozen else "a torch.nn batch norm, unless frozen=True"
        raise TypeError(f"cls is {cls!r}, but must be a subclass of {expected}")
    eps = None if eps is None else checks.eps(eps)
    _registered[cls] = Description(checks.flag("frozen", frozen), eps, checks.names("then", then))


def describe(cls: type[Any]) -> Description | None:
    """A subclass is known as long as it has the `forward` of a known class."""
    for base in cls.__mro__:
        name = base.__module__.partition(".")[0], base.__name__
        if (known := _registered.get(base) or _KNOWN.get(name)) is not None:
            return known
        if "forward" in vars(base):
            return None
    return None


def _flow(run: Run, norm: Any, x: Any) -> Any:
    x = run.defer(norm, x)
    for name in norm.bnorm_description.then:
        x = run.call(getattr(norm, name), x)
    return x


class _Described(Norm):
    bnorm_original: type[nn.Module]
    bnorm_description: Description

    @flows_as(_flow)
    def forward(self, x: Tensor) -> Any:
        if isinstance(x, torch.fx.Proxy) or not self.accepts(x):
            return self.bnorm_original.forward(self, x)
        run = Run()
        return run.done(_flow(run, self, x))


class Trainable(_Described, Layer):  # type: ignore[misc]
    """A layer whose `forward` goes on to its children, and takes no mask."""


class Frozen(_Described):
    """Its original runs wherever that would promote the input or differentiate the statistics."""

    def _vectors(self: Any) -> tuple[Any, ...]:
        return self.running_mean, self.running_var, self.weight, self.bias

    def accepts(self, x: Any) -> bool:
        vectors = self._vectors()
        return (
            isinstance(x, Tensor)
            and x.dim() == 4
            and all(t is None or t.dtype == x.dtype for t in vectors)
            and not (
                torch.is_grad_enabled() and (vectors[0].requires_grad or vectors[1].requires_grad)
            )
        )

    def normalize(
        self: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        as_unfused: bool = False,
    ) -> Tensor:
        eps = self.eps if self.bnorm_description.eps is None else self.bnorm_description.eps
        mask = None if mask is None else functional.as_mask(mask)
        options = Options(training=False, activation=activation, as_unfused=as_unfused)
        return functional.normalize((x, mask, residual, *self._vectors(), None), 0.0, eps, options)
