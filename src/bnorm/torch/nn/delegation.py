"""Rewriting a subclass's `forward`, so that its call of `super().forward` reaches bnorm."""

import ast
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from bnorm.torch.fusion import source
from bnorm.utilities.cache import REMEMBERED

BASE = "bnorm_base"
"""The keyword argument that the redirected method calls in the place of `super().forward`."""


class _Redirected(ast.NodeTransformer):
    calls = 0

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        match node:
            case ast.Attribute(ast.Call(ast.Name("super"), [] | [_, _]), "forward"):
                self.calls += 1
                return ast.copy_location(ast.Name(BASE, ast.Load()), node)
        return self.generic_visit(node)


@functools.lru_cache(REMEMBERED)
def _redirected(forward: FunctionType, version: Any) -> Callable[..., Any] | str:
    if hasattr(forward, "__wrapped__"):
        return "its forward is decorated"
    try:
        tree = source.read(forward)
    except source.UnreadableError as error:
        return f"its forward {error}"
    (visitor := _Redirected()).visit(tree)
    if not visitor.calls or "batch_norm" in forward.__code__.co_names:
        return "its forward does not leave the norm to super().forward"
    tree.args.kwonlyargs.append(ast.arg(BASE))
    tree.args.kw_defaults.append(None)
    return source.define(tree, forward)


def redirected(forward: Any) -> Callable[..., Any] | str:
    """`forward` with `BASE` in the place of `super().forward`, or the reason why it cannot be."""
    if not isinstance(forward, FunctionType):
        return "its forward is not written in Python"
    return _redirected(forward, forward.__code__)
