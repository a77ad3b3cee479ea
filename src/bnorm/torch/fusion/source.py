"""Reading a function's source into a syntax tree, and compiling a tree into a function."""

import ast
import bisect
import dis
import functools
import inspect
import tokenize
from types import CodeType, FunctionType
from typing import Any


class UnreadableError(Exception):
    """A function cannot be rewritten. The message says why, to follow the function's name."""


def _nested_code(code: CodeType) -> CodeType:
    """Return the code of the inner function, from a module's code that has one within another."""
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


def compile_like(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    """Compile the tree inside a function that binds the free variables of `like`.

    That way they stay free variables, and do not become globals.
    """
    outer = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    scope: Any = outer.body[0]
    scope.body = [tree] if tree.name in like.co_freevars else [ast.Global([tree.name]), tree]
    tree_of_module = ast.fix_missing_locations(outer)
    return _nested_code(compile(tree_of_module, like.co_filename, "exec", dont_inherit=True))


def _steps(code: CodeType) -> list[Any]:
    """What the code does, without the details that depend on where it was compiled."""
    listing: Any = dis.Bytecode(code)
    kept = [step for step in listing if step.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG")]
    place = functools.partial(bisect.bisect_left, [step.offset for step in kept])

    def operand(step: Any) -> Any:
        if step.opcode in dis.hasjrel:
            return place(step.argval)
        value = code.co_consts[step.arg] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, CodeType):
            return _steps(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    arguments = inspect.getargs(code), code.co_posonlyargcount, code.co_kwonlyargcount
    handlers = [(*map(place, entry[:3]),) for entry in listing.exception_entries]
    steps = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in kept]
    return [arguments, handlers, steps]


def parse(code: CodeType) -> ast.FunctionDef:
    """Return the syntax tree of the code's source, once it is proved to compile to the same code.

    The tree has no decorators, defaults and annotations, which have all had their effect.
    """
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError, tokenize.TokenError):
        raise UnreadableError("has no source to read") from None
    tree = ast.increment_lineno(tree.body[0] if indented else tree, first - 1 - indented)
    if not isinstance(tree, ast.FunctionDef):
        raise UnreadableError("is not a plain function")
    parameters = tree.args
    tree.decorator_list, tree.type_params, tree.returns, parameters.defaults = [], [], None, []  # type: ignore[attr-defined]
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    if _steps(compile_like(tree, code)) != _steps(code):
        raise UnreadableError("differs from the source in its file, or uses private names")
    return tree


def read(code: CodeType) -> ast.FunctionDef:
    """Like `parse`, but also refuse generators and functions that inspect their own variables."""
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise UnreadableError("is a generator")
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    if loaded & {"vars", "dir", "eval", "exec"} or {"locals", "f_locals"} & {*code.co_names}:
        raise UnreadableError("inspects its own variables")
    if "getattr" in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        raise UnreadableError("has a variable called getattr")
    return parse(code)


def like(model: FunctionType, code: CodeType) -> FunctionType:
    """A function with this code, and with the globals, closure and defaults of `model`."""
    cells = dict(zip(model.__code__.co_freevars, model.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, model.__globals__, model.__name__, model.__defaults__, closure)
    function.__kwdefaults__ = model.__kwdefaults__
    return function


def define(tree: ast.FunctionDef, model: FunctionType) -> FunctionType:
    """Compile the tree to a function `like` the model. Tracebacks show the model's source lines."""
    return like(model, compile_like(tree, model.__code__))
