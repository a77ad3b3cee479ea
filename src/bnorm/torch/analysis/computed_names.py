"""A check for `fold`: could code call a layer or a norm that it finds without naming it?"""

import ast
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from bnorm.torch import tables
from bnorm.torch.analysis import names
from bnorm.torch.analysis.other_uses import Path
from bnorm.torch.fusion import entries, source

_TO_DESCENDANTS = ("modules", "named_modules", "get_submodule")
_TO_MODULES = ("children", "named_children", "__getattr__", tables.CHILDREN, *_TO_DESCENDANTS)
# These may find anything, and so may `getattr` in the hands of another function.
_REFLECTING = ("attrgetter", "methodcaller", "getmembers", "vars", "__dict__", "__getattribute__")
_LOOKING = {*_TO_MODULES, *_REFLECTING, "getattr", "eval", "exec", "get_parameter", "state_dict"}
_SELF, _UNKNOWN = ast.Name("self"), object()


class _LookUp(NamedTuple):
    function: FunctionType
    owner: ast.expr
    name: ast.expr | None
    """The name that `getattr` is given. Without one, any child may be found."""
    is_deep: bool
    """Whether it may also find what lies below a child."""


def _is_of_own_child(look_up: _LookUp) -> bool:
    return not look_up.is_deep and ast.unparse(look_up.owner).startswith("self")


def _parts(value: ast.AST) -> Iterator[ast.AST]:
    """Walk what the value may be made of. A count or a comparison holds none of its operands."""
    match value:
        case ast.Call(ast.Name("len" | "isinstance" | "hasattr")) | ast.Compare():
            return
    yield value
    for child in ast.iter_child_nodes(value):
        yield from _parts(child)


class _Flow:
    """Which look-ups each variable and each function's result may stem from, in any order."""

    def __init__(self, trees: dict[FunctionType, ast.AST]) -> None:
        self._held: defaultdict[Any, set[_LookUp]] = defaultdict(set)
        self.used: set[_LookUp] = set()
        """The look-ups whose result is called, or is a child that is handed on beside an input."""
        self.given_self: set[str] = set()
        """The names of the functions that get a method's module as an argument."""
        size = -1
        while size < (size := sum(map(len, self._held.values()))):
            for function, tree in trees.items():
                for node in ast.walk(tree):
                    self._follow(node, function)

    def _origins(self, value: ast.AST, function: FunctionType) -> set[_LookUp]:
        found = set()
        for node in _parts(value):
            match node:
                case ast.Call(ast.Name("getattr"), [owner, name, *_]):
                    is_indexed = isinstance(value, ast.Subscript) and value.value is node
                    found.add(_LookUp(function, owner, name, is_indexed))
                case ast.Attribute(owner, word) if word in _TO_MODULES:
                    found.add(_LookUp(function, owner, None, word in _TO_DESCENDANTS))
                case ast.Name(word) | ast.Attribute(_, word) if word in _REFLECTING:
                    found.add(_LookUp(function, _SELF, None, True))
                case ast.Name(word):
                    found |= self._held[function, word] | self._held[word]
                case ast.Attribute(ast.Name("self"), word):
                    found |= self._held[word]
                case ast.Call(_, [ast.Name("getattr"), *_]):
                    found.add(_LookUp(function, _SELF, None, True))
        return found

    def _follow(self, node: ast.AST, function: FunctionType) -> None:
        match node:
            case (
                ast.Assign([target, *_], value)
                | ast.AnnAssign(target, _, ast.expr() as value)
                | ast.NamedExpr(target, value)
                | ast.For(target, value)
                | ast.comprehension(target, value)
            ):
                for part in ast.walk(target):
                    if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        self._held[function, part.id] |= self._origins(value, function)
                    elif isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                        # What is put back into a found module leads nowhere new.
                        inside = self._origins(part.value, function)
                        self._held[part.attr] |= self._origins(value, function) - inside
            case ast.Call(ast.Attribute(ast.Name(word), "append" | "extend" | "add"), [value]):
                self._held[function, word] |= self._origins(value, function)
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                self._held[function.__name__] |= self._origins(value, function)
            case ast.Attribute(value, "forward" | "__call__", ast.Load()):
                self.used |= self._origins(value, function)
            case ast.Call(
                ast.Name("eval" | "exec") | ast.Attribute(_, "get_parameter")
            ) | ast.Subscript(ast.Call(ast.Attribute(_, "state_dict"))):
                self.used.add(_LookUp(function, _SELF, None, True))
            case ast.Call(ast.Name(word), _) if word in (*names.HARMLESS_BUILTINS, "getattr"):
                pass
            case ast.Call(callee, [_, *others] as arguments):
                if isinstance(callee, ast.Name):
                    self.used |= self._held[function, callee.id]
                elif isinstance(callee, ast.Attribute):
                    self.used |= self._held[callee.attr]
                else:
                    self.used |= self._origins(callee, function)
                for argument in arguments if others else ():
                    self.used.update(filter(_is_of_own_child, self._origins(argument, function)))
                if any(getattr(argument, "id", None) == "self" for argument in arguments):
                    self.given_self.add(ast.unparse(callee))


