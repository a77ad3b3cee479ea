"""Recognizing drop path: code that multiplies its input by a random factor for each sample.

Its source has to show that it reads nothing of its input but the number of samples, the rank, the
dtype and the device, and that it returns that input times something. Calling it on ones then gives
the factor, and draws the same random numbers. It may multiply in place, since nobody else can hold
the result of a norm that still waits.
"""

import ast
import functools
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnorm.torch import compat, patches, tables
from bnorm.torch.fusion import effects, entries, source
from bnorm.torch.fusion.effects import RefusedError
from bnorm.utilities.cache import REMEMBERED

_DRAWS = {"bernoulli", "bernoulli_", "rand", "uniform_"}
_MAKERS = ("new_empty", "new_ones", "new_zeros", "new_full")
_PRODUCTS = ("mul", "div", "mul_", "div_")
_METHODS = "size dim floor floor_ add add_ to float type_as gt lt view reshape startswith"
_CALLED = "empty zeros ones full rand bernoulli floor mul div"
_VOCABULARY = effects.Vocabulary(
    (
        *(getattr(torch, name) for name in _CALLED.split()),
        *(len, tuple, list, isinstance, ValueError),
        *(vars(torch.jit)["is_scripting"], vars(torch.jit)["is_tracing"], compat.log_usage),
    ),
    (*_DRAWS, *_MAKERS, *_PRODUCTS, *_METHODS.split()),
    (ast.Raise, ast.Assert, ast.AugAssign, ast.JoinedStr, ast.FormattedValue),
)
_PATCHES = patches.Functions(
    ("Tensor.",), *_PRODUCTS, "__mul__", "__rmul__", "__imul__", "__truediv__"
)


