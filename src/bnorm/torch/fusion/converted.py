"""The interfaces through which a run uses converted modules. `bnorm.torch.nn` implements them."""

import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

from bnorm.torch import tables
from bnorm.torch.context import is_dynamo_compiling
from bnorm.torch.fusion import entries
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.options import Act, NormCall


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

    def may_repeat(self, cls: type[Any]) -> bool:
        """Whether no patch, property or checkpoint keeps the class's norms from `normalize_again`.

        The answer holds until other code runs.
        """
        return False

    def is_steady(self, module: Any) -> bool:
        """Whether `in_region` gives the same for as long as the module's attributes are the same
        objects, and has no effects."""
        return False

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

        Call it only while `context.is_ordinary()` and `may_repeat` hold. With `may_overwrite`,
        nobody else can reach x, and so x may become the result.
        """
        return None

    def in_region(self, module: Any, x: Tensor, may_repeat: bool) -> NormCall | None:
        """Return the norm's call as a step of a region, or None if it cannot be one now.

        x is the region's input, which has the rank of the norm's. `may_repeat` says that
        `normalize_again` could be called. The call may be a plain tuple, and so may its settings.
        """
        return None

    def flow(self, module: Any, run: Any, value: Any) -> Any:
        """Do the module's `forward` within a run: defer the norm, and then `follow`."""
        return self.follow(run, module, run.defer(self, module, value))

    def follow(self, run: Any, module: Any, value: Any) -> Any:
        """Pass the norm's result through the children that `then` names."""
        for name in self.then:
            value = run.call(tables.child(module, name), value)
        return value


class Method:
    """What a converted module does in the place of one function of its class."""

    norm: Normalizer | None = None
    """How the module normalizes, if this method is the `forward` of a norm."""
    flow: Callable[..., Any] | None = None
    """Runs the method within a run, which may pass it a box. It takes the module, the run and the
    method's arguments."""

    def __init__(self, function: FunctionType, **entry: Any) -> None:
        """`entry` has any keywords for `entries.install`."""
        self.function, self._code, self._entry = function, function.__code__, entry
        self.original = entries.without_entry(function)

    def applies(self, module: Any) -> bool:
        """Whether a call of the function would still come to this method."""
        return self.function.__code__ is self._code

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle a call that has come through the function's entry."""
        raise NotImplementedError

    def install(self) -> dict[str, "Method"]:
        """Give the function its entry, and return by the entry's key the method that it calls."""
        key = entries.install(self.function, **self._entry)
        self._code = self.function.__code__
        return {key: self}


class Around(Method):
    """Calls `around(original, module, ...)` in the place of the function."""

    def __init__(self, function: FunctionType, around: Callable[..., Any], **entry: Any) -> None:
        super().__init__(function, **entry)
        self._around = around

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._around(self.original, module, *args, **kwargs)


class Conversion:
    """The methods of the converted modules of one class. Each holds this as `CONVERSION`."""

    def __init__(
        self,
        methods: Iterable[Method],
        norm: Normalizer | None,
        rebuild: Callable[..., "Conversion"] | None = None,
        *recipe: Any,
    ) -> None:
        """A pickle holds `rebuild(*recipe)`, which also installs the entries in a new process."""
        self.norm, self.rebuild, self.recipe = norm, rebuild, recipe
        self.methods: dict[str, Method] = {}
        """The methods by the keys of their entries."""
        self.flowing: dict[Any, Method] = {}
        """The methods that a run can enter, by their functions."""
        for method in methods:
            self.methods |= method.install()
            if method.flow is not None:
                self.flowing[method.function] = method

    def takes(self, key: str) -> bool:
        """Whether the entry that asks is for this module, and in no copy with other globals."""
        return key in self.methods and (
            is_dynamo_compiling()
            or sys._getframe(1).f_globals is self.methods[key].function.__globals__
        )

    def __deepcopy__(self, memo: Any) -> "Conversion":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self.rebuild, self.recipe


def conversion_of(module: Module) -> Conversion | None:
    conversion: Conversion | None = getattr(module, CONVERSION)
    return conversion


def method_of(bound: Any) -> Method | None:
    """The `Method` that a run may enter in the place of calling `bound`, if there is one."""
    if type(bound) is not MethodType or not isinstance(module := bound.__self__, Module):
        return None
    conversion = conversion_of(module)
    method = None if conversion is None else conversion.flowing.get(bound.__func__)
    return method if method is not None and method.applies(module) else None
