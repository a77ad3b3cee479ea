"""A pointwise convolution, which is a product of matrices with a row for each position.

A task brings a tile of rows into a buffer, some channels at a time, and multiplies it with its
slab of the kernel (`product`). The result leaves its buffer once all channels have been added.
"""

from bnorm.backends.cpu.pointwise.stages import work_of

__all__ = ["work_of"]
