"""From tensors to a plan and its operands."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnorm import backends
from bnorm.backends.cpu.program import CpuProgram
from bnorm.core import checks, dtypes, system
from bnorm.core.formulas import Moments, Statistics, Sums
from bnorm.core.layout import classify, dense_strides, extent, follows
from bnorm.core.plan import OPERANDS, SCALARS, TENSORS, Part, Plan, Program, Step
from bnorm.torch import collectives, context, devices, threads
from bnorm.torch.options import Options

# From two huge pages on, at least one lies whole within the tensor.
HUGE_PAGES_FROM_BYTES = 4 << 20

_DTYPES = {
    torch.bool: dtypes.BOOL,
    torch.float16: dtypes.FLOAT16,
    torch.bfloat16: dtypes.BFLOAT16,
    torch.float32: dtypes.FLOAT32,
    torch.float64: dtypes.FLOAT64,
}

_ARGUMENT_NAMES = {"x": "input", **{name: f"running_{name}" for name in ("mean", "var", "count")}}

Like = tuple[tuple[int, ...], torch.dtype]


def allocator(
    like: Like, device: torch.device, order: tuple[int, ...] | None = None
) -> Callable[[], Tensor]:
    shape, dtype = like
    strides = dense_strides(shape, order or tuple(range(len(shape))))
    size = math.prod(shape) * dtype.itemsize
    empty = context.allocator(shape, strides, dtype, device)

    def with_huge_pages() -> Tensor:
        tensor = empty()
        system.advise_huge_pages(tensor.data_ptr(), size)
        return tensor

    return with_huge_pages if size >= HUGE_PAGES_FROM_BYTES and device.type == "cpu" else empty


def _as_is(tensor: Tensor) -> Any:
    return tensor


def _as_array(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(dtypes.array_bfloat16())
    return tensor.detach().numpy()


def _check_shapes(
    inputs: dict[str, Any],
    results: dict[str, Like | None],
    shape: tuple[int, ...],
    axes: tuple[int, ...],
) -> None:
    """Hooks on saved tensors, and callers of the operators, can hand back anything."""
    shapes = {name: tuple(t.shape) for name, t in inputs.items() if t is not None}
    shapes |= {name: like[0] for name, like in results.items() if like}
    if "statistics" in shapes:
        expected = len(Statistics._fields), math.prod(shape[a] for a in axes)
        checks.same_shape("statistics", shapes["statistics"], "the forward pass's", expected)
    checks.broadcast_shape("mask", shapes.pop("mask", ()), shape)
    for name in shapes.keys() & TENSORS:
        checks.same_shape(name, shapes[name], "x", shape)


class Call:
    """A step on tensors of certain shapes, strides and dtypes."""

    def __init__(
        self,
        step: Step,
        inputs: dict[str, Any],
        results: dict[str, Like | None],
        order: tuple[int, ...],
        options: Options,
        part: Part = "whole",
    ) -> None:
        shape = tuple(inputs["x"].shape)
        axes = checks.channel_axes(options.axis, shape)
        _check_shapes(inputs, results, shape, axes)
        updates = step == "forward" and options.training and inputs.get("mean") is not None
        device = inputs["x"].device
        backend = devices.serving(device, options.backend)
        if any(t is not None and str(t.device) != str(device) for t in inputs.values()):
            raise RuntimeError(f"expected all tensors to be on the same device as x, {device}")
        self.order = order
        self._extents = [
            (position, name, extent(t.shape, t.stride()), t.element_size())
            for position, (name, t) in enumerate(inputs.items())
            if isinstance(t, Tensor) and t.numel()
        ]
        self._takes_tensors = backend == "triton"
        self._allocators: list[Any] = [
            like and allocator(like, device, order if name in TENSORS else None)
            for name, like in results.items()
        ]
        if (statistics := results.get("statistics")) and not self._takes_tensors:
            # Only kernels read the statistics, and a NumPy array is made in a fifth of the time.
            self._allocators[-1] = functools.partial(np.empty, statistics[0])
        self._copies: list[tuple[int, Callable[[], Tensor], bool]] = []

        kinds = {name: like[1] for name, like in results.items() if like}
        strides = {name: dense_strides(shape, order) for name in kinds if name in TENSORS}
        for position, (name, t) in enumerate(inputs.items()):
            if t is None or name == "statistics":
                continue
            kinds[name] = t.dtype
            if name in TENSORS:
                own = t[(None,) * (len(shape) - t.dim())]
                size, steps = tuple(own.shape), own.stride()
                if not follows(size, steps, order):
                    steps = dense_strides(size, order)
                    self._copies.append(
                        (position, allocator((size, t.dtype), device, order), False)
                    )
                strides[name] = tuple(s * (n > 1) for n, s in zip(size, steps, strict=True))
            elif not t.is_contiguous():
                written = updates and name in ("mean", "var", "count")
                self._copies.append(
                    (position, allocator((tuple(t.shape), t.dtype), device), written)
                )
        kinds.pop("statistics", None)

        activation = options.activation and options.activation.resolved()
        plan = Plan(
            step,
            options.mode,
            classify(shape, axes, order, strides),
            {name: _DTYPES[kind] for name, kind in kinds.items()},
            activation.function if activation else None,
            *checks.update_rule(options.mode, updates, options.unbiased, options.skip_nonfinite),
        )
        self.options, self._exchanged = options, None
        parts = [part]
        needs_ranks = step == "forward" or (options.mode == "batch" and "dx" in kinds)
        if options.ranks > 1 and part == "whole" and needs_ranks:
            parts, fields = ["reduce", "finish"], Moments if step == "forward" else Sums
            like = (len(fields._fields), plan.layout.channels), torch.float64
            self._exchanged = allocator(like, device)
        records = collectives.records(options.ranks)
        self._programs: list[Any] = [
            backends.prepare(replace(plan, part=each, records=records), backend) for each in parts
        ]
        for program in self._programs if self._takes_tensors else ():
            program.load(inputs["x"].get_device())
        self._step = step
        self._on_cpu = backend == "cpu"
        self._convert = (
            Tensor.data_ptr if self._on_cpu else _as_is if self._takes_tensors else _as_array
        )

        # `run` lines up its converted tensors, then all of them as they are, these two, and its
        # scalars. Two getters then do what would be a loop.
        self._fixed = None, activation and activation.constants
        given = inputs | results
        converted = [n for n, t in given.items() if t is not None and n != "statistics"]
        self._converted = itemgetter(*map([*given].index, converted))
        lined_up = [*converted, *(n if n == "statistics" else None for n in given)]
        lined_up += ["absent", "constants", *SCALARS[step]]
        self._operands = itemgetter(
            *(lined_up.index(n if n in lined_up else "absent") for n in OPERANDS[step])
        )

    def momentum(self, given: Any, x: Tensor) -> Any:
        """As `run` takes it. One that is on a GPU stays there, so that the host need not wait."""
        if self._takes_tensors and isinstance(given, Tensor) and given.device == x.device:
            return given.detach().double() if given.numel() == 1 else float(given)
        return float(given)

    def run(self, inputs: tuple[Any, ...], *scalars: Any) -> list[Any]:
        if context.is_profiling():
            with torch.profiler.record_function(f"bnorm::{self._step}"):
                return self._run(inputs, scalars)
        return self._run(inputs, scalars)

    def _run(self, inputs: tuple[Any, ...], scalars: tuple[Any, ...]) -> list[Any]:
        for position, name, elements, itemsize in self._extents:
            t = inputs[position]
            needed, held = (t.storage_offset() + elements) * itemsize, t.untyped_storage().nbytes()
            if held < needed:
                checks.storage(_ARGUMENT_NAMES.get(name, name), needed, held)
        tensors = [*inputs]
        for allocate in self._allocators:
            tensors.append(allocate and allocate())
        for position, allocate, _ in self._copies:
            tensors[position] = allocate().copy_(inputs[position].detach())
        converted = map(self._convert, self._converted(tensors))
        words = self._operands((*converted, *tensors, *self._fixed, *scalars))
        program = self._programs[0]
        if self._exchanged is not None:
            self._run_across_ranks(words, self._exchanged())
        elif self._on_cpu:
            program.run(words, torch.get_num_threads(), threads.executor)
        else:
            program.run(words)
        for position, _, written in self._copies:
            if written:
                inputs[position].detach().copy_(tensors[position])
        return tensors[len(inputs) :]

    def _run_across_ranks(self, words: tuple[Any, ...], own: Tensor) -> None:
        """Running statistics are written only once the collective has succeeded."""

        def run(program: Program, exchanged: Tensor) -> None:
            if isinstance(program, CpuProgram):
                operands = [*words[:-1], exchanged.data_ptr()]
                program.run(operands, torch.get_num_threads(), threads.executor)
            else:
                program.run([*words[:-1], exchanged])

        (reduce, finish), group = self._programs, self.options.group
        run(reduce, own)
        if self._step == "forward":
            run(finish, collectives.exchange(own, group, self.options.ranks))
        else:
            run(finish, collectives.add_up(own, group))
