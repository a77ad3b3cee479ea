"""Other libraries' batch norms, and how to describe one more."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from bnorm.core import checks
from bnorm.torch import compat
from bnorm.torch.nn import frozen_formulas


class Description(NamedTuple):
    """What a class's own `forward` does. The fields are the arguments of `register`."""

    frozen: bool = False
    eps: float | None = None
    then: tuple[str, ...] = ()
    calls_super: bool = False


# The keys are a top-level package and a class name, so that nothing has to be imported. These norms
# apply only those children in `then` that they have. A frozen norm that is only a formula needs
# no entry.
_KNOWN = {
    ("timm", "BatchNormAct2d"): Description(then=("drop", "act")),
    ("timm", "SyncBatchNormAct"): Description(then=("drop", "act")),
    ("timm", "SplitBatchNorm2d"): Description(calls_super=True),
    ("timm", "FrozenBatchNormAct2d"): Description(frozen=True, then=("drop", "act")),
}
# Each registered class's description, and the `forward` that the class had at the time.
_registered: dict[type[Any], tuple[Description, Any]] = {}


def register(
    cls: type[nn.Module],
    *,
    frozen: bool = False,
    eps: float | None = None,
    then: Sequence[str] = (),
    calls_super: bool = False,
) -> None:
    """Let `convert` treat a class with a `forward` of its own as a batch norm.

    Args:
        cls: Its `forward(x)` must do what is described here, and nothing else.
        frozen: It normalizes 4-D input with its `running_mean`, `running_var`, `weight` and `bias`,
            in training too. Otherwise it is a subclass of one of `torch.nn`'s batch norms, and
            starts by doing what that does.
        eps: For a frozen norm that has no attribute `eps`.
        then: The names of the child modules that it applies to the result, in order.
        calls_super: Its `forward` may do anything else, but normalizes only by calling
            `super().forward`. That call runs on bnorm, and nothing is fused with it.
    """
    base = nn.Module if frozen else compat.BatchNormBase
    if not (isinstance(cls, type) and issubclass(cls, base)):
        expected = "torch.nn.Module" if frozen else "a torch.nn batch norm, unless frozen=True"
        raise TypeError(f"cls is {cls!r}, but must be a subclass of {expected}")
    eps = None if eps is None else checks.eps(eps)
    frozen, then = checks.flag("frozen", frozen), checks.names("then", then)
    if checks.flag("calls_super", calls_super) and (frozen or then):
        raise ValueError(
            "calls_super=True runs the class's own code, so frozen and then do not apply"
        )
    _registered[cls] = Description(frozen, eps, then, calls_super), cls.forward


def original_of(module: nn.Module) -> type[nn.Module]:
    """The module's class, or for a synchronized class the one that it was made from."""
    cls = type(module)
    original: type[nn.Module] = vars(cls).get("bnorm_recipe", [cls])[0]
    return original


def forward_of(cls: type[Any]) -> Any:
    """A class's `forward` as it is stored. On a scripted class, `cls.forward` would fail."""
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


def _deciding_base(cls: type[Any]) -> Any:
    """The class itself or its nearest base that is registered, or that defines a `forward`."""
    return next(base for base in cls.__mro__ if base in _registered or "forward" in vars(base))


def describe(module: nn.Module) -> Description | None:
    """What the module's own `forward` does, or None if that is not known or has been replaced.

    A subclass is known as long as it has the `forward` of a known class.
    """
    base = _deciding_base(original_of(module))
    if base in _registered:
        description, forward = _registered[base]
        return description if base.forward is forward else None
    if known := _KNOWN.get((base.__module__.partition(".")[0], base.__name__)):
        code = getattr(base.forward, "__code__", None)
        if code is None or code.co_qualname != f"{base.__qualname__}.forward":
            return None
        return known._replace(then=tuple(name for name in known.then if hasattr(module, name)))
    is_frozen, eps = frozen_formulas.frozen_norm(forward_of(base))
    return Description(frozen=True, eps=eps) if is_frozen else None


def recipe(module: nn.Module) -> tuple[str, tuple[Any, ...]]:
    """How a batch norm is converted: "layer", "trainable" or "frozen", and its description."""
    if (described := describe(module)) is None:
        return "layer", ()
    return "frozen" if described.frozen else "trainable", tuple(described)


def own_forward(cls: type[Any]) -> Any:
    """The `forward` that a class's description is of, even if a patch has taken its place."""
    base = _deciding_base(cls)
    return _registered[base][1] if base in _registered else inspect.unwrap(cls.forward)
