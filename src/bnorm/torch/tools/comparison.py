"""Measuring what `convert` would do for one model, on copies of it."""

import copy
import html
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bnorm.core import checks
from bnorm.torch.analysis import references
from bnorm.torch.nn.layer_calls import is_instance_norm
from bnorm.torch.nn.norms import norm_of
from bnorm.torch.nn.recognition import is_norm
from bnorm.torch.tools import examples, profiling
from bnorm.torch.tools.conversion import check_model, convert_keeping_choices, revert_quietly
from bnorm.torch.tools.reporting import Report, report
from bnorm.utilities.progress import progress_bar

# Quartiles need this many turns, however slow the model is.
_FEWEST_TURNS = 5
# A turn is long enough for the caches and the heap to settle on one of the two models.
_TURN_SECONDS = 0.1
_MEGABYTE = 1e6


@dataclass(frozen=True)
class Side:
    """The measurements of the model before `convert`, or of the model after it."""

    seconds: tuple[float, ...]
    """The median time of a step, in each turn."""
    first_step_seconds: float
    peak_bytes: int
    """The peak memory of a step, beyond that of the model and the example."""
    kernel_calls: int
    """How many forward calls of a norm in one step ran on bnorm's kernels."""
    pytorch_calls: int
    """How many ran on `F.batch_norm` instead."""


def _spread(values: Sequence[float]) -> tuple[float, float]:
    """The median, and half the interquartile range."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return median, (high - low) / 2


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
    share_of_norms: float
    """The share of the step before `convert` in norms, and the adds and activations they fuse."""
    report: Report
    """The `report` of the converted copy."""

    @property
    def speedup(self) -> float:
        return _spread(self._ratios())[0]

    def _ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.before.seconds, self.after.seconds, strict=True)]

    def _table(self) -> list[tuple[str, ...]]:
        def column(title: str, side: Side) -> tuple[str, ...]:
            median, spread = (1e3 * seconds for seconds in _spread(side.seconds))
            digits = 1 if median >= 10 else 3
            return (
                title,
                f"{median:.{digits}f} ± {spread:.{digits}f}",
                f"{1e3 * side.first_step_seconds:.{digits}f}",
                f"{side.peak_bytes / _MEGABYTE:.2f}",
                str(side.kernel_calls),
                str(side.pytorch_calls),
            )

        labels = (
            "Forward and backward" if self.is_training else "Inference",
            *("Step, ms", "First step, ms", "Peak memory, MB"),
            *("Calls of bnorm's kernels", "Calls of PyTorch's batch norm"),
        )
        columns = labels, column("before", self.before), column("after", self.after)
        return [*zip(*columns, strict=True)]

    def _findings(self) -> list[str]:
        (ratio, spread), share = _spread(self._ratios()), self.share_of_norms
        verdict = "faster" if ratio - spread > 1 else "slower" if ratio + spread < 1 else None
        ceiling = "" if share > 0.99 else f", so {1 / (1 - share):.2f}x is the most to be gained"
        gradients = "no gradient was computed" + " in eval mode" * (not self.is_training)
        if self.gradient_difference is not None:
            gradients = f"gradients by {self.gradient_difference:.1e}"
        counts = ", ".join(f"{self.report.counts[s]} {s}" for s in ("fused", "plain", "skipped"))
        reasons = dict.fromkeys(e.detail for e in self.report if e.status == "skipped")
        return [
            f"Speed: {ratio:.2f}x ± {spread:.2f}, which is {verdict or 'within the noise'}.",
            f"Norms and what is fused with them took {share:.0%} of the step{ceiling}.",
            f"Outputs differ by {self.output_difference:.1e} of their largest value; {gradients}.",
            f"Norms: {counts}.",
            *(f"Skipped: {reason}." for reason in reasons),
        ]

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


class _Contender:
    """One copy of the model, and a step on the example."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model, self._example = model, example
        self.is_training = model.training
        tensors = [*model.parameters(), *examples.tensors_in(example)]
        self.on_gpu = any(t.is_cuda for t in tensors)
        self._queues = {t.device for t in tensors if not (t.is_cpu or t.is_meta)}
        self._directions: dict[Any, Tensor] = {}

    def _direction(self, output: Tensor) -> Tensor:
        """Return a fixed random gradient for an output. A plain sum's would vanish in a norm."""
        if (key := (output.shape, output.stride(), output.dtype)) not in self._directions:
            generator = torch.Generator().manual_seed(len(self._directions))
            random = torch.randn(output.shape, generator=generator, device="cpu")
            self._directions[key] = torch.empty_like(output).copy_(random)
        return self._directions[key]

    def prepare(self) -> Callable[[], list[Tensor]]:
        """Do all the setting up that should not be measured, and return the step."""
        self.model.zero_grad()
        example = examples.copied(self._example)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(self.is_training):
                outputs = [*examples.tensors_in(examples.call(self.model, example))]
                if roots := [t for t in outputs if t.grad_fn is not None]:
                    torch.autograd.backward(roots, [*map(self._direction, roots)])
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

    def first_step(self) -> tuple[float, list[Tensor], list[Tensor]]:
        """Return the first step's time, outputs and gradients.

        Both copies draw the same random numbers.
        """
        with examples.kept_random_state(self.model):
            seconds, outputs = self.timed()
        if not outputs:
            raise ValueError(
                "the model returns no tensor; wrap it in a module that returns its loss"
            )
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return seconds, [t.detach() for t in outputs], gradients

    def turn(self) -> float:
        """Run steps for the length of one turn, and return their median time."""
        times = [self.timed()[0]]
        while sum(times) < _TURN_SECONDS:
            times.append(self.timed()[0])
        return statistics.median(times)


