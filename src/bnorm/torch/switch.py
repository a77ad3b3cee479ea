"""Turning bnorm's kernels and rewrites off, for a block of code or a whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

from bnorm.torch import replays
from bnorm.utilities import system


class _Block:
    def __init__(self) -> None:
        self.inside = replays.locate().checkpoints
        """The checkpoints whose own code has entered the block, and so will enter one again."""


reasons: list[str] = []
"""Why bnorm is off, with an entry for each `disabled` block in any thread. Empty means on."""
if system.IS_DISABLED:
    reasons.append(f"{system.DISABLING_VARIABLE} is set")
_open: set[_Block] = set()
has_been_used = False


def is_off() -> bool:
    """Whether bnorm is off. A recomputation gets the answer of its first run, wherever it is."""
    if system.IS_DISABLED or not has_been_used:
        return bool(reasons)
    place, blocks = replays.locate(), {*_open}
    if (replayed := place.replayed) is not None:
        own = {block for block in blocks if replayed in block.inside}
        blocks = replayed.disabling_blocks | own
    for notes in place.recording:
        notes.disabling_blocks |= {block for block in blocks if notes not in block.inside}
    return bool(blocks)


@contextmanager
def disabled() -> Iterator[None]:
    """Inside the block, in every thread, none of bnorm's kernels or rewritten methods runs.

    Options, masks, synchronization and float32 statistics keep their meaning, on PyTorch's own
    operators. `BNORM_DISABLE=1` does the same for a whole process.
    """
    global has_been_used
    has_been_used = True
    _open.add(block := _Block())
    reasons.append("this is inside disabled()")
    try:
        yield
    finally:
        reasons.pop()
        _open.remove(block)
