"""What calls have shown of a model's layers, which `report` cannot find from the code alone."""

import math
import weakref
from collections import deque
from typing import Any, NamedTuple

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


class Ran(NamedTuple):
    """One eager call of a norm."""

    size: int
    """That of its input, in bytes."""
    activation: Any = None
    is_added: bool = False
    region: tuple[int, ...] = ()
    """If it ran as a region, the id of each step's module. A step without one has `NO_MODULE`."""

    @property
    def is_fused(self) -> bool:
        return self.activation is not None or self.is_added or bool(self.region)


NO_MODULE = id(None)
_REMEMBERED_CALLS = 8

RAN_APART: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()
"""For each way in which a norm or convolution ran apart in its latest call, the reason."""
_added_apart: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_scaled_apart: weakref.WeakSet[nn.Module] = weakref.WeakSet()
POOLED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The pointwise layers whose latest call has started a box that `is_pooled`."""
# This is keyed by the norms' ids, since a weak look-up would take longer than the rest of the note.
# It has the fields of each `Ran`, and none once the compiler has traced the norm.
_calls: dict[int, deque[tuple[Any, ...]]] = {}
_traced_bytes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


@compat.constant_for_any_module
def note_apart(module: Any, why: str | None, how: str = How.ALONE) -> bool:
    """Note why the module has run apart, or with None that it has not. The compiler runs this while
    it traces, like the next four."""
    if why is None:
        RAN_APART.pop(module, None)
    else:
        RAN_APART.setdefault(module, {})[how] = why
    return True


@compat.constant_for_any_module
def note_added_apart(norm: Any) -> bool:
    _added_apart.add(norm)
    return True


@compat.constant_for_any_module
def note_scaled_apart(norm: Any) -> bool:
    _scaled_apart.add(norm)
    return True


@compat.constant_for_any_module
def note_pooled(layer: Any, is_pooled: bool) -> bool:
    (POOLED.add if is_pooled else POOLED.discard)(layer)
    return is_pooled


@compat.constant_for_any_module
def note_compiled(norm: Any, size: int) -> bool:
    note_call(norm, size)
    _calls[id(norm)].clear()
    _traced_bytes[norm] = size
    return True


def note_input(norm: nn.Module, x: Tensor, activation: Any, residual: Tensor | None) -> None:
    if context.is_eager() and is_plain(x):
        note_call(norm, x.nbytes, activation, residual is not None)
    elif context.is_dynamo_compiling() and not context.is_exporting():
        size = math.prod(context.traced_shape(x)) * x.element_size() if is_plain(x) else 0
        note_compiled(norm, size)


def note_call(norm: nn.Module, *fields: Any) -> None:
    """Note the fields of a `Ran`."""
    if (key := id(norm)) not in _calls:
        weakref.finalize(norm, _calls.pop, key, None).atexit = False
        memory.note_user(norm)
        _calls[key] = deque(maxlen=_REMEMBERED_CALLS)
    _calls[key].append(fields)


def latest_calls(norm: nn.Module, count: int = 1) -> list[Ran]:
    """Those of the norm's last `count` eager calls that differ."""
    return [*dict.fromkeys(Ran(*fields) for fields in [*_calls.get(id(norm), ())][-count:])]


def was_added_apart(norm: nn.Module) -> bool:
    """Whether the norm has met an add whose other operand did not suit it, and none since."""
    return norm in _added_apart and not any(ran.is_added for ran in latest_calls(norm))


def was_scaled_apart(norm: nn.Module) -> bool:
    """Whether code after the norm got more than settings, and no add has joined the norm since."""
    return norm in _scaled_apart and not any(ran.is_added for ran in latest_calls(norm))


def why_apart(module: nn.Module, how: str) -> str | None:
    return RAN_APART.get(module, {}).get(how)


def traced_bytes(norm: nn.Module) -> int:
    """The size of the norm's input if it `ran_compiled`, and otherwise 0."""
    return _traced_bytes[norm] if ran_compiled(norm) else 0


def ran_compiled(norm: nn.Module) -> bool:
    """Whether the compiler has traced the norm since its latest eager call."""
    return id(norm) in _calls and not _calls[id(norm)]
