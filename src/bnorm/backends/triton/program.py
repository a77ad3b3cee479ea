"""A plan made ready to launch on one device's tensors."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bnorm.backends.triton import availability
from bnorm.backends.triton.kernel import Code, is_interpreted
from bnorm.backends.triton.stages import Stages
from bnorm.core import sizes
from bnorm.core.dtypes import FLOAT64, compute_dtype
from bnorm.core.layout import extent
from bnorm.core.plan import OPERANDS, Host, Plan, Runner

_WRITTEN = ("y", "z", "dx", "dresidual")
_ADDED = ("scratch", "runs", "momentum_on_device", "momentum_is_on_device")

# A CUDA graph points into the code that it has captured for as long as it lives, so that is kept.
_captured: set[Code] = set()


def _realigned(t: Tensor) -> Tensor:
    """A copy with the same strides, in new memory and so at an aligned address."""
    memory = t.detach().as_strided((extent(t.shape, t.stride()),), (1,))
    return memory.clone().as_strided(t.shape, t.stride())


class _Launches:
    """The kernels of a pass on one device, and where each finds its arguments. It holds no sizes.

    The operands are tensors, but for the activation's constants. `momentum` may be one too.
    """

    def __init__(self, plan: Plan, stages: Stages, device: int) -> None:
        self._device, self._is_forward = device, plan.step == "forward"
        self._real = torch.float64 if plan.dtypes["x"] == FLOAT64 else torch.float32
        self._constants = plan.activation.constants if plan.activation else 0
        self._names = [*OPERANDS[plan.step], *_ADDED]
        self._absent = [None] * len(self._names)
        for i, launch in enumerate(stages.launches):
            self._names += [f"{name} {i}" for name in ("programs", *launch.sizes)]
        self._names += [f"constant{i}" for i in range(self._constants)]
        self._slots = slots = {name: slot for slot, name in enumerate(self._names)}
        aligned = {
            (slots[name], kernel.signature.alignment(name))
            for kernel, _, _ in stages.launches
            for name, _ in kernel.signature.dtypes
        }
        # Of two alignments of one operand the larger comes later.
        self._aligned = [(slot, size) for slot, size in dict(sorted(aligned)).items() if size]
        self._code = [launch.kernel.load(device) for launch in stages.launches]
        self._launches: list[tuple[Callable[..., None], Callable[[list[Any]], Any]]] = []
        for i, (code, launch) in enumerate(zip(self._code, stages.launches, strict=True)):
            names = (f"{name} {i}" if name in launch.sizes else name for name in code.arguments)
            pick = itemgetter(slots[f"programs {i}"], *map(slots.__getitem__, names))
            with availability.building(device):
                self._launches.append((code.launcher(device), pick))

    def run(self, scratch: int, run_records: int, numbers: list[int], *operands: Any) -> None:
        """Launches the kernels on the device's current stream. The host never waits.

        `scratch` and `run_records` are the lengths of the two buffers that it allocates. `numbers`
        holds each launch's number of programs and its sizes.
        """
        device, slots = self._device, self._slots
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(scratch, run_records, numbers, *operands)

        values: list[Any] = [*operands, *self._absent[len(operands) :], *numbers]
        if scratch:
            values[slots["scratch"]] = operands[0].new_empty(scratch, dtype=self._real)
        if run_records:
            values[slots["runs"]] = operands[0].new_empty(run_records, dtype=torch.float64)
        if self._constants:
            values += operands[slots["constants"]].tolist()
        if self._is_forward:
            momentum, first = slots["momentum"], slots["momentum_on_device"]
            if type(operands[momentum]) is float:
                values[first : first + 2] = operands[slots["statistics"]], 0
            else:
                values[first : first + 2], values[momentum] = (operands[momentum], 1), 0.0
        # Narrower accesses would share out the lanes differently, and so change the order of sums.
        moved = [slot for slot, size in self._aligned if values[slot].data_ptr() % size]
        for slot in moved:
            values[slot] = _realigned(values[slot])

        for launch, pick in self._launches:
            launch(*pick(values))
        if device >= 0 and torch.cuda.is_current_stream_capturing():
            _captured.update(self._code)
        for slot in moved:
            if self._names[slot] in _WRITTEN:
                operands[slot].detach().copy_(values[slot])
        return None


class TritonProgram:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.stages = Stages(plan)

    def bind(self, host: Host) -> Runner:
        stages = self.stages
        launches = _Launches(self._plan, stages, host.device)
        numbers = [n for each in stages.launches for n in (each.programs, *each.sizes.values())]
        return sizes.later(
            functools.partial, launches.run, stages.scratch, stages.run_records, numbers
        )

    def describe(self) -> dict[str, str]:
        tiles, form, dtype = self.stages.tiles, self.stages.tiles.form, self._plan.dtypes["x"]
        where = "in Triton's interpreter" if is_interpreted() else "in Triton"
        scratch = self.stages.scratch * compute_dtype(dtype).itemsize
        return {
            "kernel": f"{form.family} {where}, blocks of {form.block[0]} x {form.block[1]} on "
            f"{form.warps} warps, {form.vector * dtype.itemsize}-byte accesses, "
            f"{64 if form.wide else 32}-bit offsets",
            "stages": " -> ".join(launch.kernel.name for launch in self.stages.launches),
            "tiles": f"{tiles.slabs} x {tiles.parts} (slabs x parts), "
            f"each of up to {tiles.run} blocks",
            "scratch": f"{scratch + self.stages.run_records * FLOAT64.itemsize} bytes",
        }
