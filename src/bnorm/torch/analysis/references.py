"""What a model's modules hold beside their children, such as a list of layers or a closure."""

import gc
from types import FunctionType, ModuleType
from typing import NamedTuple

from torch import Tensor, nn

from bnorm.torch import tables
from bnorm.torch.analysis.names import names_in
from bnorm.torch.fusion.converted import Conversion
from bnorm.torch.fusion.shortcuts import Shortcuts

# The search follows this many references. A list of partial functions of bound methods is four
# references away from its modules.
_DEEPEST = 6
# The search does not look into objects of these types.
_LEAF_TYPES = (type, ModuleType, Tensor, Conversion, Shortcuts, str, int, float)


class References(NamedTuple):
    modules: set[nn.Module]
    """The modules that are held in another way than as a child."""
    names: set[str]
    """The names, of attributes among others, that the held functions use."""


def of(model: nn.Module) -> References:
    """Search the attributes of the model's modules for other modules and for functions."""
    found, seen = References(set(), set()), set()
    attributes = (item for module in model.modules() for item in vars(module).items())
    level = [value for name, value in attributes if name != tables.CHILDREN]
    for _ in range(_DEEPEST):
        level, values = [], level
        for value in values:
            if id(value) in seen or issubclass(type(value), _LEAF_TYPES):
                continue
            seen.add(id(value))
            if issubclass(type(value), nn.Module):
                found.modules.add(value)
            elif type(value) is not FunctionType:
                level += gc.get_referents(value)
            elif not str(value.__module__).startswith("bnorm."):
                found.names.update(names_in(value.__code__))
                level += [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return found
