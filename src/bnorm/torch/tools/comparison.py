"""Measuring what `convert` would do for one model, on copies of it."""

import copy
import functools
import html
import inspect
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bnorm.core import checks
from bnorm.torch import compat
from bnorm.torch.analysis import references
from bnorm.torch.analysis.calls import compiled_parts
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.norms import norm_of
from bnorm.torch.nn.recognition import is_norm
from bnorm.torch.tools import examples, profiling
from bnorm.torch.tools.conversion import check_model, convert_keeping_choices, revert_quietly
from bnorm.torch.tools.reporting import report
from bnorm.torch.tools.reports import Report
from bnorm.utilities.progress import progress_bar

# The range of this many turns holds their true median 94 times in 100.
_FEWEST_TURNS = 5
# A turn is long enough for the caches and the heap to settle on one of the two models.
_TURN_SECONDS = 0.1
_MEGABYTE = 1e6
# Rounding alone does not take both sides this many times as far from float64 as from each other.
_FAR = 100


@dataclass(frozen=True)
class Side:
    """The measurements of the model before `convert`, or of the model after it."""

    seconds: tuple[float, ...]
    """The median time of a step, in each turn."""
    seconds_channels_last: tuple[float, ...]
    """The same in channels-last format. It is empty if that has not been tried."""
    first_step_seconds: float
    peak_bytes: int
    """The peak memory of a step, beyond that of the model and the example."""
    kernel_calls: int
    """How many forward calls of a norm in one step ran on bnorm's kernels."""
    pytorch_calls: int
    """How many ran on `F.batch_norm` instead."""
    output_error: float | None
    """How far the outputs are from those in float64, or None if the model cannot run in that."""
    gradient_error: float | None


