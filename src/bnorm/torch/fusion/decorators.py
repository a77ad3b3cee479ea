"""Reaching the function under a method's decorators, and putting another one there.

A decorator's wrapper holds the function in its closure. A copy of the wrapper with one other cell
runs the same code on the same state, and calls the other function.
"""

import ast
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from bnorm.torch.fusion import source

# A wrapper may read these attributes of the function, since its stand-in has the same values.
_SHARED_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__")
_MOST_DECORATORS = 8


@dataclass(frozen=True)
class Wrapper:
    """A function that a decorator has made, with its code and inner function as they were found."""

    function: Any
    code: Any
    cell: int
    """The index of the closure cell that holds `inner`."""
    inner: Any

    def is_unchanged(self) -> bool:
        closure: Any = self.function.__closure__
        return (
            self.function.__code__ is self.code and closure[self.cell].cell_contents is self.inner
        )

    def around(self, inner: Any) -> FunctionType:
        """Return a copy of the wrapper that calls `inner` instead of its own inner function."""
        own, closure = self.function, list(self.function.__closure__ or ())
        closure[self.cell] = CellType(inner)
        copy = FunctionType(self.code, own.__globals__, None, own.__defaults__, tuple(closure))
        copy.__kwdefaults__, copy.__dict__ = own.__kwdefaults__, own.__dict__
        for name in _SHARED_ATTRIBUTES:
            setattr(copy, name, getattr(own, name))
        return copy


def _only_calls(wrapper: FunctionType, name: str) -> bool:
    """Whether the wrapper could not tell the function in its variable `name` from a stand-in."""
    tree = source.parse(wrapper.__code__)
    return all(
        (isinstance(parent, ast.Call) and parent.func is node and bool(parent.args))
        or (isinstance(parent, ast.Attribute) and parent.attr in _SHARED_ATTRIBUTES)
        for parent in ast.walk(tree)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Name) and node.id == name
    )


def _contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _wrapper(function: FunctionType, name: str) -> Wrapper | None:
    """Describe the function as a wrapper of the method `name`, or return None if it wraps nothing.

    Without `functools.wraps`, the wrapped function is recognized by its name.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None and function.__code__.co_name == name:
        return None
    for cell, inner in enumerate(map(_contents, function.__closure__ or ())):
        is_method = isinstance(inner, FunctionType) and inner.__name__ == name
        if isinstance(inner, FunctionType) and (inner is wrapped or (not wrapped and is_method)):
            if not _only_calls(function, function.__code__.co_freevars[cell]):
                raise source.UnreadableError("has a decorator that does more than call it")
            return Wrapper(function, function.__code__, cell, inner)
    if wrapped is not None:
        raise source.UnreadableError("has a decorator that cannot be looked into")
    return None


def wrappers(function: FunctionType, name: str) -> list[Wrapper]:
    """Return a method's wrappers, outermost first. The last one's `inner` is the bare method."""
    found: list[Wrapper] = []
    while (wrapper := _wrapper(function, name)) is not None:
        if len(found) == _MOST_DECORATORS:
            raise source.UnreadableError("has too many decorators")
        found.append(wrapper)
        function = wrapper.inner
    return found
