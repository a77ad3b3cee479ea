"""Converting and reverting blocks, which keep their classes.

Choosing the modules of a model is left to `bnorm.torch.tools.conversion`.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import fx, nn

from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import Around, Conversion, Method, conversion_of
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.fusion.folded import Closed
from bnorm.torch.fusion.shortcuts import SHORTCUTS
from bnorm.torch.nn import graph_modules


def _refuse(name: str, own: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_closed = isinstance(closed := vars(module).get(name), Closed)
    return closed() if is_closed else own(module, *args, **kwargs)


def block_conversion(
    cls: type[Any], closed: tuple[str, ...] = (), rewrites: bool = True
) -> Conversion:
    """The conversion for the blocks of this class. Pickles name this function.

    The methods that `fold` has `closed` on the block raise when called through a class too.
    """
    found: list[Method] = [*methods.reachable(cls).values()] if rewrites else []
    for name, base in itertools.product(closed, cls.__mro__):
        function = inspect.unwrap(vars(base)[name]) if name in vars(base) else None
        if isinstance(function, FunctionType) and function.__code__.co_argcount:
            found.append(Around(function, functools.partial(_refuse, name)))
    return Conversion(found, None, block_conversion, cls, closed, rewrites)


block_conversion.__module__ = "bnorm.torch.classes"


def _closed(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, value in vars(module).items() if isinstance(value, Closed))


def convert_blocks(blocks: list[nn.Module]) -> None:
    """Give each block the rewritten methods that fuse its norms with their neighbours."""
    conversion_for: Any = functools.cache(block_conversion)
    for block in blocks:
        if isinstance(block, fx.GraphModule):
            graph_modules.convert(block)
        else:
            vars(block)[CONVERSION] = conversion_for(type(block), _closed(block))


def close_methods(module: nn.Module) -> None:
    """Give a module that is not converted what it needs for the methods that `fold` has closed."""
    if conversion_of(module) is None and (closed := _closed(module)):
        vars(module)[CONVERSION] = block_conversion(type(module), closed, rewrites=False)


def revert_blocks(model: nn.Module) -> None:
    """Leave no block rewritten. The methods that `fold` has closed stay so."""
    for module in model.modules():
        if (conversion := conversion_of(module)) is not None and conversion.norm is None:
            del vars(module)[CONVERSION]
            vars(module).pop(SHORTCUTS, None)
        close_methods(module)


def is_converted_block(module: nn.Module) -> bool:
    conversion = conversion_of(module)
    return conversion is not None and conversion.norm is None and bool(conversion.flowing)
