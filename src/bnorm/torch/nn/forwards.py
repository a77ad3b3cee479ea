"""What a converted norm has in the place of its `forward`."""

import functools
import sys
import warnings
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from bnorm.torch import compat, context
from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import Normalizer
from bnorm.torch.fusion.eager_run import EagerRun
from bnorm.torch.fusion.run import Run
from bnorm.torch.nn import delegation, handles, norms, statistics
from bnorm.torch.nn.foreign import Description


def is_pytorchs_own(function: Any, module: str) -> bool:
    """Whether `function` was defined in that module of PyTorch's, and so is no patch or wrapper."""
    code = getattr(function, "__code__", None)
    return (
        code is not None
        and code.co_filename.endswith(module.rpartition(".")[2] + ".py")
        and (function.__globals__ is vars(sys.modules[module]))
    )


# PyTorch's own `F.batch_norm`, or None if that had been patched before this import.
_BATCH_NORM = F.batch_norm if is_pytorchs_own(F.batch_norm, F.__name__) else None
# The `forward` of PyTorch's batch norms, whatever is put in its place later.
PYTORCHS_FORWARD = compat.BatchNormBase.forward


def _input_and_mask(input: Any = None, mask: Any = None, *, x: Any = None) -> tuple[Any, Any]:
    """PyTorch calls the first argument `input`, and other libraries `x`."""
    return x if input is None else input, mask


class NormForward(methods.Replacement):
    """A converted norm's `forward`. It gives way to a patch on the class or on `F.batch_norm`."""

    norm: Normalizer

    def __init__(self, original: Any, norm: Normalizer, takes_mask: bool = False) -> None:
        super().__init__("forward", original)
        self.norm, self.flow, self.takes_mask = norm, norm.flow, takes_mask

    def applies(self, module: Any) -> bool:
        return (
            type(module).forward is self.original
            and self.original.__code__ is self._code
            and F.batch_norm is _BATCH_NORM
        )

    def call_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            handles.handle_of(module) is None
            or not norms.is_trainable_norm(module)
            or self.applies(module)
        ):
            return super().call_original(module, args, kwargs)
        if used := norms.choices(module):
            why = "its class or F.batch_norm has been patched"
            warnings.warn(f"a norm runs without its option {min(used)}: {why}", stacklevel=2)
        with statistics.narrow_meanwhile(module):
            return super().call_original(module, args, kwargs)

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, mask = (
            (args[0], None) if len(args) == 1 and not kwargs else _input_and_mask(*args, **kwargs)
        )
        if (mask is not None and not self.takes_mask) or not isinstance(x, Tensor):
            return self.call_original(module, args, kwargs)
        if self.norm.then and context.is_undisturbed():
            run: Run = EagerRun()
        elif self.norm.then and not context.needs_standard_operators():
            run = Run()
        else:
            y = self.norm.normalize(module, x, None, None, mask)
            for name in self.norm.then:
                y = compat.child(module, name)(y)
            return y
        return run.done(self.norm.flow(run, module, x))


class _FrozenForward(NormForward):
    """The `forward` of a frozen norm, which runs the class's own for input that bnorm refuses."""

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else kwargs.get("x")
        if self.norm.accepts(module, x) and not context.needs_standard_operators():
            return super().call_converted(module, args, kwargs)
        return norms.without_padding(module, self.call_original(module, args, kwargs))


class _DelegatingForward(NormForward):
    """Runs the subclass's own code, which reaches bnorm where it would have reached PyTorch."""

    def __init__(self, original: Any, norm: Normalizer) -> None:
        super().__init__(original, norm)
        self._redirected = delegation.redirected(original)

    def applies(self, module: Any) -> bool:
        is_patched = compat.BatchNormBase.forward is not PYTORCHS_FORWARD
        return not (is_patched or isinstance(self._redirected, str)) and super().applies(module)

    def _base(self, module: Any, input: Any) -> Any:
        if not isinstance(input, Tensor):
            return PYTORCHS_FORWARD(module, input)
        return self.norm.normalize(module, input)

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self._redirected, str):
            raise RuntimeError(f"{type(module).__name__} has changed since: {self._redirected}")
        base = {delegation.BASE: functools.partial(self._base, module)}
        return self._redirected(module, *args, **kwargs, **base)


class _SynchronizedForward(NormForward):
    """The `forward` of a synchronized class. It is not set on an instance, and never gives way."""

    def applies(self, module: Any) -> bool:
        return True

    def call(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_converted(owner, args, kwargs)

    def call_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(module, *args, **kwargs)


class _SynchronizedDelegatingForward(_SynchronizedForward, _DelegatingForward):
    pass


def described(
    original: Any, description: Description, *, synchronized: bool = False
) -> NormForward:
    """The replacement for `original`, a class's own `forward` that does what `description` says."""
    if description.frozen:
        return _FrozenForward(original, norms.Frozen(description.then, description.eps))
    if description.calls_super:
        delegating = _SynchronizedDelegatingForward if synchronized else _DelegatingForward
        return delegating(original, norms.Delegating())
    return (_SynchronizedForward if synchronized else NormForward)(
        original, norms.Trainable(description.then)
    )
