"""Proving from its source that a function has no effect beyond its result.

Such a function may compute, use what a `Vocabulary` lists, and call others like it.
"""

import ast
import builtins
import itertools
import math
from dataclasses import dataclass, field
from inspect import CO_NESTED
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling

from bnorm.torch import compat, patches
from bnorm.torch.fusion import entries, source
from bnorm.utilities.cache import REMEMBERED, Cache

CONVOLUTION_FORWARDS = patches.stock_forwards(nn.Conv1d, nn.Conv2d)
PADDING_FORWARDS = patches.stock_forwards(nn.ConstantPad1d, nn.Identity)
# A function with any other kind of syntax node is refused.
_ALLOWED_SYNTAX = (
    *(ast.Assign, ast.AnnAssign, ast.Return, ast.If, ast.Expr, ast.Pass),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Tuple, ast.List),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Call, ast.keyword, ast.Starred),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_DEEPEST_CALL = 5


class RefusedError(Exception):
    """The code may have an effect."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """What a function may use beyond `_ALLOWED_SYNTAX`."""

    functions: tuple[Any, ...]
    methods: tuple[str, ...]
    syntax: tuple[type, ...] = ()


_BUILTINS = "abs bool divmod float int isinstance len list max min range reversed sum tuple zip"
_PURE = *map(vars(builtins).get, _BUILTINS.split()), math.ceil, math.floor, torch.clamp
_PADDING = Vocabulary((*_PURE, F.pad, F.conv1d, F.conv2d), ("size", "dim", "ceil", "floor"))
_numbers = itertools.count()


@dataclass(eq=False)
class Proof:
    """What has to stay as it is for a function to have no effects, or else to be refused."""

    cls: type | None = None
    """That of the module, if the function is its method."""
    is_refused: bool = False
    number: int = field(default_factory=lambda: next(_numbers))
    names: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    """The namespace, name and value of each global that it reads. None means absent."""
    codes: list[tuple[FunctionType, Any]] = field(default_factory=list)
    """Each function that was checked, with the code that it had then."""
    values: list[Any] = field(default_factory=list)
    """What those names and its defaults stand for. A variable of an enclosing function, and an
    item or attribute of any other object, count as `...`."""
    attributes: list[str] = field(default_factory=list)
    """Those that the function reads of its first argument."""
    children: list[str] = field(default_factory=list)
    """Those of them that it calls."""
    methods: dict[str, tuple[FunctionType, bool]] = field(default_factory=dict)
    """Those of the children that are functions, and so were checked too, as `_method` has them."""
    super_classes: list[Any] = field(default_factory=list)
    """The classes from which the function calls `super().forward`."""

    def holds(self, owner: Any) -> bool:
        for space, name, value in self.names:
            if space.get(name) is not value:
                return False
        for name, method in self.methods.items():
            if _method(getattr(owner, name, None), owner) != method:
                return False
        return all(function.__code__ is code for function, code in self.codes)


_proofs: Cache[tuple[FunctionType, Vocabulary, type], Proof] = Cache(REMEMBERED)


def _method(callee: Any, owner: Any) -> tuple[Any, bool]:
    """The function that the callee stands for, and whether it gets the owner first."""
    is_bound = type(callee) is MethodType and callee.__self__ is owner
    return callee.__func__ if is_bound else callee, is_bound


def _inherited_forward(cls: Any, module: Any) -> Any:
    parent: Any = super(cls, module)
    return parent.forward.__func__


def _only_pads(module: Any) -> bool:
    return (
        isinstance(module, nn.Module)
        and getattr(module.forward, "__func__", None) in PADDING_FORWARDS
        and compat.runs_only_forward(module)
    )


def _resolve_global(node: ast.expr, function: FunctionType, proof: Proof) -> Any:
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


def resolved(node: ast.expr, function: FunctionType) -> Any:
    return _resolve_global(node, function, Proof())


def _check_call(
    callee: ast.expr,
    function: FunctionType,
    words: Vocabulary,
    proof: Proof,
    depth: int,
    owner: Any,
) -> None:
    found, code = _resolve_global(callee, function, proof), function.__code__
    is_known = found is not None and any(found is pure for pure in words.functions)
    if is_known or (found is super and owner is not None):
        return None
    if isinstance(found, FunctionType):
        return _check(found, words, proof, depth + 1, None)
    match callee:
        case ast.Attribute(ast.Name(first), name) if (
            owner is not None and first == code.co_varnames[0]
        ):
            method, is_bound = _method(getattr(owner, name, None), owner)
            if type(method) is FunctionType:
                proof.methods[name] = method, is_bound
                _check(method, words, proof, depth + 1, owner if is_bound else None)
            return proof.children.append(name)
        case ast.Attribute(ast.Attribute(), name) if name.endswith("_"):
            raise RefusedError  # It changes a tensor that an object holds.
        case ast.Attribute(attr=name) if found is None and name in words.methods:
            return None
        case ast.Attribute(ast.Call(ast.Name("super"), []), "forward") if owner is not None:
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            return proof.super_classes.append(cells["__class__"].cell_contents)
    raise RefusedError


def _check(function: FunctionType, words: Vocabulary, proof: Proof, depth: int, owner: Any) -> None:
    """Raise `RefusedError` if the function may have an effect, and otherwise extend the proof.

    `depth` counts the calls that lead to the function. `owner` is the module of a method.
    """
    if depth > _DEEPEST_CALL:
        raise RefusedError
    proof.codes.append((function, function.__code__))
    code = entries.code_of(function)
    nodes = [part for line in source.read(code).body for part in ast.walk(line)]
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    proof.values += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    for node in nodes:
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        if not isinstance(node, (*_ALLOWED_SYNTAX, *words.syntax)):
            raise RefusedError
        match node:
            case ast.Attribute() | ast.Subscript() if is_store:
                raise RefusedError
            case ast.Call(callee):
                _check_call(callee, function, words, proof, depth, owner)
            case ast.Attribute(ast.Name(first), name) if (
                owner is not None and first == code.co_varnames[0]
            ):
                proof.attributes.append(name)
            case ast.Attribute() | ast.Subscript() if (
                node not in callees and resolved(node, function) is None
            ):
                proof.values.append(...)
            case ast.Attribute() | ast.Name():
                proof.values.append(_resolve_global(node, function, proof))
                proof.values.extend([...] * (getattr(node, "id", None) in code.co_freevars))


def _prove(function: FunctionType, words: Vocabulary, owner: Any) -> Proof:
    proof = Proof(None if owner is None else type(owner))
    try:
        _check(function, words, proof, 0, owner)
    except (RefusedError, source.UnreadableError):
        proof.is_refused = True
    return proof


def may_have_proof(callee: Any) -> bool:
    """A test that the compiler can follow. It cannot hand over a method, or a function that the
    code which it traces has made."""
    if type(callee) is FunctionType:
        return not (is_dynamo_compiling() and callee.__code__.co_flags & CO_NESTED)
    return isinstance(callee, nn.Module)


def proof_of(callee: Any, words: Vocabulary) -> Proof | None:
    """The proof that a function, a method, or a module without hooks, has no effects beyond those
    of the children and the inherited `forward` that it calls."""
    owner: Any = callee if isinstance(callee, nn.Module) else getattr(callee, "__self__", None)
    function, is_bound = _method(callee.forward if callee is owner else callee, owner)
    if type(function) is not FunctionType or is_bound != (owner is not None):
        return None
    proof = _proofs.get(key := (function, words, type(owner)))
    if proof is None or not proof.holds(owner):
        proof = _proofs.keep(key, _prove(function, words, owner))
    return None if proof.is_refused else proof


def may_only_pad(callee: Any) -> bool:
    """Whether a function, or a module without hooks, is known to do no more than compute with
    numbers and shapes, pad and convolve."""
    if callee is not F.pad and not _only_pads(callee):
        if (proof := proof_of(callee, _PADDING)) is None:
            return False
        if not all(_only_pads(getattr(callee, name, None)) for name in proof.children):
            return False
        for cls in proof.super_classes:
            is_usual = isinstance(callee, cls) and compat.convolves_as_usual(callee)
            if not (is_usual and _inherited_forward(cls, callee) in CONVOLUTION_FORWARDS):
                return False
    return not patches.CONVOLUTION.are_patched()
