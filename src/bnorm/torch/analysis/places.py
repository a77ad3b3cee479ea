"""Places in a model's code, in the words that `report` uses for them."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from bnorm.torch.fusion.methods import Rewritten
from bnorm.torch.fusion.rewrite import RUN
from bnorm.utilities.cache import REMEMBERED
from bnorm.utilities.wording import escaped

# Of these, the model's own code had an operator in the place of the run's method.
_OPERATORS = {"add": "+", "multiply": "*", "expanded": "expand_as"}
_STEPS = ("call", "method", *_OPERATORS)
# These only hold a value for whatever gets them.
_HOLDERS = (ast.List, ast.Tuple, ast.Dict, ast.Starred, ast.keyword, ast.IfExp, ast.BoolOp)


@functools.lru_cache(REMEMBERED)
def _parents(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _method_of_run(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), method)) if owner == RUN:
            return method
    return None


def _last_name(callee: ast.AST) -> str:
    """`mean` for `x.mean`, and `layers` for `self.layers[0]`."""
    match callee:
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
        case ast.Subscript(inner):
            return _last_name(inner)
        case ast.Call(args=[inner, *_]) if _method_of_run(callee):
            return _last_name(inner)
    return "()"


def _operation(node: ast.AST) -> str | None:
    """What the node does, as the model's code spells it. Most of a run's own calls do nothing."""
    match _method_of_run(node), node:
        case "call", ast.Call(args=[callee, *_]):
            return _last_name(callee)
        case "method", ast.Call(args=[_, ast.Constant(name)]):
            return str(name)
        case str(method), _:
            return _OPERATORS.get(method)
        case _, ast.Call(callee):
            return _last_name(callee)
        case _, ast.Attribute(attr=name):
            return name
        case _, ast.BinOp(op=op) | ast.AugAssign(op=op):
            return ast.unparse(ast.BinOp(ast.Name(""), op, ast.Name(""))).strip()
        case _, ast.Subscript():
            return "[]"
    return None


class Place(NamedTuple):
    """A node of a rewritten method. It prints as the method's name and the line."""

    method: Rewritten
    node: ast.stmt | ast.expr

    def __str__(self) -> str:
        name = self.method.function.__qualname__.rpartition("<locals>.")[2]
        return f"`{escaped(name)}`, line {self.node.lineno}"

    def _outwards(self) -> Iterator[ast.AST]:
        """The nodes around this one, up to its statement."""
        parents = _parents(self.method.tree)
        node: ast.AST = self.node
        while not isinstance(node, ast.stmt):
            node = parents[node]
            yield node

    def use(self) -> str:
        """What happens to the value of this node, as in "is read by `mean`"."""
        for node in [*self._outwards()] or [self.node]:
            if operation := _operation(node):
                return f"is read by `{escaped(operation)}`"
            if isinstance(node, ast.Return):
                return "is returned to code that is not fused,"
            if isinstance(node, ast.Assign):
                return "is stored"
            if not (isinstance(node, _HOLDERS) or _method_of_run(node)):
                break
        return "is read"

    def is_early_read(self) -> bool:
        """Whether this is a step's input, in a variable that is read again later."""
        outer = (name for node in self._outwards() if (name := _method_of_run(node)) != "shown")
        return _method_of_run(self.node) == "value" and next(outer) in _STEPS

    def effect(self) -> str:
        """The code for whose sake the waiting norms run here."""
        parents = _parents(self.method.tree)
        code: ast.AST = self.node
        if _method_of_run(code) in ("settle", "operand"):
            code = parents[code]
        if isinstance(code, ast.Expr) and _method_of_run(code.value) == "settle":
            blocks = (block for _, block in ast.iter_fields(parents[code]) if type(block) is list)
            block = next(block for block in blocks if code in block)
            code = block[block.index(code) + 1]
        calls = (node for node in ast.walk(code) if isinstance(node, ast.Call))
        name = next(filter(None, map(_operation, calls)), None)
        return f"`{escaped(name)}`" if name else "other code"

    def reads_a_variable(self) -> bool:
        """Whether this is a call whose input is a variable that lives on."""
        match self.node:
            case ast.Call(args=[_, ast.Call(args=[inner]) as given, *_]):
                is_shown = _method_of_run(given) == "shown"
                return _method_of_run(inner if is_shown else given) == "value"
        return False
