"""Giving a converted module other methods, while it keeps its class and the class its functions.

A function that bnorm stands in for gets an entry, which is one more statement at its start:

    if getattr(self, "bnorm_conversion", None) is not None and self.bnorm_conversion.takes(KEY):
        return self.bnorm_conversion.methods[KEY].call(self, (x,), {})

The module holds nothing but that `Conversion`, which refers to no module. So every method stays an
ordinary one that acts on the object it is called through, however that object was copied. The
function stays the same object, so it is reached through decorators, `super()` and patches that wrap
it, and `torch.compile` traces it as any other. An unconverted module pays one look-up.
"""

import ast
import inspect
import threading
import uuid
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from bnorm.torch import compat
from bnorm.torch.fusion import source

CONVERSION = "bnorm_conversion"
# The compiler guards an attribute that it has read, but not that a `__dict__` lacks one.
setattr(nn.Module, CONVERSION, None)
_MORE, _MORE_KEYWORDS = "bnorm_arguments", "bnorm_keywords"
_installing = threading.Lock()


def _has_entry(code: CodeType) -> bool:
    return CONVERSION in code.co_names and isinstance(code.co_consts[-1], CodeType)


def code_of(function: Any) -> CodeType:
    """The function's code as it was written. One with an entry keeps that as its last constant."""
    code: CodeType = function.__code__
    return code.co_consts[-1] if _has_entry(code) else code


def without_entry(function: FunctionType) -> FunctionType:
    """A copy of the function that runs its own code for any module."""
    return source.like(function, code_of(function))


def _header(code: CodeType, more: tuple[str, ...] = ()) -> tuple[str, list[str], str]:
    """The function's parameters, and the positional and keyword arguments that pass them on.

    `more` names further parameters, for any other positional arguments and keywords.
    """
    names, rest, keywords = inspect.getargs(code)
    rest, keywords = more or (rest, keywords)
    positional, named = names[: code.co_argcount], names[code.co_argcount :]
    starred, doubled = [f"*{rest}"] * bool(rest), [f"**{keywords}"] * bool(keywords)
    parameters = [*positional, *(starred or ["*"] * bool(named)), *named, *doubled]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    passed = ", ".join([*(f"{name!r}: {name}" for name in named), *doubled])
    return ", ".join(parameters), [*positional, *starred], f"{{{passed}}}"


def _statements(text: str, line: int) -> Any:
    """Parse the text as if all of it stood on that line."""
    tree = ast.parse(text)
    node: Any
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = line
        node.col_offset = node.end_col_offset = 0
    return tree.body


def _body(code: CodeType) -> tuple[list[ast.stmt], list[CodeType]]:
    """Statements that do what the code does, and the code of the functions within them.

    Without its source, they define an inner function with that code, and call it.
    """
    try:
        return source.parse(code).body, [c for c in code.co_consts if isinstance(c, CodeType)]
    except source.UnreadableError:
        parameters, arguments, keywords = _header(code)
        text = f"def bnorm_own({parameters}): [{', '.join(code.co_freevars)}]\n"
        text += f"return bnorm_own({', '.join(arguments)}, **{keywords})"
        return _statements(text, code.co_firstlineno), [code]


def _with_entry(code: CodeType, position: int, takes_more: bool, condition: str) -> CodeType:
    key = uuid.uuid4().hex
    parameters, arguments, keywords = _header(code, (_MORE, _MORE_KEYWORDS) * takes_more)
    module = arguments.pop(position)
    passed = "".join(f"{argument}, " for argument in arguments)
    conversion = f"{module}.{CONVERSION}"
    condition = condition or f"getattr({module}, {CONVERSION!r}, None) is not None"
    text = f"""
@bnorm_first_line
def bnorm_entered({parameters}):
    if {condition} and {conversion}.takes({key!r}):
        return {conversion}.methods[{key!r}].call({module}, ({passed}), {keywords})
"""
    if takes_more:
        text += f"""
    if {_MORE} or {_MORE_KEYWORDS}:
        raise TypeError("{code.co_qualname}() takes no argument beyond its input")
"""
    (tree,), (body, inner) = _statements(text, code.co_firstlineno), _body(code)
    tree.body += body
    new, originals = source.compile_like(tree, code), iter(inner)
    constants = [next(originals) if isinstance(c, CodeType) else c for c in new.co_consts]
    return new.replace(
        co_name=code.co_name, co_qualname=code.co_qualname, co_consts=(*constants, key, code)
    )


def install(
    function: Any,
    *,
    position: int = 0,
    takes_more: bool = False,
    is_of_norm: bool = False,
    condition: str = "",
) -> str:
    """Give the function an entry unless it has one, and return the entry's key.

    Args:
        position: Which of its parameters is the module.
        takes_more: Whether converted modules may be given arguments that the function lacks.
        is_of_norm: Whether the entry changes results, so that no graph may go on without it.
        condition: A stricter test than that the module is converted, as an expression.
    """
    with _installing:
        if not _has_entry(function.__code__):
            if takes_more:
                function.__signature__ = inspect.signature(function)
            function.__code__ = _with_entry(function.__code__, position, takes_more, condition)
            if is_of_norm:
                compat.forget_compiled_code(function)
    key: str = function.__code__.co_consts[-2]
    return key
