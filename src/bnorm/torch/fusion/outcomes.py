"""What calls have shown of a model's layers, which `report` cannot find from the code alone."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from bnorm.torch import compat

RAN_APART: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
"""Why each of these norms and convolutions was left out of a region in its latest call."""
ADDED_APART: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The norms that have met an add whose other operand did not suit them."""
# This is keyed by the norms' ids, since a weak look-up would take longer than the rest of the note.
_bytes: dict[int, int] = {}


@compat.constant_under_compile
def note_apart(module: Any, why: str | None) -> bool:
    """Note why the module has run apart, or with None that it has not. The compiler runs this while
    it traces."""
    if why is None:
        RAN_APART.pop(module, None)
    else:
        RAN_APART[module] = why
    return True


def note_bytes(norms: Iterable[nn.Module], sizes: Iterable[int]) -> None:
    for norm, size in zip(norms, sizes, strict=False):
        if (key := id(norm)) not in _bytes:
            weakref.finalize(norm, _bytes.pop, key, None).atexit = False
        _bytes[key] = size


def bytes_of(norm: nn.Module) -> int | None:
    """The size of the norm's input in its latest call, or None if bnorm has seen none."""
    return _bytes.get(id(norm))
