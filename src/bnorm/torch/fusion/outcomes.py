"""What calls have shown of a model's layers, which `report` cannot find from the code alone."""

import math
import weakref
from typing import Any

from torch import Tensor, nn

from bnorm.torch import compat, context
from bnorm.torch.dispatch import memory
from bnorm.torch.tensors import is_plain


class How:
    """The ways in which a step runs apart."""

    ALONE = "alone"
    """It is left out of its region."""
    FIRST = "first"
    """Its region is cut in two before it."""
    IN_PIECES = "in pieces"
    """The norm runs without the drop path, PReLU or later add that follows it."""
    WITHOUT_OTHER_NORM = "without the other norm"
    """The norm of its residual runs by itself."""


RAN_APART: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()
"""For each way in which a norm or convolution ran apart in its latest call, the reason."""
ADDED_APART: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The norms that have met an add whose other operand did not suit them."""
POOLED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The pointwise layers whose latest call has started a box that `is_pooled`."""
# This is keyed by the norms' ids, since a weak look-up would take longer than the rest of the note.
_bytes: dict[int, int | None] = {}
_traced_bytes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


@compat.constant_for_any_module
def note_apart(module: Any, why: str | None, how: str = How.ALONE) -> bool:
    """Note why the module has run apart, or with None that it has not. The compiler runs this while
    it traces, like the next three."""
    if why is None:
        RAN_APART.pop(module, None)
    else:
        RAN_APART.setdefault(module, {})[how] = why
    return True


@compat.constant_for_any_module
def note_added_apart(norm: Any) -> bool:
    ADDED_APART.add(norm)
    return True


@compat.constant_for_any_module
def note_pooled(layer: Any, is_pooled: bool) -> bool:
    (POOLED.add if is_pooled else POOLED.discard)(layer)
    return is_pooled


@compat.constant_for_any_module
def note_compiled(norm: Any, size: int) -> bool:
    note_bytes(norm, None)
    _traced_bytes[norm] = size
    return True


def note_input(norm: nn.Module, x: Tensor) -> None:
    if context.is_eager() and is_plain(x):
        note_bytes(norm, x.nbytes)
    elif context.is_dynamo_compiling() and not context.is_exporting():
        size = math.prod(context.traced_shape(x)) * x.element_size() if is_plain(x) else 0
        note_compiled(norm, size)


def note_bytes(norm: nn.Module, size: int | None) -> None:
    if (key := id(norm)) not in _bytes:
        weakref.finalize(norm, _bytes.pop, key, None).atexit = False
        memory.note_user(norm)
    _bytes[key] = size


def why_apart(module: nn.Module, how: str) -> str | None:
    return RAN_APART.get(module, {}).get(how)


def bytes_of(norm: nn.Module) -> int | None:
    """The size of the norm's input in its latest eager or traced call, if bnorm has seen that."""
    return _traced_bytes[norm] if ran_compiled(norm) else _bytes.get(id(norm))


def ran_compiled(norm: nn.Module) -> bool:
    """Whether the compiler has traced the norm since its latest eager call."""
    return _bytes.get(id(norm), 0) is None
