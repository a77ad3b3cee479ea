"""Walks a rewritten method with a real module but no tensors, making the calls on its run."""

import ast
import builtins
import inspect
from collections import ChainMap
from typing import Any

from torch import Tensor, nn

from bnorm.torch.analysis import names
from bnorm.torch.analysis.places import Place
from bnorm.torch.fusion.methods import Rewritten
from bnorm.torch.fusion.rewrite import RUN
from bnorm.torch.fusion.run import is_inert

_SEQUENCES = (list, tuple, range, nn.Sequential, nn.ModuleList)
# These nodes have no effects of their own, and are evaluated when their operands are known.
_LOOKUPS = (ast.Subscript, ast.Slice, ast.Tuple, ast.Compare, ast.UnaryOp, ast.BinOp)
# These methods only list a module's children, and are really called.
_LISTINGS: list[Any] = [nn.Module.children, nn.Module.named_children]
_LISTINGS += [nn.ModuleDict.items, nn.ModuleDict.values]
_LONGEST_LOOP = 10_000


class Unknown:
    """A value that only a real call would give, such as any tensor."""


UNKNOWN = Unknown()


def attribute(owner: Any, name: Any, *default: Any) -> Any:
    """Do `getattr`, but return `UNKNOWN` where that would run a property or give a tensor."""
    found = inspect.getattr_static(type(owner), name, None)
    if owner is UNKNOWN or (hasattr(found, "__get__") and not callable(found)):
        return UNKNOWN
    value = getattr(owner, name, *default or [UNKNOWN])
    return UNKNOWN if isinstance(value, Tensor) else value


def _truth(value: Any) -> Any:
    """Return the value's truth, or `UNKNOWN` if finding it could run the model's code."""
    return bool(value) if is_inert(value) or isinstance(value, nn.Module) else UNKNOWN


