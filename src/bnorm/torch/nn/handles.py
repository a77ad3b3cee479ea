"""Giving a module other methods while it keeps its exact class.

The methods are attributes of the instance. They are bound to a `Handle`, which refers to the module
weakly, so that a model is freed as soon as its last reference goes. Pickling, `copy` and
`nn.DataParallel` give a copy a handle of its own.
A module that was given a copy of the `__dict__` gets one when PyTorch first calls it.
"""

import copyreg
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from bnorm.torch import compat
from bnorm.torch.fusion.converted import HANDLE, method_of, module_of

_TOKEN = "bnorm_token"


class Conversion(NamedTuple):
    """What is done to the modules of one class."""

    functions: Mapping[str, Callable[..., Any]]
    """The new methods, by the names that they get. Each takes a handle or the module first."""
    attributes: Mapping[str, Any]
    """The attributes that are added, with their initial values."""
    restore: Callable[..., nn.Module]
    """Makes an empty module that is converted in this way, from its class and `recipe`."""
    recipe: tuple[Any, ...]


def _revived(cls: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    module = cls.__new__(cls)
    module.__dict__ = state
    return module


class Handle:
    """The `__self__` of a converted module's new methods, which passes for the module itself."""

    def __init__(self, module: nn.Module, conversion: Conversion) -> None:
        self.bnorm_conversion = conversion
        self.bnorm_forward = method_of(conversion.functions.get("forward"))
        self.bnorm_module: Callable[[], Any] = weakref.ref(module, self._outlive)
        self._class, self._state = type(module), vars(module)
        self.bnorm_token = vars(module)[_TOKEN] = []
        """If this list gains references, the module's `__dict__` has been copied."""
        self.bnorm_token_references = sys.getrefcount(self.bnorm_token)

    def _outlive(self, _: object) -> None:
        """Take over the attributes of a module that has been freed, so that its methods still work.

        Someone may hold one, as in `convert(Net()).forward(x)`. The attributes must then stop
        referring to the handle.
        """
        for name, value in [*self._state.items()]:
            if self.is_bound(value):
                del self._state[name]
        self.remove_from(self._state)
        self.bnorm_token_references -= 1
        self.bnorm_module = functools.partial(_revived, self._class, self._state)

    def bnorm_caller(self) -> Any:
        """The module that PyTorch is calling, when more than one `__dict__` holds this handle."""
        own = self.bnorm_module()
        for module in compat.calling_modules():
            if vars(module).get(HANDLE) is self:
                if module is not own:
                    self.remove_from(vars(module))
                    attach(module, self.bnorm_conversion)
                return module
        return own

    def remove_from(self, state: dict[str, Any]) -> None:
        """Remove this handle and its methods from `state`, but for any kept under another name."""
        for name in (*_COPYING, *self.bnorm_conversion.functions):
            if self.is_bound(state.get(name)):
                del state[name]
        if state.get(HANDLE) is self:
            del state[HANDLE]
            state.pop(_TOKEN, None)

    def is_bound(self, value: Any) -> bool:
        return type(value) is MethodType and value.__self__ is self

    def release(self, module: nn.Module) -> None:
        """Take the handle off the module. A method that a tool kept then calls the class's own."""
        self.remove_from(vars(module))
        self.bnorm_module, self._state = weakref.ref(module, self._outlive), {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "bnorm_module" not in vars(self):
            raise AttributeError(name)
        # A pickle of a method asks for it by its function's name.
        for own_name, function in self.bnorm_conversion.functions.items():
            if name in (own_name, function.__name__):
                return MethodType(function, self)
        return getattr(self.bnorm_module(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the handle itself, for a module that copies its attributes in a way of its own."""
        conversion = self.bnorm_conversion
        return handle_for, (self.bnorm_module(), conversion.restore, conversion.recipe)


def handle_of(module: nn.Module) -> Handle | None:
    return vars(module).get(HANDLE)


def handle_for(module: nn.Module, restore: Callable[..., nn.Module], recipe: Any) -> Handle:
    """The module's handle, which it is given first if it has none. Pickles name this function."""
    if HANDLE not in vars(module):
        # The sample loses its handle when it is freed.
        sample = restore(type(module), *recipe)
        attach(module, vars(sample)[HANDLE].bnorm_conversion)
    handle: Handle = vars(module)[HANDLE]
    return handle


def outside_blocks(state: dict[str, Any]) -> dict[str, Any]:
    """The state for a copy, which is in no block of `mask`, `pause_updates` or `pool_updates`."""
    return {n: v for n, v in state.items() if n not in ("bnorm_padding", "bnorm_updates")}


def _reduce(owner: Any, protocol: int) -> Any:
    """What pickling, `copy.copy` and `copy.deepcopy` call."""
    module = module_of(owner)
    reduced, handle = module.__class__.__reduce_ex__(module, max(protocol, 2)), handle_of(module)
    is_usual = reduced[0] is copyreg.__newobj__ and len(reduced[1]) == 1  # type: ignore[attr-defined]
    if handle is None or not is_usual or not isinstance(reduced[2], dict):
        return reduced
    conversion, state = handle.bnorm_conversion, dict(reduced[2])
    handle.remove_from(state)
    return (
        conversion.restore,
        (type(module), *conversion.recipe),
        outside_blocks(state),
        *reduced[3:],
    )


def _replicate(owner: Any) -> Any:
    module = module_of(owner)
    replica = getattr(type(module), compat.REPLICATE)(module)
    if (handle := handle_of(replica)) is not None:
        handle.remove_from(vars(replica))
        attach(replica, handle.bnorm_conversion)
    return replica


_COPYING: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce, compat.REPLICATE: _replicate}


def attach(module: nn.Module, conversion: Conversion) -> None:
    """Give the module a conversion's methods and attributes, but for those it already has."""
    handle, state = Handle(module, conversion), vars(module)
    functions = {**_COPYING, **conversion.functions}
    methods = {name: MethodType(function, handle) for name, function in functions.items()}
    for name, value in {HANDLE: handle, **conversion.attributes, **methods}.items():
        state.setdefault(name, value)


def detach(module: nn.Module) -> None:
    """Undo `attach`. A method that a tool keeps under another name becomes the class's own."""
    if (handle := handle_of(module)) is not None:
        handle.release(module)
        own_names = {f: name for name, f in handle.bnorm_conversion.functions.items()}
        for name, value in [*vars(module).items()]:
            if handle.is_bound(value) and hasattr(module, own_names.get(value.__func__, "")):
                vars(module)[name] = getattr(type(module), own_names[value.__func__]).__get__(
                    module
                )
        for name in handle.bnorm_conversion.attributes:
            vars(module).pop(name, None)
