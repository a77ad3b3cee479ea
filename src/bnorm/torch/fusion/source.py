"""Reading a function's source into a syntax tree, and compiling a tree into a function."""

import ast
import bisect
import dis
import functools
import inspect
import linecache
import tokenize
from types import CellType, CodeType, FunctionType
from typing import Any


class UnreadableError(Exception):
    """A function cannot be rewritten. The message says why, to follow the function's name."""


def _nested_code(code: CodeType) -> CodeType:
    """Return the code of the inner function, from a module's code that has one within another."""
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


def _compile(tree: ast.FunctionDef, like: CodeType) -> CodeType:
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
    tree.decorator_list, tree.returns, parameters.defaults = [], None, []
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        if isinstance(node, ast.arg):
            node.annotation = None
    if _steps(_compile(tree, code)) != _steps(code):
        raise UnreadableError("differs from the source in its file, or uses private names")
    return tree


def read(function: FunctionType) -> ast.FunctionDef:
    """Like `parse`, but also refuse generators and functions that inspect their own variables."""
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise UnreadableError("is a generator")
    if {"locals", "vars", "eval", "exec"} & {
        step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"
    }:
        raise UnreadableError("inspects its own variables")
    return parse(code)


def define(tree: ast.FunctionDef, like: FunctionType) -> FunctionType:
    """Compile the tree to a function with the globals, closure and defaults of `like`.

    Tracebacks show the source lines of `like`.
    """
    code = _compile(tree, like.__code__)
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    return function


def stand_in(original: FunctionType, method: Any) -> FunctionType:
    """A function that calls `method.call(self, args, kwargs)`.

    To `inspect` it is the original. It also has the original's globals and closure, in which
    `torch.jit.script` looks up the names of the source that it reads.
    """
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells["bnorm_method"] = CellType(method)
    code = _stand_in_code(tuple(cells)).replace(co_name=original.__code__.co_name)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, closure=closure)
    functools.update_wrapper(function, original)
    return function


@functools.lru_cache
def _stand_in_code(free: tuple[str, ...]) -> CodeType:
    text = f"""
def outer({", ".join(free)}):
    def inner(bnorm_owner, /, *bnorm_args, **bnorm_kwargs):
        if False:
            {", ".join(free)}
        return bnorm_method.call(bnorm_owner, bnorm_args, bnorm_kwargs)
"""
    # Tracebacks and debuggers find the generated lines in this cache.
    file = f"<bnorm {' '.join(free)}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    return _nested_code(compile(text, file, "exec"))
