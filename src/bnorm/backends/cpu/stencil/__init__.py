"""A depthwise convolution, with the norm and activation before it applied on the way in.

A vector holds the same position of several channels, in either layout. A band of rows is brought
into a buffer in that form, with its padding as zeros (`transfer`). There the convolution is a sum
over a list of offsets (`correlation`), whatever its size, stride and dilation (`tiling`).
"""

from bnorm.backends.cpu.stencil.program import bind, job_of

__all__ = ["bind", "job_of"]