class _Scaling:
    """Checks that a function uses its input only to multiply it, or raises `RefusedError`."""

    def __init__(self, proof: effects.Proof, function: FunctionType, is_bound: bool) -> None:
        code = entries.code_of(function)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if code.co_argcount <= is_bound:
            raise RefusedError
        self._proof, self._function, self._owner = proof, function, names[0] if is_bound else None
        self._scaled = {names[is_bound]}
        self._others = {*names} - self._scaled
        self._returned: set[bool] = set()
        self.is_in_place = False
        if not self._block(source.read(code).body) or len(self._returned) != 1:
            raise RefusedError
        if self._scaled & self._others:
            raise RefusedError
        self.returns_a_multiple = True in self._returned

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Check the statements, and return whether they always leave the function."""
        leaves = False
        for statement in statements:
            leaves |= isinstance(statement, ast.Return | ast.Raise)
            match statement:
                case ast.Return(ast.expr() as value):
                    self._returned.add(self._is_scaled(value))
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    (self._scaled if self._is_scaled(value) else self._others).add(name)
                case ast.AugAssign(ast.Name(name), ast.Mult() | ast.Div(), value) if (
                    name in self._scaled
                ):
                    self._check_apart(value)
                    self.is_in_place = True
                case ast.Expr(value):
                    self._is_scaled(value)
                case ast.If(test, body, orelse):
                    self._check_apart(test)
                    leaves |= self._block(body) & self._block(orelse)
                case ast.Return():
                    raise RefusedError
                case _:
                    self._check_apart(statement)
        return leaves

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
                case ast.Call(callee, [ast.Name(), *_]) if self._helper(callee):
                    if self._is_scaled(node):
                        raise RefusedError
                    continue
                case ast.Name(name, ast.Store()):
                    self._others.add(name)
                case ast.Name(name) if name in self._scaled:
                    raise RefusedError
            self._check_apart(*ast.iter_child_nodes(node))

    def _helper(self, callee: ast.expr) -> tuple[FunctionType, bool] | None:
        """The function that the proof has followed there, if any, and whether it is bound."""
        match callee:
            case ast.Attribute(ast.Name(owner), name) if owner == self._owner:
                return self._proof.methods.get(name)
        found = effects.resolved(callee, self._function)
        return (found, False) if any(found is own for own, _ in self._proof.codes) else None

    def _is_scaled(self, node: ast.expr) -> bool:
        """Whether the expression is a multiple of the input. If not, it must not depend on that."""
        match node:
            case ast.Name(name):
                return name in self._scaled
            case ast.IfExp(test, body, orelse):
                self._check_apart(test)
                if (is_scaled := self._is_scaled(body)) != self._is_scaled(orelse):
                    raise RefusedError
                return is_scaled
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                return self._is_product(left, right, isinstance(operator, ast.Mult))
            case ast.Call(callee, [first, *rest], keywords) if helper := self._helper(callee):
                self._check_apart(*rest, *keywords)
                if not self._is_scaled(first):
                    return False
                inner = _Scaling(self._proof, *helper)
                self.is_in_place |= inner.is_in_place
                return inner.returns_a_multiple
            case ast.Call(callee, [left, right], []) if (
                found := effects.resolved(callee, self._function)
            ) is torch.mul or found is torch.div:
                return self._is_product(left, right, found is torch.mul)
            case ast.Call(ast.Attribute(left, name), [right], []) if name in _PRODUCTS:
                is_scaled = self._is_product(left, right, False)
                self.is_in_place |= is_scaled and name.endswith("_")
                return is_scaled
        self._check_apart(node)
        return False

    def _is_product(self, left: ast.expr, right: ast.expr, commutes: bool) -> bool:
        if (is_scaled := self._is_scaled(left)) or not commutes:
            self._check_apart(right)
            return is_scaled
        return self._is_scaled(right)


@functools.lru_cache(REMEMBERED)
def _analysis(proof: effects.Proof) -> _Scaling | None:
    """It is None unless the code is drop path that cannot see whether a waiting norm has run."""
    names = {name for function, _ in proof.codes for name in entries.code_of(function).co_names}
    on_class = [getattr(proof.cls, name, None) for name in proof.attributes]
    has_properties = any(isinstance(v, property | functools.cached_property) for v in on_class)
    has_children = proof.super_classes or {*proof.children} - proof.methods.keys()
    if has_children or has_properties or names.isdisjoint(_DRAWS) or names & {*tables.UPDATED}:
        return None
    try:
        found = _Scaling(proof, proof.codes[0][0], proof.cls is not None)
    except RefusedError:
        return None
    return found if found.returns_a_multiple else None


@compat.constant_for_any_module
def _scales_in_place(callee: Any, method: Any) -> bool | None:
    """It is None unless the callee, or else this method of it, is drop path."""
    proof = effects.proof_of(callee if method is None else MethodType(method, callee), _VOCABULARY)
    found = None if proof is None else _analysis(proof)
    return None if found is None or _PATCHES.are_patched() else found.is_in_place


class _OutOfPlace(TorchFunctionMode):
    """Makes a copy where code multiplies in place, since the ones may be narrower than a factor."""

    def __init__(self, ones: Tensor) -> None:
        super().__init__()
        self._ones = ones
        self._copies: list[tuple[Tensor, Tensor]] = []

    def current(self, value: Any) -> Any:
        for tensor, latest in self._copies[::-1]:
            if tensor is value:
                return latest
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [self.current(value) for value in args]
        if func.__name__ in ("mul_", "div_") and len(given) == 2:
            own, other = given
            product = own * other if func.__name__ == "mul_" else own / other
            if args[0] is self._ones or product.shape != own.shape:
                self._copies.append((args[0], product.to(own.dtype)))
                return args[0]
        result = func(*given, **kwargs or {})
        return args[0] if given and result is given[0] else result


def _out_of_place(callee: Any, ones: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with (mode := _OutOfPlace(ones)):
        result = callee(ones, *args, **kwargs)
    return mode.current(result)


def scaling_of(callee: Any) -> Any:
    """What `factor` takes for a function, a module without hooks or a module's method that is known
    to be drop path. For anything else it is None."""
    in_place = None
    if isinstance(callee, MethodType) and isinstance(callee.__self__, nn.Module):
        in_place = _scales_in_place(callee.__self__, callee.__func__)
    elif effects.may_have_proof(callee):
        in_place = _scales_in_place(callee, None)
    if in_place is None:
        return None
    return functools.partial(_out_of_place, callee) if in_place else callee


def factor(callee: Any, like: Tensor, dtype: torch.dtype, args: Any, kwargs: Any) -> Tensor | None:
    """What the callee would multiply a tensor by, or None if it would return it as it is.

    That tensor has this dtype, and the samples, rank and device of `like`.
    """
    shape = like.shape[0], *[1] * (like.dim() - 1)
    ones = torch.ones(shape, dtype=dtype, device=like.device)
    result: Tensor = callee(ones, *args, **kwargs)
    return None if result is ones else result
