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
from bnorm.core.layout import Layout, extent
from bnorm.core.plan import OPERANDS, Plan

_WRITTEN = ("y", "z", "dx", "dresidual")
# A pass's values are these, then the activation's constants, and then the plan's operands.
_ADDED = ("scratch", "runs", "momentum_on_host", "momentum_on_device", "momentum_is_on_device")
_MOMENTUM, _STATISTICS = map(OPERANDS["forward"].index, ("momentum", "statistics"))
_NO_MOMENTUM: tuple[Any, ...] = None, None, None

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
        constants = (
            plan.activation.constants if plan.activation and "leak" not in plan.dtypes else 0
        )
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
            if loaded and all(code.context for code in self._code):
                launches = [*map(driver.Launch, loaded, self._places)]
                self._direct = driver.launcher(self._code[0].context, [*uses.values()], launches)
                self._stream = functools.partial(
                    triton.runtime.driver.active.get_current_stream, device
                )

    def _forget_the_plan_if_tried(self) -> None:
        if not any(code.trials_left for code in self._code):
            self._plan_to_try = None

    def run(
        self,
        layout: Layout | None,
        scratch: Callable[[], Tensor | None],
        run_records: Callable[[], Tensor | None],
        numbers: bytes,
        *operands: Any,
    ) -> None:
        """Launches the kernels on the device's current stream.

        `scratch` and `run_records` allocate those buffers. `numbers` holds each launch's number of
        programs and its sizes. The host waits only to try a new kernel, which takes the `layout`.
        """
        if self._plan_to_try and layout and self._is_trial_due(layout):
            launch = functools.partial(self.run, None, scratch, run_records, numbers)
            return self._try(layout, launch, operands)
        added = _NO_MOMENTUM
        if self._is_forward:
            momentum = operands[_MOMENTUM]
            is_number = type(momentum) is float
            added = (momentum, operands[_STATISTICS], 0) if is_number else (0.0, momentum, 1)
        if self._constants:
            added += tuple(operands[self._constants].tolist())
        values = (scratch(), run_records()) + added + operands  # noqa: RUF005  (It is quicker.)
        if self._direct is None:
            self._aligned_launch(self._by_triton, numbers, values)
        elif self._direct(self._stream(), numbers, values) == driver.MISALIGNED:
            self._aligned_launch(functools.partial(self._direct, self._stream()), numbers, values)
        return None

    def _aligned_launch(self, launch: Callable[..., object], numbers: bytes, values: Any) -> None:
        """Narrower accesses would share out the lanes differently, and so change the order of sums.
        So a tensor that lacks the alignment of the kernels' accesses is copied."""
        moved = [slot for slot, _, size in self._aligned if values[slot].data_ptr() % size]
        staged = [_realigned(v) if slot in moved else v for slot, v in enumerate(values)]
        launch(numbers, tuple(staged))
        for slot in moved:
            if self._names[slot] in _WRITTEN:
                values[slot].detach().copy_(staged[slot])

    def _by_triton(self, numbers: bytes, values: tuple[Any, ...]) -> None:
        every = [*values, *reversed(memoryview(numbers).cast("q"))]
        for code, places in zip(self._code, self._places, strict=True):
            code.launch(*map(every.__getitem__, places))
        if self._is_capturing():
            _captured.add(self)

    def _is_capturing(self) -> bool:
        return self._device >= 0 and torch.cuda.is_current_stream_capturing()

    def _is_trial_due(self, layout: Layout) -> bool:
        self._forget_the_plan_if_tried()
        return bool(self._plan_to_try) and 0 not in layout.shape and not self._is_capturing()

    def _try(self, layout: Layout, launch: Callable[..., None], operands: Any) -> None:
        assert self._plan_to_try is not None
        is_telling = trial.run(self._plan_to_try, layout, launch, operands)
        for code in self._code:
            code.trials_left = 0 if is_telling else max(code.trials_left - 1, 0)
