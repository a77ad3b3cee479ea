"""The rewritten methods of a converted block, and how they start a run."""

import ast
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from bnorm.torch import context
from bnorm.torch.context import is_dynamo_compiling
from bnorm.torch.dispatch.devices import never_has_kernels
from bnorm.torch.fusion import decorators, entries, source
from bnorm.torch.fusion.converted import Method
from bnorm.torch.fusion.rewrite import rewrite
from bnorm.torch.fusion.run import Run


class Rewritten(Method):
    """Stands for a function whose calls and additions go through a run. `flow` is its new code."""

    flow: Callable[..., Any]

    def __init__(self, name: str, function: FunctionType, tree: ast.FunctionDef) -> None:
        super().__init__(function)
        self.name, self.tree, self.flow = name, tree, source.define(tree, function)
        self._defaults = function.__defaults__, function.__kwdefaults__

    def applies(self, module: Any) -> bool:
        # Reloaders put new code and defaults into the function that is there.
        function, (defaults, keyword_defaults) = self.function, self._defaults
        return (
            function.__code__ is self._code
            and (function.__defaults__ is defaults or context.is_compiling())
            and (function.__kwdefaults__ is keyword_defaults or context.is_compiling())
        )

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if isinstance(x, Tensor) and not is_dynamo_compiling() and never_has_kernels(x):
            return self.original(module, *args, **kwargs)
        is_undisturbed = context.is_undisturbed()
        if not is_undisturbed and context.needs_standard_operators():
            return self.original(module, *args, **kwargs)
        run = Run(is_undisturbed)
        try:
            if is_undisturbed and len(args) == 1 and not kwargs and self.name == "forward":
                return run.done(run.through_block(self, module, x))
            return run.done(self.flow(module, run, *args, **kwargs))
        except Exception:
            # A norm that was called before the error has to have made its update.
            with suppress(Exception):
                run.settle()
            raise


class Decorated(Method):
    """Stands for a method with decorators, which run as they are and lead to `inner`'s entry.

    No box passes through them.
    """

    def __init__(self, function: FunctionType, inner: Rewritten) -> None:
        super().__init__(function)
        self.name, self.inner = inner.name, inner

    def applies(self, module: Any) -> bool:
        return self.inner.applies(module)

    def flow(self, module: Any, run: Run, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run.call_unknown(MethodType(self.function, module), value, args, kwargs)

    def install(self) -> dict[str, Method]:
        return self.inner.install()


@functools.lru_cache(4096)
def _rewritten(name: str, function: FunctionType, *version: Any) -> Rewritten | str:
    """Rewrite a function without decorators. `version` keys the cache, so a reload is noticed."""
    try:
        return Rewritten(name, function, rewrite(source.read(entries.code_of(function)), function))
    except source.UnreadableError as error:
        return str(error)
    except (SyntaxError, ValueError):  # A local variable in a `match` pattern causes this.
        return "has syntax that cannot be rewritten"


def rewritten(function: Any, name: str = "forward") -> Rewritten | Decorated | str:
    """Return the replacement for the function as it is now, or why it cannot be rewritten."""
    if not isinstance(function, FunctionType):
        return "is not written in Python"
    try:
        inner = decorators.innermost(function, name)
    except source.UnreadableError as error:
        return str(error)
    defaults = id(inner.__defaults__), id(inner.__kwdefaults__)
    result = _rewritten(name, inner, entries.code_of(inner), *defaults)
    return result if inner is function or isinstance(result, str) else Decorated(function, result)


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
        unwrapped = inspect.unwrap(function)
        names += entries.code_of(
            unwrapped if type(unwrapped) is FunctionType else function
        ).co_names
        if not isinstance(result := rewritten(function, name), str):
            names += getattr(result, "inner", result).original.__code__.co_names
            found[name] = result
    return found