def _is_lookup(node: ast.AST) -> bool:
    """Whether an expression only leads from a variable through attributes and items."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name)


class _FunctionExitError(Exception):
    """The function that is being walked has returned or raised."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Interpreter:
    """One walk through a rewritten method. What depends on a tensor evaluates to `UNKNOWN`."""

    def __init__(
        self, run: Any, method: Rewritten, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._run, self._method = run, method
        function = method.original
        local: dict[str, Any] = dict.fromkeys(function.__code__.co_varnames, UNKNOWN)
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        if run.trusts_defaults:
            defaults = reversed(function.__defaults__ or ())
            local |= dict(zip(reversed(positional), defaults, strict=False))
            local |= function.__kwdefaults__ or {}
        local |= dict(zip(positional, args, strict=False))
        outer = inspect.getclosurevars(function).nonlocals
        self._names = ChainMap(local | kwargs, dict(outer), function.__globals__, vars(builtins))

    def result(self) -> Any:
        try:
            self._block(self._method.tree.body)
        except _FunctionExitError as ended:
            return ended.value
        return UNKNOWN

    def _block(self, statements: list[Any]) -> None:
        for statement in statements:
            self._statement(statement)

    def _arrive_at(self, node: ast.stmt | ast.expr) -> None:
        self._run.place = Place(self._method, node)

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.Return(value=ast.expr() as result):
                value = self._value(result)
                self._arrive_at(node)
                raise _FunctionExitError(value)
            case ast.Return() | ast.Raise():
                raise _FunctionExitError(UNKNOWN)
            case ast.Assign():
                value = self._value(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.If():
                if (test := self._test(node)) is UNKNOWN:
                    self._perhaps(node.body)
                    self._perhaps(node.orelse)
                else:
                    self._block(node.body if test else node.orelse)
            case ast.For():
                items = self._value(node.iter)
                is_known = isinstance(items, _SEQUENCES) and len(items) < _LONGEST_LOOP
                is_sure = items is not UNKNOWN or self._run.trusts_defaults
                for item in items if is_known else [UNKNOWN]:
                    self._assign(node.target, item)
                    (self._block if is_sure else self._perhaps)(node.body)
                self._perhaps(node.orelse)
            case _:
                self._value(node)

    def _test(self, node: ast.If | ast.IfExp) -> Any:
        truth = _truth(self._value(node.test))
        return self._run.side_to_walk(node) if truth is UNKNOWN else truth

    def _perhaps(self, statements: list[Any]) -> None:
        """Walk code that may or may not run. What it assigns is unknown afterwards."""
        if not statements:
            return
        self._arrive_at(statements[0])
        self._run.branch(enters=True)
        before = dict(self._names.maps[0])
        try:
            self._block(statements)
        except _FunctionExitError as ended:
            if not self._run.trusts_defaults:
                self._run.value(ended.value)  # Whoever gets it reads it.
        self._run.branch(enters=False)
        for name, value in self._names.maps[0].items():
            if value is not before.get(name):
                self._names[name] = UNKNOWN

    def _assign(self, target: ast.AST, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            known = isinstance(value, _SEQUENCES) and len(value) == len(target.elts)
            for i, element in enumerate(target.elts):
                self._assign(element, value[i] if known else UNKNOWN)
        else:
            self._run.hand_over(UNKNOWN, [value])
            for part in ast.iter_child_nodes(target):  # `x[0] = 1` reads x, and changes it.
                self._value(part)

    def _value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name, ctx=ast.Load()):
                value = self._names.get(name, UNKNOWN)
                return value if name in self._names.maps[0] else self._run.as_trusted(value)
            case ast.Name():
                self._assign(node, UNKNOWN)
            case ast.Call(func=ast.Attribute(ast.Name(owner), method)) if owner == RUN:
                args = [self._value(arg) for arg in node.args]
                kwargs: dict[Any, Any] = {k.arg: self._value(k.value) for k in node.keywords}
                kwargs.pop(None, None)  # What `**` unpacks is not known.
                self._arrive_at(node)
                return getattr(self._run, method)(*args, **kwargs)
            case ast.Call(func=callee, args=positional, keywords=keywords):
                function = self._value(callee)
                given = [*positional, *(keyword.value for keyword in keywords)]
                self._run.hand_over(function, [*map(self._value, given)])
                if not given and getattr(function, "__func__", None) in _LISTINGS:
                    return [*function()]
            case ast.List(elts=parts) | ast.Set(elts=parts) | ast.Dict(values=parts):
                self._run.hand_over(UNKNOWN, [*map(self._value, parts)])
            case ast.Attribute(value=owner, attr=name):
                return self._run.as_trusted(attribute(self._value(owner), name))
            case ast.IfExp(body=body, orelse=orelse):
                if (condition := self._test(node)) is not UNKNOWN:
                    return self._value(body if condition else orelse)
                self._perhaps([body])
                self._perhaps([orelse])
            case ast.BoolOp(op=op, values=operands):
                for position, operand in enumerate(operands[:-1]):
                    if (truth := _truth(value := self._value(operand))) is UNKNOWN:
                        self._perhaps(operands[position + 1 :])
                        return UNKNOWN
                    if truth == isinstance(op, ast.Or):
                        return value
                return self._value(operands[-1])
            case _ if isinstance(node, _LOOKUPS):
                return self._look_up(node)
            case ast.Lambda() | ast.FunctionDef() | ast.ClassDef():
                self._run.hand_over(UNKNOWN, [self._names.get(n) for n in names.passed_on(node)])
                for inner in ast.walk(node):
                    if isinstance(inner, ast.Call) and _is_lookup(inner.func):
                        self._run.hand_over(self._value(inner.func), [])
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.stmt):
                        self._perhaps([child])
                    else:
                        self._value(child)
        return UNKNOWN

    def _look_up(self, node: Any) -> Any:
        """Evaluates a node without effects of its own, on the values of its operands."""
        operands: dict[str, Any] = {}

        def named(part: Any) -> Any:
            if isinstance(part, list):
                return [named(item) for item in part]
            if not isinstance(part, ast.expr):
                return part
            operands[name := f"operand{len(operands)}"] = self._value(part)
            return ast.Name(name, ast.Load())

        shallow = type(node)(**{field: named(part) for field, part in ast.iter_fields(node)})
        ops = getattr(node, "ops", None)
        is_identity_test = ops and all(isinstance(op, ast.Is | ast.IsNot) for op in ops)
        reads_contents = not (is_identity_test or isinstance(node, ast.Tuple))
        if any(v is UNKNOWN or (reads_contents and not is_inert(v)) for v in operands.values()):
            return UNKNOWN
        try:
            expression = ast.fix_missing_locations(ast.Expression(ast.Tuple([shallow], ast.Load())))
            (value,) = eval(compile(expression, "<survey>", "eval"), operands)
        except Exception:  # The model's own call would fail here too, or never come here.
            return UNKNOWN
        return UNKNOWN if isinstance(value, Tensor) else value
