"""Telling a checkpoint's recomputation from any other call, and keeping notes between its two runs.

A call is a recomputation in two cases. One is that `torch.utils.checkpoint` is running a function
again. The other is that the `backward` of an `autograd.Function` calls a norm which the `forward`
of one has called, as in reentrant checkpoints, pipelines and reversible networks. The notes hang on
the object that autograd keeps for the checkpoint, so they last exactly as long.

A thread that a checkpointed function starts, or a task that it submits to a `ThreadPoolExecutor`,
is part of that function. Python does not tell who has handed over such work, so both are wrapped.
"""

import functools
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any, NamedTuple

from bnorm.torch import compat, stack

_NOTES = "bnorm_notes"
# Compiled code does not know its layers. It finds its notes by the order of all calls, or by the
# memory of the running mean.
ANY_NORM, COMPILED = "any norm", "any compiled norm"
Seen = weakref.WeakKeyDictionary[Any, bool]


class Notes:
    """What happened in the first run of one checkpoint."""

    def __init__(self) -> None:
        self.made_at = time.perf_counter()
        self.disabling_blocks: set[Any] = set()
        """The `disabled` blocks around the checkpoint."""
        self.modes_set: set[Hashable] = set()
        """The keys of the norms whose mode the checkpoint's own backward pass has set."""
        self.watched: set[Any] = set()
        """The modules that had hooks, and so were fused with nothing."""
        self._calls: defaultdict[Hashable, list[Any]] = defaultdict(list)
        self._replay: Any = None
        self._repeated: Counter[Hashable] = Counter()

    def enter(self, replay: Any) -> None:
        """Start from the first call again, if this is another replay than the latest one."""
        if replay != self._replay:
            self._replay, self._repeated = replay, Counter()

    def add(self, key: Hashable, call: Any) -> None:
        self._calls[key].append(call)

    def peek(self, key: Hashable) -> Any:
        """The first run of the next call with this key, or None if there has been no such call.

        A reversible network repeats each call twice, so after the last one comes the first again.
        """
        calls = self.calls(key)
        return calls[self._repeated[key] % len(calls)] if calls else None

    def calls(self, key: Hashable) -> list[Any]:
        return self._calls.get(key, [])

    def advance(self, key: Hashable) -> None:
        self._repeated[key] += 1

    def repeat(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a reentrant checkpoint's function again, and raise if it leaves compiled norms out.

        Nothing else would notice, since a graph for eval mode holds none of bnorm's operators.
        """
        self.enter([task := compat.graph_task()])
        result = function(*args)
        is_short = self._repeated[ANY_NORM] < len(self.calls(ANY_NORM))
        if is_short and task != -1 and self.calls(COMPILED):
            raise RuntimeError(
                "a compiled norm is run again during backward, and no longer trains as in its "
                "first run; leave its mode as it was until then"
            )
        return result


class Place(NamedTuple):
    """Where a call stands among the checkpoints around it."""

    recording: list[Notes]
    """The notes of the checkpoints whose first run this is."""
    replayed: Notes | None = None
    """The notes of the checkpoint that may be running again."""
    is_surely_replayed: bool = False
    """Whether even a call without a note is a recomputation."""
    in_graph: Notes | None = None
    """The notes of the compiled graph that is running, forward or backward."""
    is_graph_replayed: bool = False
    unseen: tuple[Seen, ...] = ()
    """For checkpoints in their first run that cannot be told from others of their kind, the norms
    that have run in any of them, each with whether it has ever had a mask there."""
    unseen_replayed: Seen | None = None
    siblings: Sequence[Notes] = ()
    """In a replay's worker, the notes of all that were started alike, and may share their tasks."""

    @property
    def is_in_replay(self) -> bool:
        return self.replayed is not None or self.unseen_replayed is not None

    @property
    def checkpoints(self) -> list[Notes]:
        return self.recording if self.replayed is None else [*self.recording, self.replayed]


NOWHERE = Place([])
_unseen: weakref.WeakKeyDictionary[Any, Seen] = weakref.WeakKeyDictionary()
_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The contexts that have notes, and whose calls another `Function` may repeat."""


def _notes_of(owner: Any) -> Notes:
    notes: Notes | None = vars(owner).get(_NOTES)
    if notes is None:
        notes = vars(owner)[_NOTES] = Notes()
        if stack.may_be_repeated_by_another(owner):
            _functions[id(owner)] = owner
        if callable(function := getattr(owner, "run_function", None)):
            owner.run_function = functools.partial(notes.repeat, function)
    return notes


def locate() -> Place:
    """Find the checkpoints around this call, up to the innermost one that is running again."""
    if not stack.may_be_in_checkpoint():
        return NOWHERE
    return _in_this_thread() if (hook := stack.deciding_hook()) is None else _at(hook)


def _at(hook: Any) -> Place:
    """The place of the calls under one of a checkpoint's hooks, which is found once for them."""
    place: Place = vars(hook).get(_NOTES) or vars(hook).setdefault(_NOTES, _in_this_thread())
    return place


def _in_this_thread() -> Place:
    place = Place([])
    for owner, replay, kind in stack.checkpoints():
        if kind == "graph":
            if place.in_graph is None:
                place = place._replace(in_graph=_notes_of(owner), is_graph_replayed=bool(replay))
        elif isinstance(owner, type | CodeType):
            seen = _unseen.setdefault(owner, weakref.WeakKeyDictionary())
            if replay is not None:
                return place._replace(unseen_replayed=seen, is_surely_replayed=kind == "checkpoint")
            place = place._replace(unseen=(*place.unseen, seen))
        elif replay is None:
            place.recording.append(_notes_of(owner))
        else:
            (notes := _notes_of(owner)).enter(replay)
            return place._replace(replayed=notes, is_surely_replayed=kind == "checkpoint")
    if stack.worker.outer is not None and compat.graph_task() == -1:
        outer: Place = stack.worker.outer()
        recording, unseen = place.recording + outer.recording, place.unseen + outer.unseen
        return outer._replace(recording=recording, unseen=unseen, in_graph=place.in_graph)
    return place if place.recording or place.unseen or place.in_graph else NOWHERE


def _handed_over(work: Callable[..., Any], caller: FrameType) -> Callable[..., Any]:
    """The work that the caller gives to another thread, made to run in this one's place.

    Workers run in any order, so each has notes of its own.
    """
    if (place := locate()) is NOWHERE:
        return work
    site = caller.f_code.co_filename, caller.f_lineno
    own, repeated, siblings = Notes(), None, []
    for notes in place.recording:
        notes.add(site, own)
    if place.replayed is not None:
        if (repeated := place.replayed.peek(site)) is not None:
            place.replayed.advance(site)
            repeated.enter(object())
        siblings = place.replayed.calls(site)
    is_sure = place.is_surely_replayed and repeated is not None
    place = Place([], repeated, is_sure, None, False, place.unseen, place.unseen_replayed, siblings)
    # A thread may outlive the checkpoint, and must then stop taking notes.
    recording = weakref.WeakSet([own])

    def run(*args: Any, **kwargs: Any) -> Any:
        stack.worker.outer = lambda: place._replace(recording=[*recording])
        try:
            return work(*args, **kwargs)
        finally:
            stack.worker.outer = None

    return run


_start = threading.Thread.start
_submit: Callable[..., Any] = ThreadPoolExecutor.submit


@compat.never_compiled
@functools.wraps(_start)
def _start_in_place(thread: threading.Thread) -> None:
    caller = sys._getframe(1)
    # An executor's threads go on to serve other tasks.
    is_executors = caller.f_globals.get("__name__") == ThreadPoolExecutor.__module__
    if not is_executors and (run := _handed_over(thread.run, caller)) != thread.run:
        vars(thread)["run"] = lambda: (vars(thread).pop("run"), run())
    _start(thread)


@compat.never_compiled
@functools.wraps(_submit)
def _submit_in_place(executor: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _submit(executor, _handed_over(work, sys._getframe(1)), *args, **kwargs)


threading.Thread.start = _start_in_place  # type: ignore[method-assign, assignment]
ThreadPoolExecutor.submit = _submit_in_place  # type: ignore[method-assign, assignment]


def of_other_functions(key: Hashable) -> list[Notes]:
    """The notes with this key of the `Function`s that the running backward pass comes to."""
    if (task := compat.graph_task()) == -1:
        return []
    owners = (reference() for reference in _functions.valuerefs())
    found = [
        _notes_of(owner)
        for owner in owners
        if owner is not None and _notes_of(owner).calls(key) and compat.is_in_this_backward(owner)
    ]
    for notes in found:
        notes.enter([task])
    return found


def unseen_with(layer: Any) -> Seen | None:
    """The norms of some `Function` without a context that has called this layer, or None."""
    return next((seen for seen in [*_unseen.values()] if layer in seen), None)
