"""Recognizing drop path: code that multiplies its input by a random factor for each sample.

Its source has to show that it reads nothing of its input but the number of samples, the rank, the
dtype and the device, and that it returns that input times something. Calling it on ones then gives
the factor, and draws the same random numbers.
"""

import ast
import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import compat, patches
from bnorm.torch.fusion import effects, entries, source
from bnorm.torch.fusion.effects import RefusedError
from bnorm.utilities.cache import REMEMBERED

_DRAWS = ("bernoulli", "bernoulli_", "rand", "uniform_")
_MAKERS = ("new_empty", "new_ones", "new_zeros", "new_full")
_CASTS = ("float", "type_as")
_CALLED = ("empty", "ones", "full", "rand", "bernoulli", "floor")
_VOCABULARY = effects.Vocabulary(
    (
        *(getattr(torch, name) for name in _CALLED),
        *(len, tuple, list, isinstance, ValueError),
        *(vars(torch.jit)["is_scripting"], vars(torch.jit)["is_tracing"], compat.log_usage),
    ),
    (
        *_DRAWS,
        *_MAKERS,
        "size",
        "dim",
        "floor",
        "floor_",
        "div",
        "div_",
        "mul",
        "to",
        "startswith",
        *_CASTS,
        "gt",
        "lt",
    ),
    (ast.Raise, ast.Assert, ast.AugAssign, ast.JoinedStr, ast.FormattedValue),
)


class _Scaling:
    """Checks that a function returns a multiple of its input, or raises `RefusedError`."""

    def __init__(self, function: FunctionType, position: int) -> None:
        code = entries.code_of(function)
        if code.co_argcount <= position:
            raise RefusedError
        self._function, self.draws = function, False
        self._scaled = {code.co_varnames[position]}
        self._others = {
            *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        } - self._scaled
        self._block(source.read(code).body)

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Return(ast.expr() as value) if self._is_scaled(value):
                    pass
                case ast.Assign([ast.Name(name)], value):
                    is_scaled = self._is_scaled(value)
                    (self._scaled if is_scaled else self._others).add(name)
                    if name in self._scaled and name in self._others:
                        raise RefusedError
                case ast.If(test, body, orelse):
                    self._check_apart(test)
                    self._block(body + orelse)
                case ast.Return():
                    raise RefusedError
                case _:
                    self._check_apart(statement)

    def _check_apart(self, *nodes: ast.AST) -> None:
        """Refuse code whose result could differ between the input and its stand-in."""
        for node in nodes:
            match node:
                case (
                    ast.Subscript(ast.Attribute(ast.Name(), "shape"), ast.Constant(0))
                    | ast.Call(ast.Attribute(ast.Name(), "size"), [ast.Constant(0)])
                    | ast.Call(ast.Name("len"), [ast.Name() | ast.Attribute(ast.Name(), "shape")])
                    | ast.Attribute(ast.Name(), "ndim" | "dim" | "dtype" | "device")
                ):
                    continue
                case ast.Attribute(ast.Name(), name) if name in _MAKERS:
                    continue
                case ast.Call(ast.Attribute(value, "type_as" | "to"), [ast.Name()], []):
                    self._check_apart(value)
                    continue
                case ast.Name(name) if name in self._scaled:
                    raise RefusedError
            self.draws |= getattr(node, "attr", None) in _DRAWS
            self._check_apart(*ast.iter_child_nodes(node))

    def _is_scaled(self, node: ast.expr) -> bool:
        """Whether the expression is a multiple of the input. If not, it must not depend on that."""
        match node:
            case ast.Name(name):
                return name in self._scaled
            case ast.BinOp(left, ast.Mult() | ast.Div(), right) | ast.Call(
                ast.Attribute(left, "mul" | "div"), [right], []
            ) if self._is_scaled(left):
                self._check_apart(right)
                return True
            case ast.BinOp(_, ast.Mult(), right):
                return self._is_scaled(right)
            case ast.Call(callee, [ast.Name(name), *rest], keywords) if name in self._scaled:
                if not isinstance(inner := effects.resolved(callee, self._function), FunctionType):
                    raise RefusedError
                self._check_apart(*rest, *keywords)
                self.draws |= _Scaling(inner, 0).draws
                return True
        self._check_apart(node)
        return False


@functools.lru_cache(REMEMBERED)
def _is_drop_path(proof: effects.Proof, is_method: bool) -> bool:
    try:
        return _Scaling(proof.codes[0][0], int(is_method)).draws
    except RefusedError:
        return False


@compat.constant_under_compile
def only_scales(callee: Any) -> bool:
    """Whether a function, or a module without hooks, is known to be drop path."""
    proof = effects.proof_of(callee, _VOCABULARY)
    if proof is None or proof.children or proof.super_classes:
        return False
    is_method = isinstance(callee, torch.nn.Module)
    return _is_drop_path(proof, is_method) and not patches.PRODUCT.are_patched()


def factor(callee: Any, like: Tensor, dtype: torch.dtype, args: Any, kwargs: Any) -> Tensor | None:
    """What the callee would multiply a tensor by, or None if it would return it as it is.

    That tensor has this dtype, and the samples, rank and device of `like`.
    """
    shape = like.shape[0], *[1] * (like.dim() - 1)
    ones = torch.ones(shape, dtype=dtype, device=like.device)
    result: Tensor = callee(ones, *args, **kwargs)
    return None if result is ones else result
