"""The kernels of a pass on one device, and where each finds its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from bnorm.backends.triton import availability, driver, trial
from bnorm.backends.triton.kernel import is_interpreted
from bnorm.backends.triton.stages import Stages
from bnorm.core.dtypes import FLOAT64
from bnorm.core.layout import Layout, extent
from bnorm.core.plan import OPERANDS, Plan

_WRITTEN = ("y", "z", "dx", "dresidual")
# A pass's values are these, then the activation's constants, and then the plan's operands.
_ADDED = ("scratch", "runs", "momentum_on_host", "momentum_on_device", "momentum_is_on_device")
_MOMENTUM, _STATISTICS = map(OPERANDS["forward"].index, ("momentum", "statistics"))
_NO_MOMENTUM: tuple[Any, ...] = None, None, None
_knobs = triton.knobs.runtime

# A CUDA graph points into the code that it has captured for as long as it lives, so that is kept.
_captured: set["Launches"] = set()


def _realigned(t: Tensor) -> Tensor:
    """A copy with the same strides, in new memory and so at an aligned address."""
    memory = t.detach().as_strided((extent(t.shape, t.stride()),), (1,))
    return memory.clone().as_strided(t.shape, t.stride())


class Launches:
    """It holds no sizes. The operands are tensors, but for the activation's constants and the
    scalars, of which `momentum` may be a tensor too."""

    def __init__(self, plan: Plan, stages: Stages, device: int) -> None:
        self._device, self._is_forward = device, plan.step == "forward"
        self._real = torch.float64 if plan.dtypes["x"] == FLOAT64 else torch.float32
        constants = plan.activation.constants if plan.activation else 0
        self._constants = constants and OPERANDS[plan.step].index("constants")
        self._names = [*_ADDED, *(f"constant{i}" for i in range(constants)), *OPERANDS[plan.step]]
        self._code = [launch.kernel.load(device) for launch in stages.launches]
        self._plan_to_try = None if is_interpreted() else plan
        self._forget_the_plan_if_tried()

        self._places: list[list[int]] = []
        uses: dict[int, driver.Use] = {}
        numbers = 0
        for code, launch in zip(self._code, stages.launches, strict=True):
            places = {name: ~(numbers + i) for i, name in enumerate(["programs", *launch.sizes])}
            numbers += len(places)
            for name, (kind, alignment) in code.arguments.items():
                if name not in places:
                    slot = places[name] = self._names.index(name)
                    use = driver.Use(slot, kind, alignment)
                    uses[slot] = max(uses.get(slot, use), use)
            self._places.append([places[name] for name in ("programs", *code.arguments)])
        self._aligned = [use for use in uses.values() if use.alignment]

        self._direct: Callable[..., int | None] | None = None
        with availability.building(device):
            loaded = [code.load() for code in self._code]
            if loaded and not is_interpreted() and all(map(driver.can_launch, loaded)):
                launches = [*map(driver.Launch, loaded, self._places)]
                self._direct = driver.launcher([*uses.values()], launches)
                self._stream = functools.partial(
                    triton.runtime.driver.active.get_current_stream, device
                )

    def _forget_the_plan_if_tried(self) -> None:
        if all(code.has_been_tried for code in self._code):
            self._plan_to_try = None

    def run(
        self, layout: Layout | None, scratch: int, run_records: int, numbers: bytes, *operands: Any
    ) -> None:
        """Launches the kernels on the device's current stream.

        `scratch` and `run_records` are the lengths of the two buffers that it allocates. `numbers`
        holds each launch's number of programs and its sizes. The host waits only to try a new
        kernel, which takes the call's `layout`.
        """
        if self._plan_to_try and layout and self._is_trial_due(layout):
            launch = functools.partial(self.run, None, scratch, run_records, numbers)
            return self._try(layout, launch, operands)
        x, momenta = operands[0], _NO_MOMENTUM
        if self._is_forward:
            momentum = operands[_MOMENTUM]
            is_number = type(momentum) is float
            momenta = (momentum, operands[_STATISTICS], 0) if is_number else (0.0, momentum, 1)
        values = (
            scratch and x.new_empty(scratch, dtype=self._real),
            run_records and x.new_empty(run_records, dtype=torch.float64),
            *momenta,
            *(operands[self._constants].tolist() if self._constants else ()),
            *operands,
        )
        # Each of a profiler's hooks is a chain of functions, unless someone has replaced it.
        before, after = _knobs.launch_enter_hook, _knobs.launch_exit_hook
        is_watched = getattr(before, "calls", before) or getattr(after, "calls", after)
        if self._direct is None or is_watched:
            return self._aligned_launch(self._by_triton, numbers, values)
        if self._direct(self._stream(), numbers, *values) == driver.MISALIGNED:
            self._aligned_launch(functools.partial(self._direct, self._stream()), numbers, values)
        return None

    def _aligned_launch(self, launch: Callable[..., object], numbers: bytes, values: Any) -> None:
        """Narrower accesses would share out the lanes differently, and so change the order of sums.
        So a tensor that lacks the alignment of the kernels' accesses is copied."""
        moved = [slot for slot, _, size in self._aligned if values[slot].data_ptr() % size]
        staged = [_realigned(v) if slot in moved else v for slot, v in enumerate(values)]
        launch(numbers, *staged)
        for slot in moved:
            if self._names[slot] in _WRITTEN:
                values[slot].detach().copy_(staged[slot])

    def _by_triton(self, numbers: bytes, *values: Any) -> None:
        every = [*values, *reversed(memoryview(numbers).cast("q"))]
        with torch.cuda.device(self._device):
            for code, places in zip(self._code, self._places, strict=True):
                code.launch(*map(every.__getitem__, places))
            if self._is_capturing():
                _captured.add(self)

    def _is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return self._device >= 0 and torch.cuda.is_current_stream_capturing()

    def _is_trial_due(self, layout: Layout) -> bool:
        self._forget_the_plan_if_tried()
        return bool(self._plan_to_try) and 0 not in layout.shape and not self._is_capturing()

    def _try(self, layout: Layout, launch: Callable[..., None], operands: Any) -> None:
        assert self._plan_to_try is not None
        trial.run(self._plan_to_try, layout, launch, operands)
        for code in self._code:
            code.has_been_tried = True
