"""How a norm that is run again during backward finds the running statistics of its first run.

With `renorm`, `on_single` or `online` its result depends on them, and they have been updated since.
So each checkpoint keeps copies for its calls, in their order, and each compiled graph for its
buffers.
"""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnorm.core.options import Options
from bnorm.torch import compat, context
from bnorm.torch.options import MEAN, VAR, WEIGHT, Settings


class _FirstRun(NamedTuple):
    mean: Tensor
    var: Tensor
    options: Options


@dataclass
class _FirstRuns:
    """What each norm in one checkpoint saw in its first run, in the order of the calls."""

    first_runs: list[_FirstRun] = field(default_factory=list)
    backward_pass: int = -1
    repeated: int = 0
    """How many of those calls `backward_pass` has run again so far."""

    def next(self) -> _FirstRun | None:
        if self.backward_pass != compat.graph_task():
            self.backward_pass, self.repeated = compat.graph_task(), 0
        self.repeated += 1
        return self.first_runs[self.repeated - 1] if self.repeated <= len(self.first_runs) else None


# Each key is an object that autograd keeps for as long as it can run a checkpoint again.
_in_checkpoints: weakref.WeakKeyDictionary[Any, _FirstRuns] = weakref.WeakKeyDictionary()
# The keys are the context of a compiled graph, and then the address of a running mean.
_in_graphs: weakref.WeakKeyDictionary[Any, dict[int, tuple[Tensor, list[Any]]]] = (
    weakref.WeakKeyDictionary()
)


def copies(*vectors: Tensor | None) -> list[Any]:
    """Clone the vectors, unseen by dispatch modes.

    Selective checkpointing wants the same operators in both runs, and so must not see these.
    """
    is_watched = compat.has_dispatch_modes() and not context.is_recording()
    hiding = compat.without_dispatch_modes if is_watched else None
    with (hiding or nullcontext)():
        return [t if t is None else t.clone() for t in vectors]


def _remember(tensors: tuple[Any, ...], settings: Settings) -> None:
    """Give every checkpoint around this call a copy of the running statistics that it reads."""
    checkpoints = [
        hook for _, hook in compat.all_saved_tensors_hooks() if compat.is_checkpoint_hook(hook)
    ]
    checkpoints += () if torch.is_grad_enabled() else compat.running_functions()
    if checkpoints:
        mean, var = copies(tensors[MEAN], tensors[VAR])
        for checkpoint in checkpoints:
            first_run = _FirstRun(mean, var, settings.options)
            _in_checkpoints.setdefault(checkpoint, _FirstRuns()).first_runs.append(first_run)


def as_in_first_run(
    tensors: tuple[Any, ...], settings: Settings
) -> tuple[tuple[Any, ...], Settings]:
    """The tensors and settings to use, which in a recomputation are those of the first run.

    Every call outside a graph comes here if its settings have `needs_first_run`, so that a first
    run is remembered too.
    """
    if context.is_recomputing():
        checkpoint = compat.running_again([*_in_checkpoints]) if compat.NUMBERS_NODES else None
        if (first := None if checkpoint is None else _in_checkpoints[checkpoint].next()) is None:
            raise RuntimeError(
                f"a norm with {settings.options.option_reading_statistics} runs inside a backward "
                "pass, and cannot find the running statistics of its first run; checkpoint it with "
                "torch.utils.checkpoint, or with a Function whose forward takes ctx"
            )
        tensors = *tensors[:MEAN], first.mean, first.var, *tensors[WEIGHT:]
        settings = settings._replace(options=first.options._replace(paused=True))
    _remember(tensors, settings)
    return tensors, settings


def may_be_checkpointed() -> bool:
    """A quick test of whether a call outside any backward pass may be inside a checkpoint."""
    return not torch.is_grad_enabled() or compat.saved_tensors_hooks() is not None


def in_compiled_code(running: list[Any], settings: Settings) -> list[Any]:
    """The running statistics that the custom operator should read in the place of `running`.

    A compiled backward pass may run the operator again, with buffers that have changed since.
    """
    address = running[0].data_ptr()
    if not context.is_recomputing():
        for function in compat.running_functions()[:1]:
            # Holding the original keeps its address from being used for anything else.
            _in_graphs.setdefault(function, {})[address] = running[0], copies(*running)
        return running
    if settings.options.renorm and not settings.options.paused and compat.running_functions():
        raise RuntimeError(
            "a compiled norm with renorm is checkpointed from outside, and cannot find its running "
            "statistics again; compile the code that calls checkpoint"
        )
    function = compat.running_again([*_in_graphs]) if compat.NUMBERS_NODES else None
    first = None if function is None else _in_graphs[function].get(address)
    return running if first is None else first[1]
