"""The benchmark on a GPU, through `bnorm.torch`.

A rehearsal runs all of it on small CPU tensors in Triton's interpreter. Its times mean nothing.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from bnorm.bench import cases, check, report, timing
from bnorm.bench.cases import Case
from bnorm.bench.contenders import EPS, MOMENTUM
from bnorm.bench.figures import Row
from bnorm.torch import batch_norm
from bnorm.torch.dispatch import devices

# Layers of ResNet-50 and MobileNetV2, and images.
SHAPES = [
    (128, 256, 56, 56),
    (256, 1024, 14, 14),
    (256, 2048, 7, 7),
    (64, 144, 56, 56),
    (256, 3, 224, 224),
]
REHEARSED_SHAPES = [(4, 3, 8, 8)]
DTYPES = ("bfloat16", "float32", "float16")
TASKS = ("step", "add step", "inference")
ROUNDS = 5
# Enough to hide the time until the first kernel starts.
CALLS_IN_A_TURN = 32
# Inputs rotate through this many times the L2 cache, so that no call finds its own there.
ROTATED_CACHES = 3
CHECKED_CHANNELS = 3
NEAR_THE_KINK = 0.05
# `torch.compile` takes seconds a case, and joins them in order until it has used this many.
COMPILE_SECONDS = 60.0
# No case starts after this.
DEADLINE_SECONDS = 450.0

Layer = Callable[[Tensor, Tensor | None, Sequence[Tensor], bool], Tensor]


def _ours(x: Tensor, residual: Tensor | None, vectors: Sequence[Tensor], training: bool) -> Tensor:
    mean, var, weight, bias = vectors
    fused: dict[str, Any] = {"activation": "relu", "residual": residual, "backend": "triton"}
    return batch_norm(x, mean, var, weight, bias, training, MOMENTUM, EPS, **fused)


def _eager(
    x: Tensor,
    residual: Tensor | None,
    vectors: Sequence[Tensor],
    training: bool,
    native: bool = False,
) -> Tensor:
    """Unless it is held to its `native` kernels, PyTorch takes cuDNN for what that can do."""
    mean, var, weight, bias = vectors
    if native:
        z = torch.native_batch_norm(x, weight, bias, mean, var, training, MOMENTUM, EPS)[0]
    else:
        z = F.batch_norm(x, mean, var, weight, bias, training, MOMENTUM, EPS)
    return (z if residual is None else z.add_(residual)).relu_()


class _Inputs(NamedTuple):
    x: Tensor
    residual: Tensor | None
    dy: Tensor


class _Trial:
    """One task on one case, for every contender."""

    def __init__(self, case: Case, task: str, device: str, cache_bytes: int) -> None:
        self._training = task != "inference"
        torch.manual_seed(0)
        memory = torch.contiguous_format if case.layout == "planar" else torch.channels_last
        dtype = getattr(torch, case.source)
        like = torch.empty(case.shape, dtype=dtype, device=device, memory_format=memory)

        def tensor(mean: float, wanted: bool = self._training) -> Tensor:
            return torch.empty_like(like).normal_(mean).requires_grad_(wanted)

        self._sets = [
            _Inputs(tensor(1), tensor(0) if task == "add step" else None, tensor(0, False))
            for _ in range(max(math.ceil(ROTATED_CACHES * cache_bytes / like.nbytes), 2))
        ]
        self.bytes = like.nbytes
        self._vectors = [torch.rand(case.shape[1], device=device) + 0.5 for _ in range(4)]
        for parameter in self._vectors[2:]:
            parameter.requires_grad_(self._training)

    def _call(self, layer: Layer, inputs: _Inputs) -> Sequence[Tensor]:
        x, residual, dy = inputs
        y = layer(x, residual, self._vectors, self._training)
        leaves = [t for t in (x, *self._vectors[2:], residual) if t is not None]
        return (y, *torch.autograd.grad(y, leaves, dy)) if self._training else (y,)

    def eager_takes_cudnn(self) -> bool:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self._call(_eager, self._sets[0])
        return any("cudnn_batch_norm" in event.key for event in profile.key_averages())

    def rotating(self, layer: Layer) -> Callable[[], object]:
        sets = itertools.cycle(self._sets)
        return lambda: self._call(layer, next(sets))

    def copy(self) -> Callable[[], object]:
        pairs = itertools.cycle([(torch.empty_like(s.dy), s.dy) for s in self._sets])
        return lambda: Tensor.copy_(*next(pairs))

    def error(self, layer: Layer) -> float:
        """As `check.Check.error`, against float64 on a few channels."""
        x, residual, dy = self._sets[0]
        chosen = torch.linspace(0, x.shape[1] - 1, CHECKED_CHANNELS, device=x.device).long()

        def take(t: Tensor) -> Tensor:
            return (t[:, chosen] if t.dim() > 1 else t[chosen]).detach().double().contiguous()

        x, mean, var, weight, bias = (take(t) for t in (x, *self._vectors))
        leaves = [t.requires_grad_() for t in (x, weight, bias)]
        z = F.batch_norm(x, mean, var, weight, bias, self._training, MOMENTUM, EPS)
        z = z if residual is None else z + take(residual)
        expected = [z.detach().relu()]
        if self._training:
            # Within rounding of the kink either side is right, so nothing flows back from there.
            dy[:, chosen] = torch.where(z.abs() < NEAR_THE_KINK, 0, dy[:, chosen])
            g = torch.where(z > 0, take(dy), 0)
            expected += [*torch.autograd.grad(z, leaves, g), g]
        results = [take(t) for t in self._call(layer, self._sets[0])]
        pairs = zip(results, expected, strict=False)
        errors = ((a - b).abs().max() / b.abs().max() for a, b in pairs)
        return max(float(error.nan_to_num(1e300, 1e300)) for error in errors)


class GpuBenchmark:
    def __init__(self, only: str, rehearse: bool, with_compile: bool) -> None:
        self._device = "cpu" if rehearse else "cuda"
        if not rehearse and not torch.cuda.is_available():
            raise ValueError("--gpu needs a GPU that PyTorch can use")
        devices.backend_for(torch.device(self._device), "triton")
        self._compile_seconds = COMPILE_SECONDS * with_compile
        self._rounds, self._calls = (1, 1) if rehearse else (ROUNDS, CALLS_IN_A_TURN)
        self._wait = torch.get_device_module(self._device).synchronize
        self._properties = None if rehearse else torch.cuda.get_device_properties(0)
        self._cache_bytes = self._properties.L2_cache_size if self._properties else 0
        every = [
            Case(dtype, shape, layout)
            for dtype in DTYPES
            for shape in (REHEARSED_SHAPES if rehearse else SHAPES)
            for layout in ("planar", "interleaved")
        ]
        self._cases = cases.chosen(every, only)
        self.wrong: list[str] = []
        self.length = len(self._cases)

    def _peers(self, task: str) -> Iterator[tuple[str, Layer]]:
        yield "eager", _eager
        yield "native", functools.partial(_eager, native=True)
        if task != "inference" and self._compile_seconds > 0:
            start = time.perf_counter()
            torch.compiler.reset()
            yield "compile", torch.compile(_eager, dynamic=False, fullgraph=True)
            self._compile_seconds -= time.perf_counter() - start

    def _row(self, case: Case, task: str) -> Row:
        trial = _Trial(case, task, self._device, self._cache_bytes)
        errors = {"bnorm": trial.error(_ours)}
        failures: dict[str, str] = {}
        if errors["bnorm"] > check.LIMITS[case.source]:
            self.wrong.append(f"bnorm's {task} on {case.name} is wrong by {errors['bnorm']:.1e}")
        calls = {"copy": trial.copy(), "bnorm": trial.rotating(_ours)}
        for name, layer in self._peers(task):
            with check.noting_failure(name, failures):
                errors[name], calls[name] = trial.error(layer), trial.rotating(layer)
        turns = {
            name: functools.partial(timing.queued, call, self._calls, self._wait)
            for name, call in calls.items()
        }
        times = timing.in_rounds(turns, self._rounds)
        return {
            "group": f"{task}, {case.source}",
            "case": case.name,
            "task": task,
            "bytes": trial.bytes,
            "seconds": {name: [device for device, _ in own] for name, own in times.items()},
            "host_seconds": {name: [host for _, host in own] for name, own in times.items()},
            "eager_takes_cudnn": "eager" in calls and trial.eager_takes_cudnn(),
            "errors": errors,
            "failures": failures,
        }

    def run(self, finished: Callable[[str], None]) -> dict[str, Any]:
        rows, deadline = [], time.perf_counter() + DEADLINE_SECONDS
        for case in itertools.takewhile(lambda _: time.perf_counter() < deadline, self._cases):
            rows += [self._row(case, task) for task in TASKS]
            finished(case.name)
        rehearsal = "A rehearsal in Triton's interpreter, whose times mean nothing"
        return {
            "hardware": self._properties.name if self._properties else rehearsal,
            "software": f"{report.software(['torch'])}, triton {triton.__version__}",
            "cache_bytes": self._cache_bytes,
            "rounds": self._rounds,
            "wrong": self.wrong,
            "cases_left_out": self.length - len(rows) // len(TASKS),
            "rows": rows,
        }
