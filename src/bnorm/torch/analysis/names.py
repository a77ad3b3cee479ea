"""Where a model's code names its layers, also in code that cannot be followed step by step."""

import ast
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from bnorm.torch.fusion import entries, source
from bnorm.torch.nn.foreign import forward_of, original_of

# These builtins make no use of a module that they are given.
HARMLESS_BUILTINS = ["isinstance", "type", "id", "callable", "len", "hasattr"]
HARMLESS_BUILTINS += ["super", "setattr", "print"]
_CALLABLES: Any = (FunctionType, staticmethod, classmethod)
_OF_TRANSFORMERS = ("modeling_utils", "utils", "integrations", "generation")
_FRAMEWORKS = ("torch.", "builtins", *(f"transformers.{name}" for name in _OF_TRANSFORMERS))
# A method with one of these words in its name is taken to set a model up, or to save it.
_SETTING_UP = {"init", "initialize", "reset", "state"}
# Code may read these attributes of a layer without depending on the values of its parameters.
_SETTINGS = {"in_channels", "out_channels", "in_features", "out_features", "groups"}
_SETTINGS |= {"kernel_size", "stride", "padding", "dilation"}
_SETTINGS |= {"requires_grad_", "train", "eval", "training"}
# And these of its parameters.
_METADATA = {"device", "dtype", "shape", "size", "requires_grad", "requires_grad_"}


class Use(enum.Enum):
    """What code does with an attribute."""

    CALL = enum.auto()
    ATTRIBUTE = enum.auto()
    """The code reads an attribute of the attribute, such as a layer's weight."""
    OTHER = enum.auto()
    FOREIGN = enum.auto()
    """The code makes any of those uses, but on another object than its first argument."""


def methods_of(module: nn.Module) -> Iterator[tuple[str, FunctionType]]:
    """Yield the module's methods and properties by name, except the framework's and `__init__`."""
    cls = original_of(module)
    bases = [base for base in cls.__mro__ if not base.__module__.startswith(_FRAMEWORKS)]
    for name, member in (item for base in bases for item in vars(base).items()):
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType) and name != "__init__":
            yield name, function


def non_setup_methods(module: nn.Module) -> list[tuple[str, FunctionType]]:
    """Return the methods that users could compute with: all but those that set the module up."""
    return [(name, f) for name, f in methods_of(module) if _SETTING_UP.isdisjoint(name.split("_"))]


def setting_up_methods(module: nn.Module) -> list[FunctionType]:
    """Return the methods whose names say that they set the module up, or save it.

    They may read and write a layer's tensors, but have no reason to call the layer.
    """
    return [f for name, f in methods_of(module) if not _SETTING_UP.isdisjoint(name.split("_"))]


def computing_methods(module: nn.Module) -> set[FunctionType]:
    """Return `non_setup_methods`, and every method that `forward` reaches, whatever its name."""
    return {*reached_methods(module), *(inspect.unwrap(f) for _, f in non_setup_methods(module))}


def uses(functions: Iterable[FunctionType], name: str) -> list[Use]:
    """Return each use that the functions make of an attribute of that name.

    Tests of the attribute and reads of a layer's settings do not count.
    """
    unwrapped: Iterable[Any] = map(inspect.unwrap, functions)
    return [use for f in unwrapped for use in _uses(f, entries.code_of(f), name)]


@functools.lru_cache(4096)
def _uses(function: FunctionType, code: CodeType, name: str) -> list[Use]:
    if name not in names_in(code):
        return []
    try:
        tree = source.parse(code)
    except source.UnreadableError:
        return [Use.OTHER]
    found = []
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node, parent in parents.items():
        if isinstance(node, ast.Attribute) and node.attr == name:
            owner = node.value.id if isinstance(node.value, ast.Name) else None
            if inspect.ismodule(function.__globals__.get(owner or "")):
                continue
            sides = getattr(parent, "body", None), getattr(parent, "orelse", None)
            is_test = isinstance(parent, ast.Compare | ast.If | ast.IfExp) and node not in sides
            is_call = isinstance(parent, ast.Call) and parent.func is node
            attribute = getattr(parent, "attr", None)
            is_metadata = attribute and getattr(parents.get(parent), "attr", None) in _METADATA
            if not (is_test or is_metadata or attribute in _SETTINGS):
                own = code.co_argcount > 0 and owner == code.co_varnames[0]
                other = Use.ATTRIBUTE if isinstance(parent, ast.Attribute) else Use.OTHER
                found.append((Use.CALL if is_call else other) if own else Use.FOREIGN)
    return found


def passed_on(tree: ast.AST) -> set[str]:
    """Return the variables whose values the code may pass on.

    Calling a variable, taking its attribute or giving it to a harmless builtin does not count.
    """
    return {
        node.id
        for parent in ast.walk(tree)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Name) and not isinstance(parent, ast.Attribute)
        if not isinstance(parent, ast.Call)
        or not (parent.func is node or getattr(parent.func, "id", None) in HARMLESS_BUILTINS)
    }


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code names, also in the functions within it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def named_by(functions: Iterable[FunctionType]) -> set[str]:
    return {name for function in functions for name in names_in(entries.code_of(function))}


@functools.lru_cache(4096)
def _reached(cls: type[Any], *starts: Any) -> tuple[FunctionType, ...]:
    found: dict[FunctionType, None] = {}
    pending = [*starts]
    for member in pending:
        function = getattr(member, "fget", member)
        function = inspect.unwrap(function) if isinstance(function, _CALLABLES) else None
        if not isinstance(function, FunctionType) or function in found:
            continue
        if str(function.__module__).startswith((*_FRAMEWORKS, "bnorm.")):
            continue
        found[function] = None
        for name in names_in(entries.code_of(function)):
            pending += [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
            if type(helper := function.__globals__.get(name)) is FunctionType:
                pending.append(helper)
    return tuple(found)


def reached_from_forward(module: nn.Module) -> tuple[FunctionType, ...]:
    """`forward`, and the methods and global functions that it names, directly or not."""
    return reached_from(module, forward_of(original_of(module)))


def reached_from(module: nn.Module, *methods: FunctionType) -> tuple[FunctionType, ...]:
    """Like `reached_from_forward`, for any of the module's methods."""
    cls: Any = original_of(module)
    return _reached(cls, *methods)


def _is_method(function: FunctionType, module: nn.Module) -> bool:
    """Whether the function is an ordinary method of the module, which takes it as `self`."""
    owner, _, name = function.__code__.co_qualname.rpartition(".")
    members = (vars(base).get(name) for base in type(module).__mro__ if base.__qualname__ == owner)
    return any(not isinstance(member, staticmethod | classmethod) for member in members)


def reached_methods(module: nn.Module) -> list[FunctionType]:
    return [f for f in reached_from_forward(module) if _is_method(f, module)]


def reached_helpers(module: nn.Module) -> list[FunctionType]:
    """Return the global functions that the module's computing methods name, directly or not."""
    reached = reached_from(module, *computing_methods(module))
    return [f for f in reached if f.__code__.co_qualname == f.__name__ != "forward"]
