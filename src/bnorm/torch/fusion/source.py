"""From a function to its syntax tree and back."""

import ast
import dis
import inspect
from types import CodeType, FunctionType
from typing import Any


class UnreadableError(Exception):
    """Says why a function cannot be rewritten."""


def _compile(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    """Inside a function that binds the free variables of `like`, so that they stay free."""
    outer = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    scope: Any = outer.body[0]
    scope.body = [tree] if tree.name in like.co_freevars else [ast.Global([tree.name]), tree]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


def _steps(code: CodeType) -> list[Any]:
    """What the code does, without the details that depend on where it was compiled."""
    steps: list[Any] = []
    for step in dis.get_instructions(code):
        name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if isinstance(step.argval, CodeType):
            steps.append(_steps(step.argval))
        elif name not in ("PUSH_NULL", "NOP", "EXTENDED_ARG"):
            is_text = isinstance(step.argval, str) and name.endswith("CONST")
            plain = step.argval if is_text else repr(step.argval)
            steps.append((name, None if step.opcode in dis.hasjrel else plain))
    return steps


def read(function: Any) -> ast.FunctionDef:
    """Without decorators, defaults and annotations, which have all had their effect."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        raise UnreadableError("is decorated, or not written in Python")
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise UnreadableError("is a generator")
    if {"locals", "vars", "eval", "exec"} & {
        step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"
    }:
        raise UnreadableError("inspects its own variables")
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (OSError, SyntaxError):
        raise UnreadableError("has no source to read") from None
    tree = ast.increment_lineno(tree.body[0] if indented else tree, first - 1 - indented)
    if not isinstance(tree, ast.FunctionDef):
        raise UnreadableError("is not a plain function")
    parameters = tree.args
    tree.decorator_list, tree.returns, parameters.defaults = [], None, []
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    if _steps(_compile(tree, code)) != _steps(code):
        raise UnreadableError("differs from the source in its file, or uses private names")
    return tree


def define(tree: ast.FunctionDef, like: FunctionType) -> FunctionType:
    """A function with the globals, closure and defaults of `like`, and its lines in tracebacks."""
    code = _compile(tree, like.__code__)
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    return function
