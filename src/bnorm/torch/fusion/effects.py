"""Proving from its source that a function has no effect beyond its result.

Such a function may compute with numbers and shapes, pad, convolve, and call others like it.
"""

import ast
import builtins
import functools
import math
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from bnorm.torch import compat, patches
from bnorm.torch.fusion import entries, source
from bnorm.utilities.cache import REMEMBERED

CONVOLUTION_FORWARDS = patches.stock_forwards(nn.Conv1d, nn.Conv2d)
PADDING_FORWARDS = patches.stock_forwards(nn.ConstantPad1d, nn.Identity)
_BUILTINS = "abs bool divmod float int isinstance len list max min range reversed sum tuple zip"
_PURE = [*map(vars(builtins).get, _BUILTINS.split()), math.ceil, math.floor, torch.clamp]
_PURE_METHODS = ("size", "dim", "ceil", "floor")
# A function with any other kind of syntax node is refused.
_ALLOWED_SYNTAX = (
    *(ast.Assign, ast.AnnAssign, ast.Return, ast.If, ast.Expr, ast.Pass),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Tuple, ast.List),
    *(
        ast.BinOp,
        ast.UnaryOp,
        ast.BoolOp,
        ast.Compare,
        ast.IfExp,
        ast.Call,
        ast.keyword,
        ast.Starred,
    ),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_DEEPEST_CALL = 5


class _RefusedError(Exception):
    """The code may have an effect."""


class _Proof(NamedTuple):
    """What has to stay as it is for a function to have no effects."""

    names: list[tuple[dict[str, Any], str, Any]]
    """The namespace, name and value of each name that leads to a callee. None means absent."""
    codes: list[tuple[FunctionType, Any]]
    """Each function that was checked, with the code that it had then."""
    children: list[str]
    """The attributes that the function calls on its first argument."""
    super_classes: list[Any]
    """The classes from which the function calls `super().forward`."""

    def holds(self, first_argument: Any) -> bool:
        return (
            all(space.get(name) is value for space, name, value in self.names)
            and all(function.__code__ is code for function, code in self.codes)
            and all(_only_pads(getattr(first_argument, name, None)) for name in self.children)
            and all(
                isinstance(first_argument, cls)
                and compat.convolves_as_usual(first_argument)
                and _inherited_forward(cls, first_argument) in CONVOLUTION_FORWARDS
                for cls in self.super_classes
            )
        )


def _inherited_forward(cls: Any, module: Any) -> Any:
    parent: Any = super(cls, module)
    return parent.forward.__func__


def _only_pads(module: Any) -> bool:
    return (
        isinstance(module, nn.Module)
        and getattr(module.forward, "__func__", None) in PADDING_FORWARDS
        and compat.runs_only_forward(module)
    )


def _resolve_global(node: ast.expr, function: FunctionType, proof: _Proof) -> Any:
    """Return the value of a global name, or of a dotted name that leads through Python modules.

    Each lookup is recorded in the proof. Any other expression gives None.
    """
    code = function.__code__
    if isinstance(node, ast.Name) and node.id not in (*code.co_varnames, *code.co_freevars):
        space, name, default = function.__globals__, node.id, vars(builtins).get(node.id)
    elif isinstance(node, ast.Attribute) and isinstance(
        owner := _resolve_global(node.value, function, proof), ModuleType
    ):
        space, name, default = vars(owner), node.attr, None
    else:
        return None
    proof.names.append((space, name, space.get(name)))
    return space.get(name, default)


def _check_call(callee: ast.expr, function: FunctionType, proof: _Proof, depth: int) -> None:
    found, code = _resolve_global(callee, function, proof), function.__code__
    is_known = any(found is pure for pure in (*_PURE, F.pad, F.conv1d, F.conv2d))
    if is_known or (found is super and depth == 0):
        return None
    if isinstance(found, FunctionType):
        return _check(found, proof, depth + 1)
    match callee:
        case ast.Attribute(attr=name) if found is None and name in _PURE_METHODS:
            return None
        case ast.Attribute(ast.Name(owner), name) if depth == 0 and owner == code.co_varnames[0]:
            return proof.children.append(name)
        case ast.Attribute(ast.Call(ast.Name("super"), []), "forward") if depth == 0:
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            return proof.super_classes.append(cells["__class__"].cell_contents)
    raise _RefusedError


def _check(function: FunctionType, proof: _Proof, depth: int) -> None:
    """Raise `_RefusedError` if the function may have an effect, and otherwise extend the proof."""
    if depth > _DEEPEST_CALL:
        raise _RefusedError
    proof.codes.append((function, function.__code__))
    for node in (
        part for line in source.read(entries.code_of(function)).body for part in ast.walk(line)
    ):
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        if not isinstance(node, _ALLOWED_SYNTAX) or (
            is_store and isinstance(node, ast.Attribute | ast.Subscript)
        ):
            raise _RefusedError
        if isinstance(node, ast.Call):
            _check_call(node.func, function, proof, depth)


@functools.lru_cache(REMEMBERED)
def _proof(function: FunctionType, code: Any) -> _Proof | None:
    proof = _Proof([], [], [], [])
    try:
        _check(function, proof, 0)
    except (_RefusedError, source.UnreadableError):
        return None
    return proof


def is_pure(callee: Any) -> bool:
    """Whether a function, or a module without hooks, is known to have no effects."""
    if patches.CONVOLUTION.are_patched():
        return False
    if callee is F.pad or _only_pads(callee):
        return True
    owner = None
    if isinstance(callee, nn.Module):
        owner, callee = callee, callee.forward
        callee = callee.__func__ if getattr(callee, "__self__", None) is owner else None
    proof = _proof(callee, callee.__code__) if type(callee) is FunctionType else None
    return proof is not None and proof.holds(owner)
