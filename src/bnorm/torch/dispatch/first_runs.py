"""How a norm that a checkpoint runs again repeats its first run, and updates nothing.

By then the layer may have other statistics, options, blocks or another mode. So each call in a
checkpoint leaves a note of all that, which its recomputation uses in the place of the layer's own.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.torch import compat, context, replays
from bnorm.torch.dispatch import devices
from bnorm.torch.options import NormCall, Settings
from bnorm.torch.replays import ANY_NORM, COMPILED

_WAY_OUT = "checkpoint it with torch.utils.checkpoint, or with a Function whose forward takes ctx"
_CHANGED = (
    "a compiled norm is checkpointed from outside, and cannot find its mask or its limits for "
    "renorm again; call backward inside the mask block, before the limits change"
)


class _FirstRun(NamedTuple):
    running: Sequence[Any]
    """The running mean, variance and count. They are copies if the result depends on them."""
    call: NormCall | None = None
    """The rest of an eager call."""
    fixed: Sequence[Any] = ()
    """The inputs of a compiled call that its recomputation must have too."""


def _copies(vectors: Sequence[Any]) -> list[Any]:
    """Clone the vectors, unseen by dispatch modes. One that is being learned stays itself.

    Selective checkpointing wants the same operators in both runs, and so must not see these.
    """
    hiding = compat.without_dispatch_modes if compat.has_dispatch_modes() else None
    with (hiding or nullcontext)():
        return [t.clone() if isinstance(t, Tensor) and not t.requires_grad else t for t in vectors]


def _memory_of(t: Any) -> tuple[Any, Any]:
    """A key for where a vector lies, which is the same for every view that starts there."""
    return (t.untyped_storage(), t.storage_offset()) if type(t) is Tensor else (Tensor, 0)


def _note(place: replays.Place, keys: Sequence[Hashable], first: _FirstRun) -> None:
    for key in keys:
        if place.replayed is not None:
            place.replayed.advance(key)
        for notes in place.recording:
            notes.add(key, first)


def _trains(settings: Settings) -> bool:
    """Whether the call is part of training, as one is that `on_single` applies to."""
    return settings.training or settings.options.paused


def note_new_mode(layer: Any) -> None:
    """Call this when the layer's `training` is set."""
    if not context.is_compiling() and (notes := replays.locate().replayed) is not None:
        notes.modes_set.add((layer, 0))


def _without_a_note(call: NormCall, was_masked: bool) -> NormCall:
    """Check that a recomputation whose first run is not known does not depend on it."""
    settings = call.settings
    if settings.reads_statistics and _trains(settings):
        raise RuntimeError(
            f"a norm with {settings.options.option_reading_statistics} is run again during "
            f"backward, and cannot find the running statistics of its first run; {_WAY_OUT}"
        )
    if call.padding is not None and call.padding.is_in_backward:
        return call
    if was_masked:
        raise RuntimeError(
            "a norm that is run again during backward cannot find the mask of its first run; enter "
            f"the mask block inside the function that is checkpointed, or {_WAY_OUT}"
        )
    return call._replace(padding=None)


def _is_interchangeable(a: _FirstRun, b: _FirstRun) -> bool:
    if a.call is None or b.call is None:
        return a.call is b.call and not any(t is not None for t in (*a.running, *a.fixed))
    one, other = a.call.settings, b.call.settings
    is_alike = (one.training, one.options) == (other.training, other.options)
    changes_what_it_reads = one.training and one.reads_statistics
    return is_alike and a.call.padding is b.call.padding and not changes_what_it_reads


def _with_another_functions_notes(place: replays.Place, key: Any, layer: Any) -> replays.Place:
    """The place of a call in a `Function`'s backward pass that its own forward pass has not made.

    It repeats that of another `Function` in the graph, if there is one. In a worker it repeats that
    of a sibling.
    """
    others = [notes for notes in place.siblings if notes.calls(key)]
    if not (others := others or replays.of_other_functions(key)):
        seen = None if layer in (place.unseen_replayed or ()) else replays.unseen_with(layer)
        return place if seen is None else place._replace(unseen_replayed=seen)
    if not all(_is_interchangeable(others[0].peek(key), notes.peek(key)) for notes in others[1:]):
        raise RuntimeError(
            "a Function runs a norm again that several others have called, with different masks, "
            f"modes or running statistics, and bnorm cannot tell which call it repeats; {_WAY_OUT}"
        )
    if place.replayed is not None:
        others[0].modes_set |= place.replayed.modes_set
    return place._replace(replayed=others[0])


def _first_run_of(call: NormCall, key: Hashable, place: replays.Place) -> _FirstRun | None:
    """The note of the run that this call repeats, or None if there is none."""
    if (notes := place.replayed) is None:
        return None
    first: _FirstRun | None = notes.peek(key)
    if place.is_surely_replayed:
        # The function may make its layers or statistics anew in each run.
        return first or notes.peek(ANY_NORM)
    if first is None or first.call is None:
        return first
    settings = first.call.settings
    if key in notes.modes_set and _trains(settings) != _trains(call.settings):
        return None  # The `Function` uses the norm for another purpose.
    if len(notes.calls(key)) > 1 and settings.training and settings.reads_statistics:
        raise RuntimeError(
            f"a Function calls a norm with {settings.options.option_reading_statistics} several "
            "times, and its backward may repeat them in any order; use torch.utils.checkpoint"
        )
    return first


