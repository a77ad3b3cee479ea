"""Finding norms whose tensors other code hands to `F.batch_norm`, where bnorm does not run."""

import functools
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from bnorm.torch.analysis import names
from bnorm.torch.fusion.run import CONTAINERS
from bnorm.torch.nn.recognition import is_norm


@functools.lru_cache(4096)
def _normalizes_by_hand(functions: tuple[FunctionType, ...]) -> bool:
    """Whether the functions, between them, name both `running_mean` and `batch_norm`."""
    return {"running_mean", "batch_norm"} <= names.named_by(functions)


def _norms_below(module: nn.Module, name: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Yield each norm below the module, with the name of the last attribute on the way to it.

    A container's items are no attributes, so they go by the container's name.
    """
    for own_name, child in module.named_children():
        last = name if isinstance(module, CONTAINERS) and name else own_name
        if is_norm(child):
            yield child, last
        yield from _norms_below(child, last)


def of(model: nn.Module) -> dict[nn.Module, bool]:
    """Map each norm whose tensors may go to `F.batch_norm` to whether that code also calls it."""
    found = {}
    for owner in model.modules():
        if not is_norm(owner) and _normalizes_by_hand(code := names.reached_from_forward(owner)):
            for norm, name in _norms_below(owner):
                uses = set(names.uses(code, name))
                if uses - {names.Use.CALL}:
                    found[norm] = names.Use.CALL in uses
    return found
