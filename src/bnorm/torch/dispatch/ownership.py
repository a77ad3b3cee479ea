"""Whether a backward pass may write its result over the gradient that it was given.

That spares an allocation with its page faults, and finds the lines in cache. Autograd itself reuses
a gradient by the same test: that it holds the only references. How many those are is found by
running a function that nothing else watches.
"""

import functools
from sys import getprofile, getrefcount, gettrace
from typing import Any

import torch
from torch import Tensor

from bnorm.torch import compat, context

# For a smaller gradient, the test takes longer than writing over it saves.
FROM_BYTES = 256 << 10
# Two C++ references are expected: from the Python object, and from autograd's list of inputs.
_MOST_USERS = 2


def references(dy: Tensor) -> tuple[int, int]:
    """Count the references to `dy` from Python and from C++.

    A function's `backward` has to call this itself, since each call in between adds a reference.
    """
    return getrefcount(dy), compat.users(dy)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, found: list[tuple[int, int]]) -> Tensor:
        ctx.found = found
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        ctx.found.append(references(dy))
        return dy, None


_apply_probe = compat.direct_apply(_Probe)


@functools.cache
def _references_of_autograd_alone() -> tuple[int, int] | None:
    """What `references` gives when only autograd holds dy, or None if that looks wrong."""
    found: list[tuple[int, int]] = []
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(2, device="cpu", requires_grad=True)
        torch.autograd.grad(_apply_probe(x, found).neg().sum(), x)
    return found[0] if found[0][1] <= _MOST_USERS else None


def is_held_only_by_autograd(dy: Tensor, counted: tuple[int, int]) -> bool:
    """Whether nobody else can see dy's memory. `counted` is what `references` gave for it."""
    is_watched = not context.is_eager() or compat.may_be_profiling() or torch.is_anomaly_enabled()
    # A debugger's view of a frame adds references, and would spoil the probe.
    is_watched = is_watched or bool(gettrace() or getprofile())
    return (
        not is_watched
        and compat.has_storage_to_itself(dy)
        and counted == _references_of_autograd_alone()
    )
