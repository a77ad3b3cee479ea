"""Single layers, in the uses where the road to the kernel counts as much as the kernel."""

import copy
import functools
import itertools
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import bnorm.torch as bt
from benchmarks.real_work import models
from bnorm import backends
from bnorm.bench import timing
from bnorm.bench.models import kept_bytes
from bnorm.core import sizes
from bnorm.torch import compat
from bnorm.torch.dispatch import engine
from bnorm.torch.fusion.chaining import MARK

Shape = tuple[int, ...]

# Each gives the i-th of many different shapes, from 100 KB on.
CHANGING_SHAPES: dict[str, Callable[[int], Shape]] = {
    "graph nodes, (400+, 64)": lambda i: (400 + i, 64),
    "graph nodes, (3000+, 128)": lambda i: (3000 + i, 128),
    "speech, (4, 64, 100+)": lambda i: (4, 64, 100 + i),
    "speech, (8, 256, 300+)": lambda i: (8, 256, 300 + i),
    "detection, (2, 32, 20+, 20+)": lambda i: (
        2,
        32,
        20 + i // 20,
        20 + i % 20 + 20 * (i // 20 % 2),
    ),
}
FEW_ROWS = [(4, 200_000), (2, 50_000), (16, 100_000)]
FROZEN = [
    ((32, 64, 56, 56), False),
    ((8, 64, 56, 56), False),
    ((8, 64, 56, 56), True),
    ((2, 256, 35, 35), False),
    ((8, 512, 7, 7), False),
]


def _block(shape: Shape) -> nn.Module:
    norm = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
    return nn.Sequential(norm(shape[1]), nn.ReLU())


def both_passes(block: nn.Module, x: Tensor, dy: Tensor) -> None:
    leaves = [t for t in (x, *block.parameters()) if t.requires_grad]
    torch.autograd.grad(block(x), leaves, dy)


def _timed(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def new_shapes(shape: Callable[[int], Shape], training: bool, count: int) -> list[float]:
    """The median seconds of PyTorch, of a new shape, and of the difference from a known one."""
    original = _block(shape(0)).train(training)
    converted = bt.convert(copy.deepcopy(original))

    def use(block: nn.Module, x: Tensor, dy: Tensor) -> object:
        return both_passes(block, x, dy) if training else block(x)

    times = []
    with torch.set_grad_enabled(training):
        for i in range(count):
            x, dy = torch.randn(shape(i), requires_grad=training), torch.randn(shape(i))
            # The heap grows for whoever first meets a size, so both do, and then bnorm forgets it.
            use(original, x, dy), use(converted, x, dy), engine.forget(kinds=False)
            blocks = original, converted, original, converted
            _, new, theirs, known = (_timed(use, block, x, dy) for block in blocks)
            times.append((theirs, new, new - known))
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _speed_up(original: nn.Module, converted: nn.Module, step: Any, rounds: int) -> list[float]:
    steps = {
        "torch": functools.partial(step, original),
        "bnorm": functools.partial(step, converted),
    }
    times = timing.in_turns(steps, rounds)
    ratio = statistics.median(a / b for a, b in zip(times["torch"], times["bnorm"], strict=True))
    return [*map(statistics.median, times.values()), ratio]


def one_step(shape: Shape, last: bool, frozen: bool, rounds: int) -> list[float]:
    """The seconds of PyTorch's and of ours, and the speed-up."""
    original = _block(shape).train(not frozen).requires_grad_(not frozen)
    memory = torch.channels_last if last else torch.contiguous_format
    x, dy = (torch.randn(shape).contiguous(memory_format=memory) for _ in range(2))
    step = functools.partial(both_passes, x=x.requires_grad_(), dy=dy)
    return _speed_up(original, bt.convert(copy.deepcopy(original)), step, rounds)


def gradient_penalty(activation: type[nn.Module], shape: Shape, rounds: int) -> list[float]:
    """As `one_step` for a small critic, and then the bytes that each keeps after both passes."""
    widths = shape[1], 32, 64, 64
    blocks = (
        (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), activation())
        for a, b in itertools.pairwise(widths)
    )
    original = nn.Sequential(*itertools.chain(*blocks), nn.Conv2d(widths[-1], 1, 1))
    converted, x = bt.convert(copy.deepcopy(original)), torch.randn(shape, requires_grad=True)

    def penalty(model: nn.Module) -> Tensor:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    kept = [kept_bytes(m, functools.partial(penalty, m)) for m in (original, converted)]
    return [*_speed_up(original, converted, lambda m: penalty(m).backward(), rounds), *kept]


class _Nothing(torch.autograd.Function):
    """The least that any norm written in Python costs: a node, and two vectors of gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, weight = ctx.saved_tensors
        return dy, torch.empty_like(weight), torch.empty_like(weight)


_apply = compat.direct_apply(_Nothing)


def apply_nothing(norm: Any, x: Tensor) -> Any:
    return _apply(x, *norm._parameters.values())


def _without_norms(model: nn.Module, forward: Any = None) -> nn.Module:
    """And without the activations that follow them. With `forward`, the norms run that instead."""
    for module in [*model.modules()]:
        children = [*module.named_children()]
        for (name, child), (_, before) in zip(children, [("", None), *children], strict=False):
            if isinstance(child, nn.BatchNorm2d) and forward is not None:
                child.forward = functools.partial(forward, child)
            elif isinstance(child, nn.BatchNorm2d) or (
                isinstance(child, nn.ReLU | nn.ReLU6) and isinstance(before, nn.BatchNorm2d)
            ):
                delattr(module, name)
        if isinstance(module, nn.Conv2d):
            # Without norms, the usual weights would let the values fade until they are subnormal.
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model


def without_chains(converted: nn.Module) -> nn.Module:
    """In place, with its depthwise convolutions left to PyTorch."""
    for module in converted.modules():
        vars(module).pop(MARK, None)
    return converted


def _timing_kernels(spent: list[float]) -> Any:
    def timed(runner: Callable[..., None], *operands: Any) -> None:
        spent[0] += _timed(runner, *operands)

    bind = backends.bind
    return mock.patch.object(
        backends, "bind", lambda *given: sizes.later(functools.partial, timed, bind(*given))
    )


def time_outside_kernels(case: models.Case, rounds: int) -> list[float]:
    """The seconds that a norm and its activation add to a forward and backward pass.

    They are PyTorch's in all, ours in kernels, ours outside them, and those of an empty function.
    The last two both have autograd's own work for a node and its two parameters.
    """
    original, x = models.build(case)
    norms = sum(isinstance(module, nn.BatchNorm2d) for module in original.modules())
    bare, empty = (_without_norms(copy.deepcopy(original), f) for f in (None, apply_nothing))
    converted = without_chains(bt.convert(copy.deepcopy(original)))
    spent, rows = [0.0], []

    def step(model: nn.Module) -> float:
        model.zero_grad()
        return _timed(lambda: model(x).square().mean().backward())

    engine.forget()
    with _timing_kernels(spent):
        for _ in range(rounds):
            spent[0] = 0.0
            theirs, rest, ours, floor = map(step, (original, bare, converted, empty))
            rows.append((theirs - rest, spent[0], ours - rest - spent[0], floor - rest))
    engine.forget()
    return [statistics.median(column) / norms for column in zip(*rows, strict=True)]


def _long_forward(norms: int) -> Iterator[str]:
    yield "import torch\nclass Net(torch.nn.Module):\n    def __init__(self):"
    yield "        super().__init__()"
    yield from (f"        self.norm{i} = torch.nn.BatchNorm1d(4)" for i in range(norms))
    yield "    def forward(self, x):"
    for i in range(norms):
        yield f"        y = self.norm{i}(x)\n        y += x\n        x = torch.relu(y)"
    yield "        return x"


def converting(norms: int) -> float:
    """The seconds that `convert` takes for one `forward` that calls so many."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.py")
        path.write_text("\n".join(_long_forward(norms)))
        model = runpy.run_path(str(path))["Net"]()
        seconds = _timed(bt.convert, model)
        if bt.report(model).counts != {"fused": norms}:
            raise RuntimeError("the norms were not all fused")
    return seconds
