"""The methods that a converted block has in place of its own, and how they start a run."""

import ast
import functools
import inspect
import operator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module

from bnorm.torch import compat, context
from bnorm.torch.fusion import decorators, source
from bnorm.torch.fusion.chaining import ChainingRun
from bnorm.torch.fusion.converted import HANDLE, Method, module_of
from bnorm.torch.fusion.eager_run import EagerRun, RecomputingRun
from bnorm.torch.fusion.rewrite import rewrite
from bnorm.torch.fusion.run import Run


def _through_the_handle(method: "Replacement") -> type:
    """A class whose `call` is the method's, for a compiler that does not follow a handle's methods.

    In such a method's closure it accepts classes and functions, but no other objects. So there the
    replacement is looked up again through the handle.
    """
    name = method.name

    def directly(*arguments: Any) -> Any:
        return method.call(*arguments)

    class Caller:
        @staticmethod
        def call(owner: Any, *rest: Any) -> Any:
            if context.is_dynamo_compiling() and not isinstance(owner, Module):
                return owner.bnorm_conversion.functions[name].bnorm_method.call(owner, *rest)
            return directly(owner, *rest)

    return Caller


class Replacement(Method):
    """Stands for the function `original`, while that is the method `name` of a module's class."""

    def __init__(self, name: str, original: FunctionType) -> None:
        self.name, self.original = name, original
        self._code = original.__code__
        self._defaults = original.__defaults__, original.__kwdefaults__
        caller = self if compat.COMPILER_FOLLOWS_HANDLES else _through_the_handle(self)
        self.mark(source.stand_in(original, caller))

    def applies(self, module: Any) -> bool:
        # Reloaders put new code and defaults into the function that is there.
        original, (defaults, keyword_defaults) = self.original, self._defaults
        return (
            getattr(type(module), self.name, None) is original
            and original.__code__ is self._code
            and (original.__defaults__ is defaults or context.is_compiling())
            and (original.__kwdefaults__ is keyword_defaults or context.is_compiling())
        )

    def call(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle a call of the stand-in `function`, whose `self` is a module or its handle."""
        module = module_of(owner)
        # A wrapper of another tool's may still hold the function after the module is reverted.
        if HANDLE in module.__dict__ and self.applies(module):
            return self.call_converted(module, args, kwargs)
        return self.call_original(module, args, kwargs)

    def call_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if context.is_undisturbed():
            run: Run = EagerRun() if context.saving.untouched is None else RecomputingRun()
        elif context.needs_standard_operators():
            return self.call_original(module, args, kwargs)
        else:
            run = Run() if context.is_compiling() else ChainingRun()
        try:
            return run.done(self.flow(run, module, *args, **kwargs))
        except Exception:
            # A norm that was called before the error has to have made its update.
            with suppress(Exception):
                run.settle()
            raise


class Rewritten(Replacement):
    """Stands for a method without decorators. Its `flow` is the rewritten code."""

    def __init__(self, name: str, original: FunctionType, tree: ast.FunctionDef) -> None:
        super().__init__(name, original)
        self.tree, self.flow = tree, source.define(tree, original)


class _UnderDecorators(Rewritten):
    """The rewritten function under a method's decorators.

    It runs whenever they call it, whichever module they pass.
    """

    def is_unchanged(self) -> bool:
        original = self.original
        defaults = original.__defaults__, original.__kwdefaults__
        return original.__code__ is self._code and (
            context.is_compiling() or all(map(operator.is_, defaults, self._defaults))
        )

    def call(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_converted(owner, args, kwargs)

    def call_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(module, *args, **kwargs)


class Decorated(Replacement):
    """Stands for a method with decorators.

    The decorators run as they are, around the rewritten method. No box passes through them.
    """

    def __init__(
        self, name: str, wrappers: list[decorators.Wrapper], inner: _UnderDecorators
    ) -> None:
        super().__init__(name, wrappers[0].function)
        self._wrappers, self.inner, self._decorated = wrappers, inner, inner.function
        for wrapper in reversed(wrappers):
            self._decorated = wrapper.around(self._decorated)

    def applies(self, module: Any) -> bool:
        return (
            super().applies(module)
            and self.inner.is_unchanged()
            and all(wrapper.is_unchanged() for wrapper in self._wrappers)
        )

    def call_converted(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._decorated(module, *args, **kwargs)

    def flow(self, run: Run, module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run.call_unknown(MethodType(self._decorated, module), value, args, kwargs)


@functools.lru_cache(4096)
def _rewritten(name: str, function: FunctionType, *version: Any) -> Rewritten | Decorated | str:
    """Do the work of `rewritten`. `version` only keys the cache, so that a reload is noticed."""
    try:
        wrappers = decorators.wrappers(function, name)
        inner = wrappers[-1].inner if wrappers else function
        tree = rewrite(source.read(inner), inner)
        if wrappers:
            return Decorated(name, wrappers, _UnderDecorators(name, inner, tree))
        return Rewritten(name, function, tree)
    except source.UnreadableError as error:
        return str(error)
    except (SyntaxError, ValueError):  # A local variable in a `match` pattern causes this.
        return "has syntax that cannot be rewritten"


def rewritten(function: Any, name: str = "forward") -> Rewritten | Decorated | str:
    """Return the replacement for the function as it is now, or why it cannot be rewritten."""
    if not isinstance(function, FunctionType):
        return "is not written in Python"
    innermost = getattr(inspect.unwrap(function), "__code__", None)
    defaults = id(function.__defaults__), id(function.__kwdefaults__)
    return _rewritten(name, function, function.__code__, innermost, *defaults)


def reachable(cls: type[Any]) -> dict[str, Rewritten | Decorated]:
    """Rewrite `forward` and the methods that it names, directly or not, and return them by name.

    Methods that cannot be rewritten are left out.
    """
    found: dict[str, Rewritten | Decorated] = {}
    names, seen = ["forward"], set()
    while names:
        if (name := names.pop()) in seen:
            continue
        seen.add(name)
        function = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if not isinstance(function, FunctionType):
            continue
        is_inherited = name != "forward" and str(function.__module__).startswith("torch.")
        if is_inherited or name.startswith("__"):
            continue
        names += getattr(inspect.unwrap(function), "__code__", function.__code__).co_names
        if not isinstance(result := rewritten(function, name), str):
            names += getattr(result, "inner", result).original.__code__.co_names
            found[name] = result
    return found
