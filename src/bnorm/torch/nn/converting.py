"""Converting one block or instance norm, which keeps its class.

Choosing the modules of a model is left to `bnorm.torch.tools.conversion`.
"""

import functools
from typing import Any

from torch import fx, nn

from bnorm.torch.fusion import methods
from bnorm.torch.fusion.converted import Conversion, conversion_of
from bnorm.torch.fusion.entries import CONVERSION
from bnorm.torch.nn import graph_modules, layer_calls, layers, norms
from bnorm.torch.nn.recognition import obstacle


def block_conversion(cls: type[Any]) -> Conversion:
    """The conversion for the blocks of this class. Pickles name this function."""
    return Conversion(methods.reachable(cls).values(), None, block_conversion, cls)


block_conversion.__module__ = "bnorm.torch.classes"


def convert_instance_norm(module: nn.Module) -> None:
    """Convert an instance norm in place. Any other module, or one with an obstacle, stays as is."""
    if (
        layer_calls.is_instance_norm(module)
        and norms.norm_of(module) is None
        and obstacle(module) is None
    ):
        layers.attach(module, "instance", ())


def convert_blocks(blocks: list[nn.Module]) -> None:
    """Give each block the rewritten methods that fuse its norms with their neighbours."""
    conversion_for: Any = functools.cache(block_conversion)
    for block in blocks:
        if isinstance(block, fx.GraphModule):
            graph_modules.convert(block)
        else:
            vars(block)[CONVERSION] = conversion_for(type(block))


def is_converted_block(module: nn.Module) -> bool:
    conversion = conversion_of(module)
    return conversion is not None and conversion.norm is None