def _gain(slow: Sequence[float], fast: Sequence[float]) -> tuple[float, float, float]:
    """The median ratio of two sides' turns, between the ends of its 95% confidence interval."""
    ratios = sorted(a / b for a, b in zip(slow, fast, strict=True))
    outside = max(0, int(len(ratios) / 2 - math.sqrt(len(ratios))))
    return ratios[outside], statistics.median(ratios), ratios[-1 - outside]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` has measured. It prints as a table."""

    is_training: bool
    before: Side
    after: Side
    output_difference: float
    """The largest difference between the two copies' outputs, as a share of the largest output."""
    gradient_difference: float | None
    """The same measure over all gradients, or None if there were no gradients."""
    share_of_norms: float | None
    """The share of the step before `convert` in norms, and the adds and activations they fuse.

    It is None for a compiled model, whose norms cannot be told from their neighbours.
    """
    report: Report
    """The `report` of the converted copy."""
    is_finite: bool = True
    """Whether all outputs before `convert` are finite."""

    @property
    def ceiling(self) -> float:
        """The speed-up if the norms and what is fused with them took no time."""
        share = self.share_of_norms
        return math.inf if share is None or share > 0.99 else 1 / (1 - share)

    @property
    def speedup(self) -> float:
        return min(_gain(self.before.seconds, self.after.seconds)[1], self.ceiling)

    def _table(self) -> list[tuple[str, ...]]:
        def column(title: str, side: Side) -> tuple[str, ...]:
            low, median, high = (1e3 * q for q in statistics.quantiles(side.seconds))
            digits = 1 if median >= 10 else 3
            errors = side.output_error, side.gradient_error
            return (
                title,
                f"{median:.{digits}f} ± {(high - low) / 2:.{digits}f}",
                f"{1e3 * side.first_step_seconds:.{digits}f}",
                f"{side.peak_bytes / _MEGABYTE:.2f}",
                str(side.kernel_calls),
                str(side.pytorch_calls),
                *("-" if error is None else f"{error:.1e}" for error in errors),
            )

        labels = (
            "Forward and backward" if self.is_training else "Inference",
            *("Step, ms", "First step, ms", "Peak memory, MB"),
            *("Calls of bnorm's kernels", "Calls of PyTorch's batch norm"),
            *("Outputs, off float64 by", "Gradients, off float64 by"),
        )
        columns = labels, column("before", self.before), column("after", self.after)
        return [*zip(*columns, strict=True)]

    def _speed(self) -> str:
        low, gain, high = _gain(self.before.seconds, self.after.seconds)
        if gain > self.ceiling:
            return "the noise hides the answer, since the turns show more than can be gained"
        bounds = f"between {low:.2f}x and {min(high, self.ceiling):.2f}x"
        if low <= 1 <= high:
            return f"the noise hides the answer, which lies {bounds}"
        return f"{gain:.2f}x ({bounds}), which is {'faster' if gain > 1 else 'slower'}"

    def _findings(self) -> Iterator[str]:
        yield f"Speed: {self._speed()}."
        if (share := self.share_of_norms) is None:
            yield "Both sides run compiled code, so the norms' share of the step is not known."
        else:
            most = f", so {self.ceiling:.2f}x is the most to be gained" * (self.ceiling < math.inf)
            yield f"Norms and what is fused with them took {share:.0%} of the step{most}."
        if self.before.seconds_channels_last:
            old = _gain(self.before.seconds, self.before.seconds_channels_last)
            new = _gain(self.after.seconds, self.after.seconds_channels_last)
            if min(old[0], new[0]) > 1:
                yield f"Channels last makes both faster: {old[1]:.2f}x before, {new[1]:.2f}x after."
        apart = f"Outputs differ by {self.output_difference:.1e}."
        if self.before.output_error is None:
            yield f"The model does not run in float64. {apart}"
        elif self.before.output_error > max(_FAR * self.output_difference, 1 / _FAR):
            yield f"In float64 the model gives other results, as its random numbers may. {apart}"
        if not self.is_finite:
            yield "Some outputs are not finite before `convert` too, and count for no error."
        counts = ", ".join(f"{self.report.counts[s]} {s}" for s in ("fused", "plain", "skipped"))
        yield f"Norms: {counts}."
        skipped = (entry for entry in self.report if entry.status == "skipped")
        yield from dict.fromkeys(f"Skipped: {entry.detail}." for entry in skipped)

    def __str__(self) -> str:
        table = self._table()
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        rows = [f"{label:{first}}  {a:>{others[0]}}  {b:>{others[1]}}" for label, a, b in table]
        return "\n".join([*rows, "", *self._findings()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for i, row in enumerate(self._table())
            for tag in ["td" if i else "th"]
        )
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table><p>{'<br>'.join(map(html.escape, self._findings()))}</p>"


class _Results(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]

    def differences(self, actual: "_Results") -> tuple[float, float | None]:
        """How far the outputs and any gradients are from these, relative to their largest."""
        outputs, gradients = map(_relative_difference, self, actual)
        return outputs, gradients if self.gradients or actual.gradients else None


class _Contender:
    """One copy of the model, and a step on the example."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model, self._example = model, example
        self.is_training = model.training
        tensors = [*model.parameters(), *examples.tensors_in(example)]
        self.on_gpu = any(t.is_cuda for t in tensors)
        self._queues = {t.device for t in tensors if not (t.is_cpu or t.is_meta)}
        self._directions: dict[Any, Tensor] = {}

    def _direction(self, index: int, output: Tensor) -> Tensor:
        """Return a fixed random gradient for an output. A plain sum's would vanish in a norm."""
        if (key := (index, output.shape, output.stride(), output.dtype)) not in self._directions:
            generator = torch.Generator().manual_seed(index)
            random = torch.randn(output.shape, generator=generator, device="cpu")
            self._directions[key] = torch.empty_like(output).copy_(random)
        return self._directions[key]

    def prepare(self) -> Callable[[], list[Tensor]]:
        """Do all the setting up that should not be measured, and return the step."""
        self.model.zero_grad()
        torch.clear_autocast_cache()  # A real step casts its weights anew.
        example = examples.copied(self._example)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(self.is_training):
                outputs = [*examples.tensors_in(examples.call(self.model, example))]
                if roots := [t for t in outputs if t.grad_fn is not None]:
                    directions = [self._direction(i, root) for i, root in enumerate(roots)]
                    torch.autograd.backward(roots, directions)
            return outputs

        return step

    def _wait(self) -> None:
        for device in self._queues:
            torch.accelerator.synchronize(device)

    def timed(self) -> tuple[float, list[Tensor]]:
        step = self.prepare()
        self._wait()
        start = time.perf_counter()
        outputs = step()
        self._wait()
        return time.perf_counter() - start, outputs

    def first_step(self) -> tuple[float, _Results]:
        """Return the first step's time and results. All copies start from one random state."""
        with examples.kept_random_state(self.model):
            seconds, outputs = self.timed()
        if not outputs:
            raise ValueError(
                "the model returns no tensor; wrap it in a module that returns its loss"
            )
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return seconds, _Results([t.detach() for t in outputs], gradients)

    def turn(self) -> float:
        """Run steps for the length of one turn, and return their median time."""
        times = [self.timed()[0]]
        while sum(times) < _TURN_SECONDS:
            times.append(self.timed()[0])
        return statistics.median(times)


def _method_in(compiled: Any) -> Any:
    return inspect.unwrap(compiled, stop=inspect.ismethod)


def _compiled_methods(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yield each method that has been compiled in place, after its module's path and its name."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            method = _method_in(value) if compat.compiler_of(value) else None
            if isinstance(method, MethodType) and method.__self__ is module:
                yield path, name, value


def _copy(model: nn.Module, prepare: Callable[[Any], object]) -> nn.Module:
    """A copy that `prepare` has changed, and that is then compiled wherever the model is."""
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers; call it once first")
    # Pruning and caches leave tensors with a history on a module, which cannot be copied.
    held = examples.tensors_in([vars(module) for module in model.modules()])
    try:
        copied = copy.deepcopy(model, {id(t): t.detach().clone() for t in held if not t.is_leaf})
    except Exception as error:
        raise TypeError(f"compare works on copies, but copy.deepcopy fails: {error!r}") from error
    for path, name, _ in _compiled_methods(model):
        vars(copied.get_submodule(path)).pop(name, None)
    if shared := references.of(copied).modules.intersection(model.modules()):
        name = min(type(module).__name__ for module in shared)
        raise TypeError(
            f"compare works on copies, but a function in the model would still reach the original "
            f"{name}, as a lambda over self does; use a method instead"
        )
    prepare(copied)
    for path, name, compiled in _compiled_methods(model):
        module, compiler = copied.get_submodule(path), compat.compiler_of(compiled)
        assert compiler is not None
        vars(module)[name] = compiler(MethodType(_method_in(compiled).__func__, module))
    return copied


def _in_float64(model: nn.Module, example: Any) -> _Results | None:
    """The results of the plain model in float64, or None if its code or device refuses that."""
    with suppress(Exception), compat.without_compiled_code():
        wide = examples.copied(example, lambda t: t.double() if t.is_floating_point() else t)
        return _Contender(_copy(model, revert_quietly).double(), wide).first_step()[1]
    return None


def _in_channels_last(models: Sequence[Any], example: Any) -> list[_Contender]:
    """The models in that format, or none if the example has it or the model refuses it."""
    rank = max((t.dim() for t in examples.tensors_in(example)), default=0)
    layout = torch.channels_last if rank == 4 else torch.channels_last_3d
    images = [t for t in examples.tensors_in(example) if t.dim() == rank and rank in (4, 5)]
    if all(t.stride() == t.to(memory_format=layout, copy=True).stride() for t in images):
        return []
    try:
        example = examples.copied(
            example, lambda t: t.to(memory_format=layout) if t.dim() == rank else t
        )
        copies = (_copy(model, lambda m: m.to(memory_format=layout)) for model in models)
        found = [_Contender(each, example) for each in copies]
        for each in found:
            each.first_step()
    except Exception:  # A `view` may fail, or the memory may not suffice.
        return []
    return found


def _relative_difference(expected: list[Tensor], actual: list[Tensor]) -> float:
    if len(expected) != len(actual):
        return float("inf")
    largest = max((examples.magnitude(t) for t in expected if t.is_floating_point()), default=0)
    return max(map(examples.difference, expected, actual), default=0) / (largest or 1)


def _take_turns(
    contenders: Sequence[_Contender], seconds: float, advance: Callable[[float], None]
) -> list[tuple[float, ...]]:
    """Time the contenders in turns for about that long, and return each one's times."""
    turns: list[list[float]] = []
    start, done = time.perf_counter(), 0.0
    while done < 1:
        turns.append([contender.turn() for contender in contenders])
        elapsed = time.perf_counter() - start
        advance(done := min(len(turns) / _FEWEST_TURNS, elapsed / seconds if seconds else 1))
    return [*zip(*turns, strict=True)]


def compare(
    model: nn.Module,
    example: Any,
    *,
    instance: bool = False,
    seconds: float = 5.0,
    progress: bool | None = None,
) -> Comparison:
    """Measure a model's step before and after `convert`. Print the result to read it.

    In training mode a step is a forward and a backward pass, and in eval mode it is inference. The
    model, its gradients and the random state stay as they were, since copies do the work.

    Args:
        example: A tensor, a tuple of arguments or a mapping of keywords.
        instance: As for `convert`. Instance norms that are converted already count in any case.
        seconds: About how long the two take turns. A slow model takes longer.
        progress: Whether to show a bar. By default it is shown on a terminal and in a notebook.
    """
    check_model(model)
    examples.check(example)
    seconds = checks.finite("seconds", seconds, 0)
    instance = checks.flag("instance", instance)
    per_sample = [*filter(is_instance_norm, model.modules())]
    takes_any = any(instance or norm_of(module) for module in per_sample)
    if not (takes_any or any(map(is_norm, model.modules()))):
        hint = "; pass instance=True for its instance norms" * bool(per_sample)
        raise ValueError(f"the model has no batch norm, so convert would change nothing{hint}")
    with ExitStack() as stack:
        stack.enter_context(examples.kept_random_state(model))
        stack.enter_context(torch.inference_mode(False))
        # It is drawn between steps, since a thread that drew it would disturb them.
        bar = progress_bar(progress, auto_refresh=False)
        task = stack.enter_context(bar).add_task("Running the first steps", total=1)
        bar.refresh()
        converting = functools.partial(convert_keeping_choices, instance=instance)
        copies = _copy(model, revert_quietly), _copy(model, converting)
        is_compiled = bool(compiled_parts(copies[0]))
        if is_compiled and (limit := getattr(torch.compiler.config, "recompile_limit", None)):
            # The model and both copies share each function's limit, beyond which it runs eagerly.
            stack.callback(setattr, torch.compiler.config, "recompile_limit", limit)
            torch.compiler.config.recompile_limit = 3 * limit
        contenders = [_Contender(each, example) for each in copies]
        first, results = zip(*(each.first_step() for each in contenders), strict=True)
        exact = _in_float64(model, example)
        errors = [exact.differences(each) if exact else (None, None) for each in results]
        apart: tuple[float, float | None] = results[0].differences(results[1])
        is_finite = all(t.to_dense().isfinite().all() for t in results[0].outputs)
        del results, exact
        # The compiler chooses formats by itself.
        others = [] if is_compiled else _in_channels_last(copies, example)

        def advance(done: float) -> None:
            bar.update(task, description="Timing", completed=done, refresh=True)

        advance(0)
        times = _take_turns(contenders + others, seconds, advance)
        bar.update(task, description="Profiling", refresh=True)
        peaks = [profiling.peak_bytes(each.prepare()) for each in contenders]
        profiles = [profiling.profile(each.prepare, each.on_gpu) for each in contenders]
    before, after = (
        Side(times[i], times[i + 2] if others else (), first[i], peaks[i], *calls[:2], *errors[i])
        for i, calls in enumerate(profiles)
    )
    share = None if is_compiled else profiling.share_of_norms(*profiles)
    return Comparison(model.training, before, after, *apart, share, report(copies[1]), is_finite)
