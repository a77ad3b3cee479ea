"""Other libraries' batch norms, and how to describe one more."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from bnorm.core import checks
from bnorm.torch import compat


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
    if not isinstance(cls, type) or not issubclass(
        cls, nn.Module if frozen else compat.BatchNormBase
    ):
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
