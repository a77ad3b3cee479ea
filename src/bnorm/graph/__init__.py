"""A command buffer for batch norm and its glue: record once, replay with no Python in the loop."""

from bnorm.graph.commands import Tensor
from bnorm.graph.cost import Cost
from bnorm.graph.tape import Tape
from bnorm.graph.workspace import Workspace

__all__ = ["Cost", "Tape", "Tensor", "Workspace"]
