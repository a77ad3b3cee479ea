"""Rewrites a method so that its calls and additions go through a `Run`.

    out = self.bn(out)                out = run.call(self.bn, out)
    out += x                    ->    out = run.add(out, run.value(x), True)
    print(out.shape, x)               run.settle(); print(run.value(out).shape, run.value(x))

Three rules make that safe. A variable is read bare only for the last time, and otherwise through
`value`. Code that could have or see an effect is preceded by `settle`. And a box is only ever
assigned to a plain local variable, or returned to the run.
"""

import ast
import copy
from collections import Counter
from types import FunctionType
from typing import Any

from bnorm.torch.fusion import liveness
from bnorm.torch.fusion.activations import METHODS
from bnorm.torch.fusion.source import UnreadableError
from bnorm.torch.tables import UPDATED

# Rewritten code gets its run as a parameter of this name.
RUN = "bnorm_run"

_SCOPES = (
    *(ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
# The fields of each operator that hold values which it looks at.
_OPERANDS: dict[type[Any], tuple[str, ...]] = {
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Compare: ("left", "comparators"),
    ast.Subscript: ("value",),
    ast.FormattedValue: ("value",),
}
_EVALUATED_FIRST: dict[type[Any], str] = {
    ast.Call: "func",
    ast.Attribute: "value",
    ast.Subscript: "value",
    ast.BinOp: "left",
}


def _run(method: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.Call(
        ast.Attribute(ast.Name(RUN, ast.Load()), method, ast.Load()), [*args], [*keywords]
    )


def _operand(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Constant | ast.Compare):
        return node
    return ast.copy_location(_run("operand", node), node)


def _is_quiet(*nodes: ast.AST) -> bool:
    """Whether the nodes evaluate the same before a waiting norm has run and after it."""
    return not any(
        isinstance(part, (ast.Call, ast.NamedExpr, ast.Starred, *_SCOPES))
        or (isinstance(part, ast.Attribute) and part.attr in UPDATED)
        for node in nodes
        for part in ast.walk(node)
    )


def _is_step(node: ast.AST) -> bool:
    """Whether the node is a call that a `Run` can take: of one input, with settings at most."""
    if not isinstance(node, ast.Call):
        return False
    if not node.args:
        return (
            isinstance(node.func, ast.Attribute) and node.func.attr in METHODS and not node.keywords
        )
    return not isinstance(node.args[0], ast.Starred) and _is_quiet(
        node.func, *node.args[1:], *node.keywords
    )


class _Simplified(ast.NodeTransformer):
    """Turns annotated and chained assignments, and `getattr` of a fixed name, into plain ones."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        own = (*function.__globals__, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
        self._getattr_is_builtin = "getattr" not in own

    def visit_Call(self, node: ast.Call) -> Any:
        match self.generic_visit(node):
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))], []) if (
                self._getattr_is_builtin and not isinstance(owner, ast.Starred)
            ):
                return ast.copy_location(ast.Attribute(owner, name, ast.Load()), node)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.value, ast.Constant):
            return node
        return [ast.copy_location(ast.Assign([t], node.value), node) for t in node.targets]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return node
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        return node


def _is_flag(test: ast.expr, owner: str) -> bool:
    """Whether the test only looks at an attribute of the module."""
    match test:
        case ast.Attribute(ast.Name(name)) | ast.Compare(
            ast.Attribute(ast.Name(name)), [ast.IsNot()], [ast.Constant(None)]
        ):
            return name == owner
    return False


def _with_guarded_aliases(body: list[ast.stmt], owner: str) -> list[ast.stmt]:
    """Put `shortcut = x` under the one `if self.flag:` that reads it, so that a block without a
    shortcut does not read x twice. If the flag is set in between, that read raises."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    stores = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store | ast.Del)]
    stored = Counter(getattr(n, "id", None) or getattr(n, "attr", None) for n in stores)
    reads = sum(map(liveness.reads, body), Counter[str]())

    def guarded(position: int, statement: ast.stmt) -> ast.stmt:
        alias = liveness.assigned_name(statement) if isinstance(statement, ast.Assign) else None
        if not (alias and stored[alias] == 1 and isinstance(statement.value, ast.Name)):  # type: ignore[attr-defined]
            return statement
        for later in body[position + 1 :]:
            if isinstance(later, ast.If) and _is_flag(later.test, owner):
                is_set = any(stored[getattr(n, "attr", "")] for n in ast.walk(later.test))
                inside = sum(liveness.reads(own)[alias] for own in later.body)
                if inside == reads[alias] > 0 and not (is_set or stored[owner]):
                    return ast.copy_location(
                        ast.If(copy.deepcopy(later.test), [statement], []), statement
                    )
        return statement

    return [guarded(*pair) for pair in enumerate(body)]


def _first_step(node: ast.expr) -> tuple[Any, str] | None:
    """In an expression such as `f(x).t()[0] * 2`, the node and field that hold the step which is
    evaluated before anything else."""
    field = _EVALUATED_FIRST.get(type(node))
    if field is None:
        return None
    return (node, field) if _is_step(inner := getattr(node, field)) else _first_step(inner)


class _Rewriter(ast.NodeTransformer):
    """Rewrites the body of one method.

    `visit` returns code that never evaluates to a box, and `flow` returns code that may.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        parameters = [*function.args.posonlyargs, *function.args.args]
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        if len(parameters) < 2 or any(isinstance(n, ast.Name) and n.id == RUN for n in nodes):
            raise UnreadableError("does not take its input as a plain argument")
        shared = {name for n in nodes if isinstance(n, _SCOPES) for name in liveness.reads(n)}
        shared |= {
            name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        }
        self.owner, self.input = (parameter.arg for parameter in parameters[:2])
        assigned = {liveness.assigned_name(n) for n in nodes if isinstance(n, ast.stmt)}
        self._among_waiting = False
        """Whether the code being visited may run while a norm waits."""
        self._assigned = assigned
        calls = (node.func for node in nodes if isinstance(node, ast.Call))
        self._callees = {part for callee in calls for part in ast.walk(callee)}
        """The nodes that name what is called. They are not worth a check for properties."""
        self._vanishing: ast.expr | None = None
        """The input of the statement's outermost call, if its variable does not outlast it."""
        self._receivers: set[ast.AST] = set()
        """The callees of steps that may be a tensor's method."""
        self._last_in: dict[ast.AST, set[str]] = {}
        """For a step that starts a larger expression, the variables that it reads last."""
        self.boxed = {self.input, *assigned} - shared - {None}
        """The names of the variables that may hold a box."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.Name) and node.id in self.boxed and isinstance(node.ctx, ast.Load):
            return ast.copy_location(_run("value", node), node)
        if isinstance(node, ast.Call) and _is_step(node):
            return ast.copy_location(
                _run("done", self.flow(node, self._last_in.get(node, set()))), node
            )
        if (
            isinstance(node, ast.AugAssign)
            and isinstance(node.target, ast.Name)
            and node.target.id in self.boxed
        ):
            return [self.opened(node.target.id, node), self.generic_visit(node)]
        visited = self.with_operands(self.generic_visit(node))
        if isinstance(node, ast.Attribute) and node in self._receivers:
            node.value = ast.copy_location(_run("receiver", node.value), node)
        if self._among_waiting and isinstance(node, ast.Attribute) and node not in self._callees:
            node.value = ast.copy_location(_run("owner", node.value, ast.Constant(node.attr)), node)
        return visited

    def with_operands(self, node: Any) -> Any:
        """Send an operator's operands through `Run.operand`, where a norm may be waiting.

        The operator could read a view of that norm's statistics, or run any code.
        """
        ops = getattr(node, "ops", None)
        if not self._among_waiting or (ops and all(type(op) in (ast.Is, ast.IsNot) for op in ops)):
            return node
        for field in _OPERANDS.get(type(node), ()):
            part = getattr(node, field)
            setattr(node, field, [*map(_operand, part)] if type(part) is list else _operand(part))
        return node

    def opened(self, name: str, place: ast.AST) -> ast.stmt:
        """Return the statement `name = run.value(name)`."""
        value = _run("value", ast.Name(name, ast.Load()))
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), place)

    def quietly(self, node: Any) -> Any:
        """Like `visit`, but for code that no `settle` precedes, so that norms may be waiting."""
        self._among_waiting = True
        visited = self.visit(node)
        self._among_waiting = False
        return visited

    def opaque(self, node: ast.expr, quiet: bool = True) -> ast.expr:
        """Rewrite an expression that is no step of the run, after a `settle` unless it is quiet."""
        match node:
            case ast.Call(ast.Name("hasattr"), [ast.Name(self.owner), ast.Constant()], []):
                return ast.copy_location(_run("value", self.flow(node, set())), node)
        quiet = quiet and _is_quiet(node)
        visited = self.quietly(node) if quiet else self.visit(node)
        return (
            visited
            if quiet
            else ast.copy_location(ast.BoolOp(ast.Or(), [_run("settle"), visited]), node)
        )

    def flow(self, node: ast.expr, last: set[str]) -> ast.expr:
        """Rewrite an expression so that it may evaluate to a box.

        `last` holds the variables that are read here for the last time.
        """
        result: ast.expr
        if isinstance(node, ast.Name) and node.id in last:
            return node
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            result = _run("add", self.flow(node.left, last), self.flow(node.right, last))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            result = _run("multiply", self.flow(node.left, last), self._factor(node, last))
        elif isinstance(node, ast.IfExp):
            result = ast.IfExp(
                self.opaque(node.test), self.flow(node.body, last), self.flow(node.orelse, last)
            )
        elif not _is_step(node) and (place := _first_step(node)):
            # No `settle` has to come before that step, since `done` follows it.
            self._last_in[getattr(*place)] = last
            result = self.visit(node)
        elif not isinstance(node, ast.Call) or not _is_step(node):
            # An attribute of the module may be a property, which can read anything.
            return self.opaque(
                node, quiet=isinstance(node, ast.Name) or self.owner not in liveness.reads(node)
            )
        elif not node.args and isinstance(node.func, ast.Attribute):
            result = _run(
                "method", self.argument(node.func.value, last), ast.Constant(node.func.attr)
            )
        else:
            first, *settings = node.args
            if (
                isinstance(node.func, ast.Attribute)
                and liveness.reads(node.func).keys() & self.boxed
            ):
                self._receivers.add(node.func)
            arguments = [
                self.quietly(node.func),
                self.argument(first, last),
                *map(self.quietly, settings),
            ]
            result = _run("call", *arguments, keywords=map(self.quietly, node.keywords))
        return ast.copy_location(result, node)

    def _factor(self, product: ast.BinOp, last: set[str]) -> ast.expr:
        """The right side of a product, which is often spelled `x * gate.expand_as(x)`."""
        match product.left, product.right:
            case ast.Name(name), ast.Call(
                ast.Attribute(ast.Name() as gate, "expand_as"), [ast.Name(like) as x], []
            ) if like == name:
                expanded = _run("expanded", self.flow(gate, last), self.flow(x, last))
                return ast.copy_location(expanded, product.right)
        return self.flow(product.right, last)

    def argument(self, node: ast.expr, last: set[str]) -> ast.expr:
        """Like `flow`, but for a step's input. A variable that outlasts it goes through `shown`."""
        flowing = self.flow(node, last)
        may_show_a_box = liveness.reads(node).keys() & self._assigned
        if (
            may_show_a_box
            and node is not self._vanishing
            and isinstance(node, ast.Name | ast.IfExp)
        ):
            return ast.copy_location(_run("shown", flowing), node)
        return flowing

    def statement(self, node: ast.stmt, live: set[str]) -> list[ast.stmt]:
        """Rewrite one statement. `live` holds the variables that are read after it."""
        target = liveness.assigned_name(node)
        once = {name for name, count in liveness.reads(node).items() if count == 1}
        last = once - (live - {target})
        match node:
            case ast.Return(ast.Call(args=[ast.Name() as first, *_])):
                self._vanishing = first
            case ast.Assign(value=ast.Call(args=[ast.Name() as first, *_])) if first.id == target:
                self._vanishing = first
        if isinstance(node, ast.Return) and node.value is not None:
            node.value = self.flow(node.value, once)
        elif isinstance(node, ast.Assign) and target in self.boxed:
            node.value = self.flow(node.value, last)
        elif isinstance(node, ast.AugAssign) and target is not None and target in self.boxed:
            left = self.flow(ast.Name(target, ast.Load()), last)
            total = _run("add", left, self.flow(node.value, last), ast.Constant(True))
            return [ast.copy_location(ast.Assign([node.target], total), node)]
        elif isinstance(node, ast.If):
            node.test = self.opaque(node.test)
            node.body, node.orelse = self.block(node.body, live), self.block(node.orelse, live)
        elif isinstance(node, ast.For) and liveness.is_plain_loop(node):
            node.body = self.block(node.body, liveness.live_in_loop(node, live))
            node.iter, node.target = self.opaque(node.iter), self.visit(node.target)
        elif not isinstance(node, ast.Pass) and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            visited = self.visit(node)
            settle = ast.copy_location(ast.Expr(_run("settle")), node)
            return [settle, *(visited if isinstance(visited, list) else [visited])]
        return [node]

    def block(self, statements: list[ast.stmt], after: set[str]) -> list[ast.stmt]:
        lives = [after]
        for later in reversed(statements[1:]):
            lives.append(liveness.live_before([later], lives[-1]))
        return [
            new
            for old, live in zip(statements, reversed(lives), strict=False)
            for new in self.statement(old, live)
        ]


def rewrite(function: ast.FunctionDef, original: FunctionType) -> ast.FunctionDef:
    """Rewrite the tree in place, and return it.

    The new function takes the run after the module, which a bare `super()` expects to come first.
    It may get a box as its input.
    """
    rewriter = _Rewriter(_Simplified(original).visit(function))
    function.body = rewriter.block(_with_guarded_aliases(function.body, rewriter.owner), set())
    if rewriter.input not in rewriter.boxed:
        function.body.insert(0, rewriter.opened(rewriter.input, function.body[0]))
    parameters = function.args
    module = (parameters.posonlyargs or parameters.args).pop(0)
    parameters.posonlyargs[:0] = module, ast.arg(RUN)
    return function
