"""Turning core's decision into a call that runs on tensors, and remembering such calls."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.cuda import current_device

from bnorm import backends
from bnorm.backends.kinds import Kinds
from bnorm.core import dtypes, sizes
from bnorm.core.call import ArraySpec, Decision
from bnorm.core.formulas import Moments, Sums
from bnorm.core.plan import LENT_FROM_BYTES, OPERANDS, Host, Part, Plan, Runner
from bnorm.torch import compat
from bnorm.torch.dispatch import collectives, facts, gates, memory, threads
from bnorm.torch.options import Act, Settings
from bnorm.utilities import cache

T = TypeVar("T")

DTYPES = {
    torch.bool: dtypes.BOOL,
    torch.float16: dtypes.FLOAT16,
    torch.bfloat16: dtypes.BFLOAT16,
    torch.float32: dtypes.FLOAT32,
    torch.float64: dtypes.FLOAT64,
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_FIXED = "absent", "constants"


def function_of(activation: Act | None) -> Any:
    return activation and activation.resolved().function


def constants_of(activation: Act | None) -> Any:
    return activation and activation.resolved().constants


def allocator(spec: ArraySpec, device: torch.device) -> Callable[[], Tensor]:
    """A function that makes such a tensor. A GPU has to be the current one when it is called."""
    shape, strides, dtype = spec.shape, spec.strides, _TORCH_DTYPES[spec.dtype]
    if device.type != "cpu":
        return sizes.later(functools.partial, compat.empty_on_gpu, shape, strides, dtype)
    size = functools.reduce(operator.mul, shape, dtype.itemsize)
    on_cpu = memory.result if size >= LENT_FROM_BYTES else compat.empty_on_cpu
    return sizes.later(functools.partial, on_cpu, shape, strides, dtype)


def host_on(device: torch.device, allowed_threads: int = 1) -> Host:
    """What PyTorch lends to the kernels for tensors on that device."""

    def vectors(length: int, dtype: dtypes.DType) -> Callable[[], Tensor]:
        return allocator(ArraySpec((length,), (1,), dtype), device)

    index = -1 if device.index is None else device.index
    return Host(allowed_threads, threads.executor, index, vectors)


def _as_array(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if operand.dtype == torch.bfloat16:
        return operand.detach().view(torch.int16).numpy().view(dtypes.array_bfloat16())
    return operand.detach().numpy()


def _on_arrays(runner: Runner, *operands: Any) -> None:
    runner(*map(_as_array, operands))


def _with_copies(
    runner: Runner, copies: list[tuple[int, Callable[[], Tensor], bool]], *operands: Any
) -> None:
    """Run on copies of the operands that the kernels cannot take, and copy updates back."""
    staged = [*operands]
    for slot, allocate, _ in copies:
        staged[slot] = stand_in = allocate()
        stand_in.copy_(operands[slot].detach().reshape(stand_in.shape))
    runner(*staged)
    for slot, _, is_written in copies:
        if is_written:
            operands[slot].detach().copy_(staged[slot].view(operands[slot].shape))


def _across_ranks(
    reduce: Runner,
    finish: Runner,
    allocate: Callable[[], Tensor],
    join: Callable[[Tensor], Tensor],
    *operands: Any,
) -> None:
    """Reduce this rank's batch, `join` the result with the other ranks', and finish the pass.

    Running statistics are written only once the collective has succeeded.
    """
    own = allocate()
    reduce(*operands[:-1], own)
    finish(*operands[:-1], join(own))


def picker(lined_up: Sequence[str], wanted: Sequence[str]) -> Callable[[Any], Any]:
    """A function that picks the `wanted` values from a tuple whose entries `lined_up` names.

    A name that is not in `lined_up` gets the entry that is called "absent".
    """
    return operator.itemgetter(*(lined_up.index(n if n in lined_up else "absent") for n in wanted))


class TensorCall(NamedTuple):
    """A plan's step, ready to run on tensors of certain shapes, strides and dtypes."""

    runner: Runner
    allocators: tuple[Callable[[], Any], ...]
    pick: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    """Puts the inputs, results, `fixed` values and scalars in the order of the plan's operands."""
    fixed: tuple[Any, ...]
    name: str
    gpu: int | None = None

    def run(self, inputs: tuple[Any, ...], *scalars: Any) -> list[Any]:
        runner, allocators, pick, fixed, name, gpu = self
        if gpu is not None and gpu != current_device():
            with torch.cuda.device(gpu):
                return self.run(inputs, *scalars)
        results = [*map(operator.call, allocators)]
        operands = pick((*inputs, *results, *fixed, *scalars))
        if compat.may_be_profiling():
            with torch.profiler.record_function(name):
                runner(*operands)
        else:
            runner(*operands)
        return results

    def in_place(self, inputs: Sequence[str], decision: Decision) -> "TensorCall":
        """A variant of this CPU forward call that writes y over x, and discards the statistics."""
        wanted = ["x" if name == "y" else name for name in OPERANDS["forward"]]
        statistics = decision.results["statistics"]
        size = math.prod(statistics.shape) * statistics.dtype.itemsize
        return self._replace(
            allocators=(sizes.later(functools.partial, bytearray, size),),
            pick=picker([*inputs, "statistics", *_FIXED, *decision.plan.scalars], wanted),
        )