def _fused_as(now: Settings, call: NormCall) -> NormCall:
    """The first run's call with what is fused with it now, which is no choice of the layer's."""
    then = call.settings
    if (then.activation, then.saves_like_pytorch) == (now.activation, now.saves_like_pytorch):
        return call
    fused: Any = {"activation": now.activation, "saves_like_pytorch": now.saves_like_pytorch}
    return call._replace(settings=then._replace(**fused))


def as_in_first_run(call: NormCall, layer: Any = None) -> NormCall:
    """The call to run in the place of this one, which in a recomputation is that of its first run.

    A call without a `layer` is known by its running mean. Compiled code has `in_compiled_code`.
    """
    if context.is_compiling() or (place := replays.locate()) is replays.NOWHERE:
        return call
    if context.is_recording():
        return call
    mean, var, weight, bias, count = call.vectors
    running: Sequence[Any] = mean, var, count
    key = _memory_of(mean) if layer is None else (layer, 0)
    if place.is_in_replay and not (place.replayed and place.replayed.calls(key)):
        place = _with_another_functions_notes(place, key, key[0])
    first = _first_run_of(call, key, place)
    was_masked = None if place.unseen_replayed is None else place.unseen_replayed.get(key[0])
    if is_replay := first is not None or place.is_surely_replayed or was_masked is not None:
        if first is None or first.call is None:
            call = _without_a_note(call, bool(was_masked))
        else:
            running, call = first.running, _fused_as(call.settings, first.call)
    _, counter, momentum, eps, settings, padding, afterwards = call
    if first is None or first.call is None:
        running = _copies(running) if settings.reads_statistics else running
        first = _FirstRun(running, NormCall((), counter, momentum, eps, settings, padding))
    for seen in place.unseen:
        seen[key[0]] = seen.get(key[0], False) or padding is not None
    keys = (key, ANY_NORM) if layer is None else (key, _memory_of(mean), ANY_NORM)
    if is_replay:
        # The update goes to copies, so that both runs have the same operators and save the same.
        counter = counter if compat.has_dispatch_modes() else None
        mean, var, count, counter = _copies([*running, counter])
        afterwards = ()
    afterwards = *afterwards, partial(_note, place, keys, first)
    vectors = mean, var, weight, bias, count
    return NormCall(vectors, counter, momentum, eps, settings, padding, afterwards)


def _check_repeats(first: _FirstRun, fixed: Sequence[Any]) -> None:
    """Compiled code reads masks and limits from the layer, and so cannot be given earlier ones."""
    if first.call is not None:
        if first.call.padding is not None and fixed[0] is None:
            raise RuntimeError(_CHANGED)
        return
    for old, new in zip(first.fixed, fixed, strict=True):
        if old is new:
            continue
        if old is None or new is None or old.shape != new.shape:
            raise RuntimeError(_CHANGED)
        if not devices.is_host(new.device):
            compat.assert_on_device((old == new).all(), _CHANGED)
        elif not torch.equal(old, new):
            raise RuntimeError(_CHANGED)


def in_compiled_code(running: Sequence[Any], fixed: Sequence[Any]) -> tuple[Sequence[Any], bool]:
    """The running statistics that an operator is to read, and whether this is its first run.

    `running` is empty if it reads none. `fixed` has its mask and its limits, or None for either.
    """
    place, keys = replays.locate(), [COMPILED, ANY_NORM, *map(_memory_of, running[:1])]
    if place.is_graph_replayed and place.in_graph is not None:
        # The graph's own backward pass has called it again. What that computes is never stored.
        first = place.in_graph.peek(keys[-1])
        return running if first is None else first.running, True
    first = None
    if place.is_in_replay and not (place.replayed and place.replayed.calls(ANY_NORM)):
        place = _with_another_functions_notes(place, COMPILED, Tensor)
    if place.replayed is not None:
        first = place.replayed.peek(keys[-1]) or place.replayed.peek(ANY_NORM)
    is_replay = first is not None or place.is_surely_replayed or bool(place.unseen_replayed)
    if first is not None:
        _check_repeats(first, fixed)
    elif is_replay and (running or place.replayed is not None):
        raise RuntimeError(
            "a compiled norm that is run again during backward cannot find its first run; leave "
            f"its mode as it was until then, and {_WAY_OUT}"
        )
    else:
        first = _FirstRun(_copies(running), None, fixed)
    _note(place, keys, first)
    for seen in place.unseen:
        seen[Tensor] = False
    if running and place.in_graph is not None:
        place.in_graph.add(keys[-1], first)
    return first.running if running else running, not is_replay
