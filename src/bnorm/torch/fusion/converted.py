"""What a run knows of a converted module. `bnorm.torch.nn` fills it in for each kind."""

from collections.abc import Callable
from sys import getrefcount
from typing import Any

from torch import Tensor
from torch.nn import Module

from bnorm.torch import compat
from bnorm.torch.context import is_dynamo_compiling
from bnorm.torch.options import Act, NormCall

# The attribute of a converted module that holds what its methods are bound to.
HANDLE = "bnorm_handle"


class Normalizer:
    """How some kind of batch-norm module does its work together with an add and an activation."""

    then: tuple[str, ...] = ()
    """The children that its `forward` applies to the result."""
    fuses = True
    """Whether its `forward` is no more than `flow`, so that a run may take that over."""
    remembers_calls = False
    """Whether it has `normalize_again`, and accepts every tensor."""
    is_pytorchs_operator = False
    """Whether its own code calls PyTorch's batch norm, which keeps its input for backward."""

    def accepts(self, module: Any, x: Any) -> bool:
        """Whether `normalize` does for this input what the module's own code would."""
        return True

    def modules(self, module: Any) -> list[Any]:
        """The norms that a box of this kind and with that module will run."""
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
        """`normalize` where `context.is_undisturbed()`. None unless such a call has been made.

        With `may_overwrite`, nobody else can reach x, and so it may become the result.
        """
        return None

    def as_link(self, module: Any, x: Tensor) -> NormCall | None:
        """Its part in a chain whose tensors have x's rank and channels, if it can have one now."""
        return None

    def flow(self, run: Any, module: Any, value: Any) -> Any:
        return self.follow(run, module, run.defer(self, module, value))

    def follow(self, run: Any, module: Any, value: Any) -> Any:
        for name in self.then:
            value = run.call(compat.child(module, name), value)
        return value


class Method:
    """A function of bnorm's in the place of a method. A `Run` can enter it, passing boxes."""

    norm: Normalizer | None = None
    """If it is the `forward` of a norm."""
    flow: Callable[..., Any]
    """Takes the run, the module and the method's arguments."""
    function: Any

    def applies(self, module: Any) -> bool:
        """Whether nobody has patched what it stands for."""
        return True

    def mark(self, function: Any) -> None:
        self.function, function.bnorm_method = function, self


def method_of(function: Any) -> Method | None:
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