class Placement(NamedTuple):
    """The device, back end and number of threads with which a call runs."""

    device: torch.device
    backend: str
    threads: int

    @property
    def can(self) -> backends.Abilities:
        return backends.ABILITIES[self.backend]

    def _runner(self, plan: Plan, settings: Settings, part: Part) -> Runner:
        host = host_on(self.device, self.threads)

        def bound(part: Part) -> Runner:
            records = collectives.records(settings.ranks)
            return backends.bind(replace(plan, part=part, records=records), self.backend, host)

        is_forward = plan.step == "forward"
        needs_ranks = is_forward or (plan.mode == "batch" and "dx" in plan.dtypes)
        if settings.ranks == 1 or part != "whole" or not needs_ranks:
            return bound(part)
        fields = len((Moments if is_forward else Sums)._fields)
        allocate = allocator(
            ArraySpec.dense((fields, plan.layout.channels), dtypes.FLOAT64), self.device
        )
        join = functools.partial(collectives.add_up, group=settings.group)
        if is_forward:
            join = functools.partial(
                collectives.exchange, group=settings.group, ranks=settings.ranks
            )
        halves = bound("reduce"), bound("finish")
        return sizes.later(functools.partial, _across_ranks, *halves, allocate, join)

    def _result_allocator(self, name: str, spec: ArraySpec | None) -> Callable[[], Any]:
        if spec is None:
            return NoneType
        if name == "gate":
            return gates.allocator(spec.shape, self.device, self.backend)
        if name == "statistics" and not self.can.is_for_gpus:
            # Only kernels read the statistics, and a NumPy array is made in a fifth of the time.
            return sizes.later(functools.partial, np.empty, spec.shape)
        return allocator(spec, self.device)

    def call(
        self,
        decision: Decision,
        inputs: Sequence[str],
        results: Sequence[str],
        settings: Settings,
        part: Part = "whole",
    ) -> TensorCall:
        """Build the call. `inputs` and `results` name all that `run` takes and gives, even None."""
        plan, names = decision.plan, OPERANDS[decision.plan.step]
        runner = self._runner(plan, settings, part)
        if not self.can.is_generated:
            runner = sizes.later(functools.partial, _on_arrays, runner)
        if decision.copies:
            written = (
                ("mean", "var", "count") if plan.mode != "given" and not plan.options.paused else ()
            )
            copies = [
                (names.index(name), allocator(copy.spec, self.device), name in written)
                for name, copy in decision.copies.items()
            ]
            runner = sizes.later(functools.partial, _with_copies, runner, copies)
        allocators = tuple(self._result_allocator(n, decision.results.get(n)) for n in results)
        wanted = ["dy" if name == "dx" and plan.is_in_place else name for name in names]
        scalars = [*replace(plan, part=part).scalars, *plan.dtypes.keys() & {"counter"}]
        pick = picker([*inputs, *results, *_FIXED, *scalars], wanted)
        fixed = None, constants_of(settings.activation)
        return TensorCall(
            runner,
            allocators,
            pick,
            fixed,
            f"bnorm::{plan.step}",
            self.device.index if self.device.type == "cuda" else None,
        )


def specs(named: Mapping[str, facts.TensorSpec | None]) -> dict[str, ArraySpec]:
    return {
        n: ArraySpec(t.shape, t.strides, DTYPES[t.dtype]) for n, t in named.items() if t is not None
    }


class TensorCalls(Generic[T]):
    """A cache of the calls for one use of the kernels, by exact shapes and by kind of call.

    A `key` has all that a decision depends on, beyond what `facts.read` finds in a fixed number of
    arguments.
    """

    def __init__(self, arguments: int) -> None:
        self.known: cache.Cache[tuple[Hashable, bytes | None], T] = cache.of_runners()
        self._kinds: Kinds[T] = Kinds()
        self._kind_bytes = arguments * sizes.WORD

    def fill(self, key: Hashable, found: bytes | None) -> T | None:
        """The call for shapes that are not `known`, derived from an earlier one of its kind.

        `found` comes from `facts.read`. The result is None if no earlier call of the kind fits.
        """
        if found is None:
            return None
        result = self._kinds.fill((key, found[: self._kind_bytes]), found)
        return result and self.known.keep((key, found), result)

    def recall(self, key: Hashable, *arguments: Any) -> T | None:
        """The call for these arguments, or None if it has yet to be decided."""
        found = facts.read(*arguments)
        return self.known.get((key, found)) or self.fill(key, found)

    def decide(
        self, key: Hashable, arguments: Sequence[Any], backend: str, decide: Callable[..., T]
    ) -> T | None:
        """The call for these arguments, from the cache or else from `decide`.

        `decide` gets a `TensorSpec` for each tensor. The result is None if a tensor is not plain.
        """
        facts.renew(backend)
        if (found := facts.read(*arguments)) is None:
            return None
        if result := self.known.get((key, found)) or self.fill(key, found):
            return result
        result = self._kinds.decide(
            (key, found[: self._kind_bytes]),
            found,
            lambda numbers: decide(*facts.with_numbers(arguments, numbers)),
            backend,
        )
        return self.known.keep((key, found), result)

    def clear(self) -> None:
        self.known.clear()
        self._kinds.clear()
