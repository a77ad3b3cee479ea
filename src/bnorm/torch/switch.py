"""Turning bnorm's kernels and rewrites off, for a block of code or a whole process."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from bnorm.torch import compat
from bnorm.utilities import system

# A checkpointed backward pass can come this many blocks after its forward pass.
_REMEMBERED_BLOCKS = 256

reasons: list[str] = []
"""Why bnorm is off, with an entry for each `disabled` block in any thread. Empty means on."""
if system.IS_DISABLED:
    reasons.append(f"{system.DISABLING_VARIABLE} is set")
# The numbers of autograd's nodes at the start and the end of each block.
_spans: deque[list[float]] = deque(maxlen=_REMEMBERED_BLOCKS)


def was_off_in_first_run() -> bool:
    """Whether bnorm was off when the code that is being recomputed ran for the first time.

    Checkpointing has to run it again in the same way, wherever backward is called.
    """
    if system.IS_DISABLED or not _spans or (node := compat.recomputed_node_number()) is None:
        return bool(reasons)
    return any(start <= node < stop for start, stop in [*_spans])


@contextmanager
def disabled() -> Iterator[None]:
    """Inside the block, in every thread, none of bnorm's kernels or rewritten methods runs.

    Options, masks, synchronization and float32 statistics keep their meaning, on PyTorch's own
    operators. `BNORM_DISABLE=1` does the same for a whole process.
    """
    _spans.append(span := [compat.next_node_number(), math.inf])
    reasons.append("this is inside disabled()")
    try:
        yield
    finally:
        reasons.pop()
        span[1] = compat.next_node_number()