def _is_method(function: Any) -> bool:
    owner: str = function.__qualname__.rpartition(".")[0]
    return owner.rpartition(".")[2].isidentifier()


def _real_name(word: str, function: FunctionType) -> str:
    """The name, or if it is a global's second name for a way to look things up, the first."""
    found = function.__globals__.get(word)
    name = found.__name__ if isinstance(found, BuiltinFunctionType | type) else word
    return name if name in _LOOKING else word


def _with_self(tree: ast.AST, function: FunctionType) -> ast.AST:
    """A copy of the tree in which a method's first parameter is `self`, and names are real."""
    tree, first = copy.deepcopy(tree), function.__code__.co_varnames[:1] * _is_method(function)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = "self" if node.id in first else _real_name(node.id, function)
    return tree


@functools.lru_cache(4096)
def _used_look_ups(*functions: FunctionType) -> list[_LookUp]:
    """A global function's look-ups count if it is given the module, and are taken to be in that."""
    codes: dict[Any, CodeType] = {function: entries.code_of(function) for function in functions}
    looking = [f for f in codes if _LOOKING & {_real_name(n, f) for n in names.named_by([f])}]
    found, trees = [], dict[FunctionType, ast.AST]()
    for function in functions if looking else ():
        try:
            trees[function] = _with_self(source.parse(codes[function]), function)
        except source.UnreadableError:
            found += [_LookUp(function, _SELF, None, False)] * (function in looking)
    flow = _Flow(trees)
    for used in flow.used:
        if _is_method(used.function) or "self" in codes[used.function].co_varnames:
            found.append(used)
        elif used.function.__name__ in flow.given_self:
            found.append(used._replace(owner=_SELF))
    return found


def _value(node: ast.expr, function: FunctionType, module: nn.Module) -> Any:
    """What `self`, a global or an attribute of these stands for, or else `_UNKNOWN`."""
    match node:
        case ast.Name("self"):
            return module
        case ast.Name(name):
            return function.__globals__.get(name, _UNKNOWN)
        case ast.Attribute(owner, name):
            found = _value(owner, function, module)
            if isinstance(found, nn.Module):
                return (vars(found) | dict(tables.children(found))).get(name)
            return found
    return _UNKNOWN


def _pattern(node: ast.expr | None) -> str:
    """A regular expression for the strings that the node may give."""
    match node:
        case ast.Constant(str(text)):
            return re.escape(text)
        case ast.JoinedStr(parts):
            return "".join(map(_pattern, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _pattern(left) + _pattern(right)
        case ast.BinOp(ast.Constant(str(text))) | ast.Call(
            ast.Attribute(ast.Constant(str(text)), "format")
        ):
            return re.escape(re.split("[%{]", text)[0]) + ".*"
    return ".*"


def _look_ups(module: nn.Module, method: FunctionType) -> Iterator[tuple[Any, str, bool]]:
    """Yield the owner, the pattern and the depth of each look-up whose result the method uses."""
    for function, owner, name, is_deep in _used_look_ups(*names.reached_from(module, method)):
        # The survey of `forward` takes a name that is spelled out for an attribute.
        if not (isinstance(name, ast.Constant) and function in names.reached_from_forward(module)):
            known = name and _value(name, function, module)
            pattern = re.escape(known) if type(known) is str else _pattern(name)
            yield _value(owner, function, module), pattern, is_deep


def parting_method(layer_path: Path, norm_path: Path) -> str | None:
    """The name of a method that may find and use the layer or the norm alone, or else None."""
    steps, apart = [*layer_path, *norm_path], {*layer_path} ^ {*norm_path}
    for module in dict.fromkeys(holder for holder, _ in steps):
        for name, method in names.non_setup_methods(module):
            for owner, pattern, is_deep in _look_ups(module, method):
                if any(
                    (owner is holder or owner is _UNKNOWN) and re.fullmatch(pattern, child)
                    for holder, child in (steps if is_deep else apart)
                ):
                    return f"{type(module).__name__}.{name}"
    return None
