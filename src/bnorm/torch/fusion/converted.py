"""The interfaces through which a run uses converted modules. `bnorm.torch.nn` implements them."""

from collections.abc import Callable
from sys import getrefcount
from types import MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

from bnorm.torch import compat
from bnorm.torch.context import is_dynamo_compiling
from bnorm.torch.options import Act, NormCall

# A converted module keeps its handle, to which its new methods are bound, in this attribute.
HANDLE = "bnorm_handle"


class Normalizer:
    """How some kind of batch-norm module does its work together with an add and an activation."""

    then: tuple[str, ...] = ()
    """The names of the children that the module's `forward` applies to the norm's result."""
    fuses = True
    """Whether the module's `forward` does no more than `flow`, so that a run may take it over."""
    remembers_calls = False
    """Whether this kind of norm implements `normalize_again`, and accepts every tensor."""
    original_keeps_input = False
    """Whether the original code calls PyTorch's batch norm, which keeps its input for backward."""

    def accepts(self, module: Any, x: Any) -> bool:
        """Whether `normalize` does for this input what the module's own code would."""
        return True

    def modules(self, module: Any) -> list[Any]:
        """Return the norm modules that a box with this normalizer and this module will run."""
        return [module]

    def keeps_input(self, module: Any) -> bool:
        """Whether backward is sure to need the input."""
        return False

    def normalize(
        self,
        module: Any,
        x: Tensor,
        residual: Tensor | None = None,
        activation: Act | None = None,
        mask: Tensor | None = None,
        saves_like_pytorch: bool = False,
    ) -> Tensor:
        raise NotImplementedError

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
        """Do `normalize` faster by repeating an earlier call of its kind, or else return None.

        Call it only while `context.is_undisturbed()` holds. With `may_overwrite`, nobody else can
        reach x, and so x may become the result.
        """
        return None

    def as_link(self, module: Any, x: Tensor) -> NormCall | None:
        """Return the norm's call as a part of a depthwise chain, or None if it cannot join now.

        The chain's tensors have the rank and the channels of x.
        """
        return None

    def flow(self, run: Any, module: Any, value: Any) -> Any:
        """Do the module's `forward` within a run: defer the norm, and then `follow`."""
        return self.follow(run, module, run.defer(self, module, value))

    def follow(self, run: Any, module: Any, value: Any) -> Any:
        """Pass the norm's result through the children that `then` names."""
        for name in self.then:
            value = run.call(compat.child(module, name), value)
        return value


class Method:
    """A function of bnorm's in the place of a method. A `Run` can enter it, passing boxes."""

    norm: Normalizer | None = None
    """How the module normalizes, if this method is the `forward` of a norm."""
    flow: Callable[..., Any]
    """Runs the method within a run. It takes the run, the module and the method's arguments."""
    function: Any
    """The function that is bound to the module in the place of the original method."""

    def applies(self, module: Any) -> bool:
        """Whether this can still stand for the module's own method, which nobody has patched."""
        return True

    def mark(self, function: Any) -> None:
        """Make `function` this method's function, so that `method_of` leads back here from it."""
        self.function, function.bnorm_method = function, self


def _function_of(bound: MethodType) -> Any:
    function, owner = bound.__func__, bound.__self__
    is_lost = not compat.COMPILER_FOLLOWS_HANDLES and is_dynamo_compiling()
    if is_lost and hasattr(owner, "bnorm_conversion"):
        # Such a compiler reads no attribute of a function that it got from a handle's method.
        for own in owner.bnorm_conversion.functions.values():
            if own is function:
                return own
    return function


def method_of(callee: Any) -> Method | None:
    """Return the `Method` of a function of bnorm's, bound or not, or None for any other callee."""
    function = _function_of(callee) if type(callee) is MethodType else callee
    method: Method | None = getattr(function, "bnorm_method", None)
    # `functools.wraps` copies the mark to a wrapper, which must not be skipped.
    return method if method is not None and method.function is function else None


def module_of(owner: Any) -> Any:
    """The module that a method of bnorm's is bound to, directly or through its handle."""
    if isinstance(owner, Module):
        return owner
    if not is_dynamo_compiling() and getrefcount(owner.bnorm_token) > owner.bnorm_token_references:
        return owner.bnorm_caller()
    return owner.bnorm_module()
