"""Finding the function under a method's decorators."""

from types import CellType, FunctionType

from bnorm.torch.fusion import source

_MOST_DECORATORS = 8


def _wrapped_by(function: FunctionType, name: str) -> FunctionType | None:
    """The function that a wrapper of the method `name` holds, or None if this is no wrapper.

    Without `functools.wraps`, the wrapped function is recognized by its name.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None and function.__code__.co_name == name:
        return None
    for inner in (cell.cell_contents for cell in function.__closure__ or () if cell != CellType()):
        is_wanted = inner is wrapped or (not wrapped and getattr(inner, "__name__", "") == name)
        if isinstance(inner, FunctionType) and is_wanted:
            return inner
    if wrapped is not None:
        raise source.UnreadableError("has a decorator that cannot be looked into")
    return None


def innermost(function: FunctionType, name: str) -> FunctionType:
    """The method `name` as it was written, which is `function` itself if it has no decorators."""
    for _ in range(_MOST_DECORATORS + 1):
        if (inner := _wrapped_by(function, name)) is None:
            return function
        function = inner
    raise source.UnreadableError("has too many decorators")
