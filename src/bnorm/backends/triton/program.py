"""A plan made ready to launch on one device's tensors."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bnorm.backends.triton import availability
from bnorm.backends.triton.kernel import is_interpreted
from bnorm.backends.triton.stages import Stages
from bnorm.core.dtypes import FLOAT64
from bnorm.core.layout import extent
from bnorm.core.plan import OPERANDS, Plan

_WRITTEN = ("y", "z", "dx", "dresidual")
_Launches = list[tuple[Callable[..., None], Callable[[list[Any]], Any]]]

# A CUDA graph points into the code that it has captured, for as long as it likes.
_captured: set[Callable[..., None]] = set()


def _realigned(t: Tensor) -> Tensor:
    """A copy with the same strides."""
    memory = t.detach().as_strided((extent(t.shape, t.stride()),), (1,))
    return memory.clone().as_strided(t.shape, t.stride())


class TritonProgram:
    """Its operands are tensors, but for the activation's constants. `momentum` may be one too."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.stages = stages = Stages(plan)
        operands = OPERANDS[plan.step]
        constants = range(plan.activation.constants if plan.activation else 0)
        self._names = [*operands, "scratch", "momentum_on_device", "momentum_is_on_device"]
        self._blank: list[Any] = [None] * len(operands) + [None, None, 0]
        for i, launch in enumerate(stages.launches):
            self._names += [f"{name} {i}" for name in launch.sizes]
            self._blank += launch.sizes.values()
        self._names += [f"constant{i}" for i in constants]
        self._real = torch.float64 if plan.dtypes["x"] == FLOAT64 else torch.float32
        self._slots = {name: slot for slot, name in enumerate(self._names)}
        aligned = {
            (self._slots[name], kernel.signature.alignment(name))
            for kernel, _, _ in stages.launches
            for name, _ in kernel.signature.dtypes
        }
        # Of two alignments of one operand the larger comes later.
        self._aligned = [(slot, size) for slot, size in dict(sorted(aligned)).items() if size]
        self._launches: dict[int, _Launches] = {}

    def load(self, device: int) -> _Launches:
        """Compiles every kernel, so that a failure comes before the first of them writes."""
        launches: _Launches = []
        for i, (kernel, programs, sizes) in enumerate(self.stages.launches):
            code = kernel.load(device)
            names = (f"{name} {i}" if name in sizes else name for name in code.arguments)
            pick = itemgetter(*(self._slots[name] for name in names))
            with availability.building(device):
                launches.append((code.launcher(programs), pick))
        self._launches[device] = launches
        return launches

    def run(self, operands: list[Any]) -> None:
        """On the current stream of x's device. The host never waits."""
        x, slots = operands[0], self._slots
        device = x.get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(operands)

        values = self._blank.copy()
        values[: len(operands)] = operands
        if self.stages.scratch:
            values[slots["scratch"]] = x.new_empty(self.stages.scratch, dtype=self._real)
        if self._plan.activation and self._plan.activation.constants:
            values += operands[slots["constants"]].tolist()
        if self._plan.step == "forward":
            momentum = slots["momentum"]
            values[slots["momentum_on_device"]] = operands[slots["statistics"]]
            if isinstance(operands[momentum], Tensor):
                values[slots["momentum_on_device"]], values[momentum] = operands[momentum], 0.0
                values[slots["momentum_is_on_device"]] = 1
        # Narrower accesses would share out the lanes differently, and so change the order of sums.
        moved = [slot for slot, size in self._aligned if values[slot].data_ptr() % size]
        for slot in moved:
            values[slot] = _realigned(values[slot])

        launches = self._launches.get(device) or self.load(device)
        for launch, pick in launches:
            launch(*pick(values))
        if device >= 0 and torch.cuda.is_current_stream_capturing():
            _captured.update(launch for launch, _ in launches)
        for slot in moved:
            if self._names[slot] in _WRITTEN:
                operands[slot].detach().copy_(values[slot])
        return None

    def describe(self) -> dict[str, str]:
        tiles, form = self.stages.tiles, self.stages.tiles.form
        access = form.vector * self._plan.dtypes["x"].itemsize
        where = "in Triton's interpreter" if is_interpreted() else "in Triton"
        return {
            "kernel": f"{form.family} {where}, blocks of {form.block[0]} x {form.block[1]} on "
            f"{form.warps} warps, {access}-byte accesses, {64 if form.wide else 32}-bit offsets",
            "stages": " -> ".join(launch.kernel.name for launch in self.stages.launches),
            "tiles": f"{tiles.slabs} x {tiles.parts} (slabs x parts), "
            f"each of up to {tiles.run} blocks",
            "scratch": f"{self.stages.scratch * self._real.itemsize} bytes",
        }
