"""Checks the first result of newly built kernels, on a few channels.

A compiler or a driver that bnorm has never met may build a kernel wrongly, and nothing else would
tell. The CPU's kernels give the expected result, since they take every plan, also half a pass, and
round `z` in the same way, so that both land on the same side of an activation's kink.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton
from torch import Tensor

from bnorm import backends
from bnorm.core import dtypes
from bnorm.core.dtypes import Array
from bnorm.core.formulas import Statistics
from bnorm.core.layout import Axis, Layout, classify, dense_strides, pieces
from bnorm.core.plan import (
    GATE_BITS_IN_A_BYTE,
    OPERANDS,
    RUNNING,
    SUMMED_GRADIENTS,
    TENSORS,
    Host,
    Plan,
    gate_bytes,
)

# Eight neighbours cover every lane of a vector. Fewer are taken if they hold more values than this.
MOST_CHANNELS = 8
MOST_VALUES = 1 << 22
# A value may be off by this share of its result's typical size, which is 100 times the error bound.
TOLERANCE = 1e-3
# Where a result cancels, rounding leaves up to this share of the inputs' size.
CANCELLATION = 2e-5
# One value in so many may differ, since rounding can move it across a jump of the activation.
VALUES_FOR_AN_OUTLIER = 10_000
# Products of larger inputs may overflow on one device and not on the other.
LARGEST_INPUT = 1e15


class _Sample:
    """The last few channels of a plan, and the same plan for dense copies of them on the host."""

    def __init__(self, plan: Plan) -> None:
        self._layout = layout = plan.layout
        runs, groups, rows = layout.runs, layout.groups, [*layout.rows]
        if runs is not None:
            (_, run_strides), *_ = groups
            groups = groups[1:]
            if runs.longest > 1:
                rows[0] = rows[0]._replace(size=rows[0].size // runs.longest)
            rows.insert(0, Axis(layout.shape[0], tuple(s // runs.length for s in run_strides)))
        self.values = math.prod(axis.size for axis in rows) * layout.inner
        count = min(max(MOST_VALUES // self.values, 1), MOST_CHANNELS, layout.span.size)
        self._channels = torch.arange(-count, 0, device="cpu") + layout.channels_of_a_run
        steps = [int(not layout.is_per_row(name)) for name in layout.operands]
        self._axes = [*rows, layout.span._replace(size=count), Axis(layout.inner, tuple(steps))]
        self._skipped = [Axis(a.size - 1, a.strides) for a in groups]
        self._skipped.append(layout.span._replace(size=layout.span.size - count))

        self.shape = tuple(axis.size for axis in self._axes)
        order = tuple(range(len(self.shape)))
        strides = dict.fromkeys(layout.operands, dense_strides(self.shape, order))
        self.plan = replace(
            plan,
            layout=classify(self.shape, (len(rows),), order, strides, runs),
            dtypes={name: dtype for name, dtype in plan.dtypes.items() if name != "counter"},
            is_in_place=False,
        )

    def _elements(self, name: str, t: Tensor) -> Tensor:
        """Gathers in pieces, so that the offsets take little of the GPU's memory."""
        operand, bits = self._layout.operands.index(name), GATE_BITS_IN_A_BYTE["triton"]
        memory = t.as_strided((t.untyped_storage().nbytes() // t.itemsize,), (1,), 0)
        first = sum(size * strides[operand] for size, strides in self._skipped)
        gathered = torch.empty(self.shape, dtype=t.dtype, device="cpu")
        for piece in pieces(self.shape, MOST_VALUES):
            offsets = torch.full((), first, device=t.device)
            for part, (_, strides) in zip(piece, self._axes, strict=True):
                along = torch.arange(part.start, part.stop, device=t.device) * strides[operand]
                offsets = offsets[..., None] + along
            if name == "gate":
                gathered[piece] = memory[offsets // bits + t.storage_offset()] >> offsets % bits & 1
            else:
                gathered[piece] = memory[offsets + t.storage_offset()]
        return gathered

    def take(self, name: str, t: Tensor) -> Array:
        """The sample's part of an operand. A gate gives a byte for each bit."""
        if name in TENSORS:
            part = self._elements(name, t)
        else:
            vectors = t.as_strided((t.numel(),), (1,)).view(-1, self._layout.channels_of_a_run)
            part = vectors.cpu()[:, self._channels]
        if part.dtype == torch.bfloat16:
            return part.view(torch.int16).numpy().view(dtypes.array_bfloat16())
        return part.numpy()

    def run(self, operands: dict[str, Any]) -> dict[str, Any]:
        """The operands as the CPU's kernels leave them."""
        left = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in operands.items()}
        size = math.prod(self.shape)
        if "gate" in self.plan.dtypes:
            packed = np.packbits(left["gate"], bitorder="little")
            left["gate"] = np.pad(packed, (0, gate_bytes(size, "cpu") - packed.size))
        backends.bind(self.plan, "cpu", Host(1))(*left.values())
        if "gate" in self.plan.dtypes:
            bits = np.unpackbits(left["gate"], count=size, bitorder="little")
            left["gate"] = bits.reshape(self.shape)
        return left


def _updated(plan: Plan) -> list[str]:
    """The operands that outlive the pass, and that it may change."""
    is_updating = plan.step == "forward" and plan.mode != "given" and not plan.options.paused
    return [*[*RUNNING] * is_updating, "counter", *SUMMED_GRADIENTS]


def _results(plan: Plan) -> list[str]:
    if plan.step == "moments" or plan.part == "reduce":
        return ["moments", "sums", *SUMMED_GRADIENTS]
    if plan.step == "forward":
        return ["y", "z", "gate", "statistics", *RUNNING]
    return ["dx", "dresidual", *(SUMMED_GRADIENTS if plan.part == "whole" else ())]


def _thinned(array: Array) -> Array:
    """Values from all over the array, as float64. An odd step meets every lane of a vector."""
    return array.reshape(-1)[:: array.size // MOST_VALUES | 1].astype(np.float64)


def _largest(*arrays: Array | None) -> float:
    sizes = (np.abs(_thinned(array)) for array in arrays if array is not None)
    return max(float(size.max(initial=0, where=np.isfinite(size))) for size in sizes)


def _size_of_the_inputs(plan: Plan, given: dict[str, Any]) -> float:
    """How large the terms of a tensor's value can be, of which rounding leaves a share."""
    if plan.step != "backward":
        return _largest(*map(given.get, ("x", "residual", "weight", "bias")))
    fields = given["statistics"].reshape(-1, plan.layout.channels)
    used = Statistics(*fields[: len(Statistics._fields)])
    return _largest(given["dy"]) * max(_largest(used.weight * used.inv_std), 1)


def _agree(actual: Array, expected: Array, floor: float) -> bool:
    if expected.dtype == np.uint8:
        differs = actual != expected
    else:
        limits = ml_dtypes.finfo(expected.dtype)  # type: ignore[no-untyped-call]
        actual, expected = (
            _thinned(a).clip(float(limits.min), float(limits.max)) for a in (actual, expected)
        )
        size = np.abs(expected)
        is_usual = size < min(float(limits.max), LARGEST_INPUT**2)
        allowed = TOLERANCE * size.sum(where=is_usual) / max(is_usual.sum(), 1) + floor
        allowed += (TOLERANCE + 2 * float(limits.eps)) * size + float(limits.tiny)
        differs = is_usual & ~(np.abs(actual - expected) <= allowed)
    return bool(differs.sum() <= differs.size // VALUES_FOR_AN_OUTLIER)


def run(plan: Plan, layout: Layout, launch: Callable[..., None], operands: Sequence[Any]) -> bool:
    """Runs the pass, or raises `Miscompiled` before any vector has changed.

    Returns whether the result was one that could show a fault: finite, and not all zeros.
    """
    plan = replace(plan, layout=layout)
    named, sample = dict(zip(OPERANDS[plan.step], operands, strict=False)), _Sample(plan)
    tensors = {name: t for name, t in named.items() if isinstance(t, Tensor)}
    with torch.inference_mode(), np.errstate(all="ignore"):
        copies = {name: tensors[name].clone() for name in _updated(plan) if name in tensors}
        given = named | {"counter": None} if "counter" in named else named.copy()
        for name, t in tensors.items():
            if name != "counter":
                given[name] = float(t) if name == "momentum" else sample.take(name, t)
        launch(*(named | copies).values())

        expected, scale = sample.run(given), _size_of_the_inputs(sample.plan, given)
        results = [*filter(tensors.__contains__, _results(plan))]
        is_in_range = max(scale, _largest(given["x"])) < LARGEST_INPUT
        for name in results if is_in_range else ():
            terms = sample.values if plan.step == "backward" and name not in TENSORS else 1
            actual = sample.take(name, copies.get(name, tensors[name]))
            if not _agree(actual, expected[name], CANCELLATION * scale * terms):
                raise backends.Miscompiled(
                    f"a kernel that Triton {triton.__version__} has built gave a wrong {name} in "
                    f"its first {plan.step} pass"
                )
        for name, copy in copies.items():
            tensors[name].data.copy_(copy)
    first = _thinned(expected[results[0]]) if results else np.ones(1)
    return is_in_range and bool(first.any() and np.isfinite(first).all())