def _copy(model: nn.Module) -> nn.Module:
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers; call it once first")
    # Pruning and caches leave tensors with a history on a module, which cannot be copied.
    held = examples.tensors_in([vars(module) for module in model.modules()])
    try:
        copied = copy.deepcopy(model, {id(t): t.detach().clone() for t in held if not t.is_leaf})
    except Exception as error:
        raise TypeError(f"compare works on copies, but copy.deepcopy fails: {error!r}") from error
    if shared := references.of(copied).modules.intersection(model.modules()):
        name = min(type(module).__name__ for module in shared)
        raise TypeError(
            f"compare works on copies, but a function in the model would still reach the original "
            f"{name}, as a lambda over self does; use a method instead"
        )
    return copied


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
    model, its gradients and the random state stay as they were, since two copies do the work.

    Args:
        example: A tensor, a tuple of arguments or a mapping of keywords.
        instance: As for `convert`. Instance norms that are converted already count in any case.
        seconds: About how long the two take turns. A slow model takes longer.
        progress: Whether to show a bar. By default it is shown on a terminal and in a notebook.
    """
    check_model(model)
    examples.check(example)
    seconds = checks.finite("seconds", seconds, 0)
    instance, per_sample = (
        checks.flag("instance", instance),
        [*filter(is_instance_norm, model.modules())],
    )
    if not any(map(is_norm, model.modules())) and not any(
        instance or norm_of(m) for m in per_sample
    ):
        hint = "; pass instance=True for its instance norms" * bool(per_sample)
        raise ValueError(f"the model has no batch norm, so convert would change nothing{hint}")
    with ExitStack() as stack:
        stack.enter_context(examples.kept_random_state(model))
        stack.enter_context(torch.inference_mode(False))
        # It is drawn between steps, since a thread that drew it would disturb them.
        bar = progress_bar(progress, auto_refresh=False)
        task = stack.enter_context(bar).add_task("Running the first steps", total=1)
        bar.refresh()
        copies = revert_quietly(_copy(model)), convert_keeping_choices(_copy(model), instance)
        contenders = [_Contender(each, example) for each in copies]
        first, outputs, gradients = zip(*(each.first_step() for each in contenders), strict=True)
        apart = _relative_difference(*gradients) if any(gradients) else None
        differences = _relative_difference(*outputs), apart
        del outputs, gradients

        def advance(done: float) -> None:
            bar.update(task, description="Timing", completed=done, refresh=True)

        advance(0)
        times = _take_turns(contenders, seconds, advance)
        bar.update(task, description="Profiling", refresh=True)
        peaks = [profiling.peak_bytes(each.prepare()) for each in contenders]
        profiles = [profiling.profile(each.prepare(), each.on_gpu) for each in contenders]
    before, after = (
        Side(times[i], first[i], peaks[i], profiles[i].kernel_calls, profiles[i].pytorch_calls)
        for i in range(2)
    )
    share = profiling.share_of_norms(*profiles)
    return Comparison(model.training, before, after, *differences, share, report(copies[1]))
