"""A depthwise convolution.

A band of rows of one block is brought into a buffer, with its padding as zeros (`bands`). There the
convolution is a sum over a list of offsets (`correlation`), whatever its size, stride and dilation
(`tiling`).
"""

from bnorm.backends.cpu.stencil.stages import work_of

__all__ = ["work_of"]
