"""Following a checkpointed function into the threads that it starts, and the jobs that it submits.

PyTorch tells only the function's own thread of a checkpoint, and nothing tells a worker from a
thread that trains by itself. So importing this module wraps `Thread.start` and
`ThreadPoolExecutor.submit`. Outside a checkpoint the wrappers change nothing.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

from torch.compiler import is_dynamo_compiling

from bnorm.torch import compat, replays

_start: Any = Thread.start
_submit: Any = ThreadPoolExecutor.submit


def _handover(work: Any) -> replays.Handover | None:
    """The place of work that this thread is giving away, or None outside any checkpoint."""
    if is_dynamo_compiling() or (place := replays.locate()) is replays.NOWHERE:
        return None
    return replays.Handover(place, ("work", getattr(work, "__qualname__", type(work).__name__)))


@functools.wraps(_start)
@compat.never_compiled
def start(self: Any) -> None:
    target = getattr(self, "_target", None) or self
    # An executor's threads outlast the job for which they were started.
    is_of_executor = getattr(target, "__module__", None) == ThreadPoolExecutor.__module__
    if not is_of_executor and (handover := _handover(target)):
        work = self.run

        def run() -> None:
            del self.run
            handover.run(work)

        self.run = run
    _start(self)


@functools.wraps(_submit)
@compat.never_compiled
def submit(self: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if handover := _handover(fn):
        fn = functools.partial(handover.run, fn)
    return _submit(self, fn, *args, **kwargs)


Thread.start, ThreadPoolExecutor.submit = start, submit  # type: ignore[method-assign, assignment]
