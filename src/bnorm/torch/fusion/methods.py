"""The methods that a converted block has in place of its own."""

import ast
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from bnorm.torch import context
from bnorm.torch.fusion import source
from bnorm.torch.fusion.rewrite import rewrite
from bnorm.torch.fusion.run import Run, flows_as


class Rewritten(NamedTuple):
    original: Any
    tree: ast.FunctionDef
    flow: Any


@functools.lru_cache(4096)
def rewritten(function: Any) -> Rewritten | str:
    """Or the reason why it cannot be."""
    try:
        tree = rewrite(source.read(function))
        return Rewritten(function, tree, source.define(tree, function))
    except source.UnreadableError as error:
        return str(error)
    except (SyntaxError, ValueError):  # As for a local variable in a `match` pattern.
        return "has syntax that cannot be rewritten"


def reachable(cls: type[Any]) -> dict[str, Rewritten]:
    """`forward`, and the methods of the class that it names, directly or through each other."""
    found: dict[str, Rewritten] = {}
    names, seen = ["forward"], set()
    while names:
        name = names.pop()
        function = inspect.getattr_static(cls, name, None)
        if name in seen or not isinstance(function, FunctionType):
            continue
        seen.add(name)
        names += getattr(inspect.unwrap(function), "__code__", function.__code__).co_names
        inherited = name != "forward" and str(function.__module__).startswith("torch.")
        if not inherited and isinstance(result := rewritten(function), Rewritten):
            found[name] = result
    return found


def _method(
    cls: type[Any], name: str, original: FunctionType, flow: FunctionType
) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(cls, name)
        if current is not original or context.needs_standard_operators():
            return current(self, *args, **kwargs)
        run = Run()
        return run.done(flow(run, self, *args, **kwargs))

    return flows_as(flow, (cls, name, original))(method)


def fused_methods(cls: type[Any]) -> dict[str, Callable[..., Any]]:
    return {name: _method(cls, name, r.original, r.flow) for name, r in reachable(cls).items()}
