"""What PyTorch's profiler shows of one step: its memory, its operators and their times."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.autograd import profiler

from bnorm.torch import compat
from bnorm.torch.dispatch.gating import WITH_ADD

_PYTORCHS_FORWARD_NORM = "aten::batch_norm"
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"
_BACKWARD_NODE = "autograd::engine::evaluate_function: "
# On a busy machine, one pause within one operator can outweigh the rest of a step.
_PROFILED_STEPS = 3


class Profile(NamedTuple):
    kernel_calls: int
    """How many forward calls of a norm ran on bnorm's kernels."""
    pytorch_calls: int
    """How many forward calls of a norm ran on PyTorch's batch norm."""
    calls: Counter[str]
    """How often each outermost operator ran, by its name and its first operand's shape."""
    microseconds: Counter[str]
    """How long those operators took, by the same keys."""


@contextmanager
def _recording(**settings: Any) -> Iterator[Any]:
    """Profile the block without log lines.

    Unless it is told otherwise at its first use, the profiler logs each start and stop.
    """
    with ExitStack() as stack:
        if _LOG_LEVEL not in os.environ:
            os.environ[_LOG_LEVEL] = _SILENT
            stack.callback(os.environ.pop, _LOG_LEVEL)
        yield stack.enter_context(profiler.profile(**settings))


def peak_bytes(step: Callable[[], object]) -> int:
    """Run the step, and return the most memory that the tensors it makes hold at one time."""
    with _recording(profile_memory=True) as recorded:
        step()
    return max(itertools.accumulate(compat.allocations(recorded), initial=0))


def _outermost(events: list[Any]) -> list[Any]:
    """Return the outermost operators and backward nodes, looking into a user's own ranges."""
    found = []
    for event in events:
        if event.name.startswith(_BACKWARD_NODE):
            found += event.cpu_children
        else:
            found += _outermost(event.cpu_children) if event.is_user_annotation else [event]
    return found


def norms_in(name: str) -> int:
    """How many norms a forward call of bnorm's stands for. A region's name lists its steps."""
    if not (name.startswith("bnorm::") and name.endswith("forward")):
        return 0
    return 1 if name == "bnorm::forward" else name.removeprefix("bnorm::").split("_").count("norm")


def _profile_once(step: Callable[[], object], on_gpu: bool) -> Profile:
    device = "cuda" if on_gpu else None
    with _recording(record_shapes=True, use_device=device) as recorded:
        step()
    events = [event for event in recorded.function_events if event.device_type.name == "CPU"]
    names = Counter(event.name for event in events)
    on_kernels = sum(calls * norms_in(name) for name, calls in names.items()) - names[WITH_ADD]
    found = Profile(on_kernels, names[_PYTORCHS_FORWARD_NORM], Counter(), Counter())
    for event in _outermost([event for event in events if event.cpu_parent is None]):
        key = f"{event.name} {event.input_shapes[:1]}"
        found.calls[key] += 1
        found.microseconds[key] += event.device_time_total if on_gpu else event.cpu_time_total
    return found


def profile(prepare: Callable[[], Callable[[], object]], on_gpu: bool) -> Profile:
    """Profile several steps that `prepare` gives, and keep each operator's shortest time."""
    first, *others = (_profile_once(prepare(), on_gpu) for _ in range(_PROFILED_STEPS))
    for other in others:
        for key in first.microseconds.keys() & other.microseconds.keys():
            first.microseconds[key] = min(first.microseconds[key], other.microseconds[key])
    return first


def share_of_norms(before: Profile, after: Profile) -> float:
    """Return the share of operator time in `before` that norms and what is fused with them take.

    An operator counts as fused to the extent that `after` has fewer calls of it.
    """

    def part(key: str) -> float:
        is_norm = re.search("batchnorm|instancenorm", key.lower().replace("_", ""))
        return 1 if is_norm else max(0, 1 - after.calls[key] / before.calls[key])

    total = before.microseconds.total()
    return sum(part(key) * time for key, time in before.microseconds.items()) / (total or 1)
