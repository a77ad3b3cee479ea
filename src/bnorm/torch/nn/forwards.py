"""What a converted norm does in the place of its `forward`."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn

from bnorm.torch import compat, context, patches, tables
from bnorm.torch.fusion.converted import Method, Normalizer
from bnorm.torch.fusion.run import Run
from bnorm.torch.nn import norms
from bnorm.torch.nn.foreign import Description

PYTORCHS_FORWARDS = [
    function
    for cls in (compat.BatchNormBase, nn.SyncBatchNorm)
    if (function := patches.stock_method(cls, "forward"))
]


def _input_and_mask(input: Any = None, mask: Any = None, *, x: Any = None) -> tuple[Any, Any]:
    """PyTorch calls the first argument `input`, and other libraries `x`."""
    return x if input is None else input, mask


class NormForward(Method):
    """A norm's `forward`. PyTorch's own also takes a mask, once the norm is converted."""

    norm: Normalizer

    def __init__(self, function: FunctionType, norm: Normalizer) -> None:
        self.takes_mask = compat.is_pytorchs_own(function, "forward")
        super().__init__(function, takes_more=self.takes_mask, is_of_norm=True)
        self.norm, self.flow = norm, norm.flow

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_alone = len(args) == 1 and not kwargs
        x, mask = (args[0], None) if is_alone else _input_and_mask(*args, **kwargs)
        if (mask is not None and not self.takes_mask) or not isinstance(x, Tensor):
            return self.original(module, *args, **kwargs)
        if not self.norm.then:
            return self.norm.normalize(module, x, None, None, mask)
        is_undisturbed = context.is_undisturbed()
        if not is_undisturbed and context.needs_standard_operators():
            y = self.norm.normalize(module, x, None, None, mask)
            for name in self.norm.then:
                y = tables.child(module, name)(y)
            return y
        run = Run(is_undisturbed)
        return run.done(self.norm.flow(module, run, x))


class _FrozenForward(NormForward):
    """The `forward` of a frozen norm, which runs the class's own for input that bnorm refuses."""

    norm: norms.Frozen

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if self.norm.accepts(module, x) and not context.needs_standard_operators():
            return super().call(module, args, kwargs)
        return self.norm.without_padding(module, self.original(module, *args, **kwargs))


class Forwarder(Method):
    """The `forward` of one of bnorm's classes, which calls that of its `bnorm_base`."""

    def __init__(self, function: FunctionType, targets: list[NormForward]) -> None:
        super().__init__(function)
        self.norm, self.flow, self._targets = targets[0].norm, targets[0].flow, targets
        self.takes_mask = targets[0].takes_mask

    def applies(self, module: Any) -> bool:
        called = module.bnorm_base.forward
        for target in self._targets:
            if called is target.function:
                return target.applies(module)
        return False

    def install(self) -> dict[str, Method]:
        return {}


def described(own: Any, description: Description) -> list[NormForward]:
    """The methods for a class whose `own` forward does what `description` says.

    It is None for a class that has PyTorch's.
    """
    if description.frozen:
        return [_FrozenForward(own, norms.Frozen(description.then, description.eps))]
    if own is not None and not description.calls_super:
        return [NormForward(own, norms.Trainable(description.then))]
    # A subclass's own code runs as it is, and comes to these through `super().forward`.
    norm = norms.Delegating() if description.calls_super else norms.Trainable()
    return [NormForward(function, norm) for function in PYTORCHS_FORWARDS]
