"""Shows a framework's arguments in the signature of a layer that only passes them on."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def extending(inherited: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator that shows `inherited`'s arguments, and the function's own keyword-only ones."""

    def decorate(function: F) -> F:
        theirs = inspect.signature(inherited).parameters
        own = inspect.signature(function).parameters.values()
        added = [p for p in own if p.kind is p.KEYWORD_ONLY and p.name not in theirs]
        merged = sorted([*theirs.values(), *added], key=lambda p: p.kind)
        function.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        return function

    return decorate
