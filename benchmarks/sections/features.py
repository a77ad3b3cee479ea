"""Steps with each of the norm's options, beside PyTorch's way and bnorm's plain norm.

`plain` is bnorm's step with ReLU and without the option, or on a known shape. For ghost norm
`torch` is a loop over chunks, and for renorm it is TorchRL's layer. Masks have lengths from half to
all of the axis. Synchronized ranks are two processes of one thread, over gloo on loopback.
Held-back updates cover four passes of an MLP.
"""

import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import bnorm.torch as bt
from benchmarks import blocks, peers, zoo
from benchmarks.blocks import Shape, named, norm, pair, steps, with_relu
from benchmarks.sections import Trial
from bnorm.bench import heaps, processes, timing
from bnorm.bench.figures import Row
from bnorm.utilities import system

RUN = 32
RENORM_LIMITS = 3.0, 5.0
MICRO_BATCHES = 4
SYNCHRONIZED_STEPS_IN_A_TURN = 50
NEW_SHAPES_IN_A_ROUND = 20


def _converted(shape: Shape, **options: object) -> nn.Module:
    return bt.convert(with_relu(norm(shape)), **options)


class _Calling(nn.Module):
    """A layer, called in some special way."""

    def __init__(self, layer: nn.Module, how: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, x: Tensor) -> Tensor:
        return self.how(self.layer, x)


def _plain(shape: Shape, last: bool, rounds: int) -> Row:
    return steps(pair(with_relu(norm(shape))), shape, last, rounds)


def _activated(activation: type[nn.Module], shape: Shape, last: bool, rounds: int) -> Row:
    both = pair(nn.Sequential(norm(shape), activation()))
    return steps(both | {"plain": _converted(shape)}, shape, last, rounds)


class _Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.5 * x)


class _Recipe(nn.Module):
    """A norm with a step of `docs/regions.md`. The input is the residual too."""

    def __init__(self, step: str, shape: Shape) -> None:
        from torchvision.ops import StochasticDepth

        super().__init__()
        self.step, self.norm, self.other = step, norm(shape), norm(shape)
        self.drop, self.relu = StochasticDepth(0.2, "row"), nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.step == "drop path":
            return self.relu(self.drop(self.norm(x)) + x)
        if self.step == "two norms":
            return self.relu(self.norm(x) + self.other(x))
        return self.relu(self.norm(x)) + x


def _recipe(step: str, shape: Shape, last: bool, rounds: int) -> Row:
    block = _Recipe(step, shape)
    block.other.requires_grad_(step == "two norms")
    return steps(pair(block) | {"plain": _converted(shape)}, shape, last, rounds)


def _frozen(shape: Shape, last: bool, rounds: int) -> Row:
    return steps(pair(with_relu(norm(shape)).eval().requires_grad_(False)), shape, last, rounds)


def _ghost(shape: Shape, last: bool, rounds: int) -> Row:
    loop = _Calling(norm(shape), lambda layer, x: torch.cat([*map(layer, x.split(RUN))]))
    ours = {"plain": _converted(shape), "bnorm": _converted(shape, ghost=RUN)}
    return steps({"torch": with_relu(loop), **ours}, shape, last, rounds)


def _instance(shape: Shape, last: bool, rounds: int) -> Row:
    theirs = with_relu(norm(shape, "InstanceNorm", affine=True))
    return steps(pair(theirs, instance=True), shape, last, rounds)


def _renorm(shape: Shape, last: bool, rounds: int) -> Row:
    from torchrl.modules import BatchRenorm1d

    def widening(block: Any, x: Tensor) -> Tensor:
        block[0].renorm = tuple(limit + 1e-6 for limit in block[0].renorm)
        return block(x)

    most_r, most_d = RENORM_LIMITS
    contenders = {
        "torch": with_relu(BatchRenorm1d(shape[1], max_r=most_r, max_d=most_d, warmup_steps=0)),
        "plain": _converted(shape),
        "bnorm": _Calling(_converted(shape, renorm=RENORM_LIMITS), widening),
    }
    return steps(contenders, shape, last, rounds)


def _masked(shape: Shape, last: bool, rounds: int) -> Row:
    samples, channels, length = shape
    lengths = torch.linspace(length // 2, length, samples).long()

    def masking(block: nn.Module, x: Tensor) -> Tensor:
        with bt.mask(block, lengths):
            return block(x)

    plain, ours = (bt.Fused(bt.BatchNorm1d(channels, axis=-1 if last else 1), "relu") for _ in "12")
    in_memory = (samples, length, channels) if last else shape
    return steps({"plain": plain, "bnorm": _Calling(ours, masking)}, in_memory, False, rounds)


def _rank(store: str, rank: int, shape: Shape, rounds: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    turns = {}
    for name, kind in (("plain", bt.BatchNorm2d), ("bnorm", bt.SyncBatchNorm)):
        step = functools.partial(blocks.both_passes, bt.Fused(kind(shape[1]), "relu"), x, dy)
        step()
        # The ranks must make the same number of calls, so a turn cannot go by the clock.
        turns[name] = functools.partial(
            timing.queued, step, SYNCHRONIZED_STEPS_IN_A_TURN, dist.barrier
        )
    times = timing.in_rounds(turns, rounds)
    yield {"seconds": {name: [both for both, _ in own] for name, own in times.items()}}


def _synchronized(shape: Shape, last: bool, rounds: int) -> Row:
    environment = heaps.ENVIRONMENTS["reused"] | {"GLOO_SOCKET_IFNAME": system.LOOPBACK_INTERFACE}
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        first, second = (
            processes.started(functools.partial(_rank, store, rank, shape, rounds), environment)
            for rank in range(2)
        )
        with first as rows, second:
            return next(rows)


def _gradient_penalty(shape: Shape, last: bool, rounds: int) -> Row:
    widths = shape[1], 32, 64, 64
    layers = (
        (nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.LeakyReLU())
        for before, after in itertools.pairwise(widths)
    )
    critics = pair(nn.Sequential(*itertools.chain(*layers), nn.Conv2d(widths[-1], 1, 1)))
    x = torch.randn(shape, requires_grad=True)

    def step(critic: nn.Module) -> None:
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()

    calls = {name: functools.partial(step, critic) for name, critic in critics.items()}
    return {"seconds": timing.in_turns(calls, rounds)}


def _held_back(
    block: Callable[..., AbstractContextManager[Any]], shape: Shape, last: bool, rounds: int
) -> Row:
    model, x = zoo.build(zoo.Model("plain", "mlp", shape))
    bt.convert(model)

    def accumulate(within: Callable[..., AbstractContextManager[Any]]) -> None:
        with within(model):
            for _ in range(MICRO_BATCHES):
                peers.loss_of(model(x)).backward()

    calls = {"plain": lambda: accumulate(nullcontext), "bnorm": lambda: accumulate(block)}
    return {"seconds": timing.in_turns(calls, rounds)}


def _evaluated(shape: Shape, last: bool, rounds: int) -> Row:
    x = torch.randn(shape)
    calls = {name: functools.partial(b, x) for name, b in pair(norm(shape).eval()).items()}
    return {"seconds": timing.in_turns(calls, rounds)}


def _new_shapes(shape: Shape, last: bool, rounds: int) -> Row:
    """The first axis of a matrix, or the last of another tensor, grows with every call."""
    original, converted = pair(with_relu(norm(shape))).values()
    heaps.touch(torch.empty(shape).nbytes)
    growths = itertools.count(1)

    def turn() -> tuple[float, float, float]:
        grown = [*shape]
        grown[0 if len(shape) == 2 else -1] += next(growths)
        x, dy = torch.randn(grown, requires_grad=True), torch.randn(grown)
        # The first call only brings the tensors into the cache.
        _, new, theirs, known = (
            timing.burst(functools.partial(blocks.both_passes, block, x, dy))
            for block in (original, converted, original, converted)
        )
        return theirs, known, new

    times = [
        [*map(statistics.median, zip(*(turn() for _ in range(NEW_SHAPES_IN_A_ROUND)), strict=True))]
        for _ in range(rounds)
    ]
    return {
        "seconds": dict(zip(("torch", "plain", "bnorm"), zip(*times, strict=True), strict=True))
    }


def _in_both_layouts(*shapes: Shape) -> list[tuple[Shape, bool]]:
    return [(shape, last) for shape in shapes for last in (False, True) if shape[2:] or not last]


def _as_given(*shapes: Shape) -> list[tuple[Shape, bool]]:
    return [(shape, False) for shape in shapes]


_SMALL_AND_LARGE = _in_both_layouts((8, 32, 8, 8), (32, 64, 56, 56))
# Each group's measurement, and its shapes with whether their channels lie last in memory.
GROUPS = {
    "SiLU": (functools.partial(_activated, nn.SiLU), _in_both_layouts((32, 64, 56, 56))),
    "GELU": (functools.partial(_activated, nn.GELU), _in_both_layouts((32, 64, 56, 56))),
    "PReLU": (functools.partial(_activated, nn.PReLU), _SMALL_AND_LARGE),
    "Swish as a formula": (functools.partial(_activated, _Swish), _SMALL_AND_LARGE),
    "Drop path, add and ReLU": (functools.partial(_recipe, "drop path"), _SMALL_AND_LARGE),
    "ReLU, then add": (functools.partial(_recipe, "later add"), _SMALL_AND_LARGE),
    "Two norms, add and ReLU": (functools.partial(_recipe, "two norms"), _SMALL_AND_LARGE),
    "Few rows": (_plain, _as_given((4, 200_000), (2, 50_000), (16, 100_000))),
    "Frozen": (_frozen, _in_both_layouts((8, 64, 56, 56), (8, 512, 7, 7))),
    "Ghost": (_ghost, _in_both_layouts((8192, 256), (256, 64, 16, 16), (250, 256, 7, 7))),
    "Instance": (
        _instance,
        _in_both_layouts((1, 64, 256, 256), (16, 512, 16, 16), (2, 128, 16, 16, 16)),
    ),
    "Renorm": (_renorm, _in_both_layouts((4096, 1024), (8, 64, 56, 56))),
    "Masked": (_masked, _in_both_layouts((32, 256, 500), (64, 512, 50))),
    "Synchronized": (_synchronized, _as_given((16, 128, 28, 28))),
    "Gradient penalty": (_gradient_penalty, _as_given((8, 3, 32, 32), (32, 3, 128, 128))),
    "`pause_updates`": (functools.partial(_held_back, bt.pause_updates), _as_given((16, 256))),
    "`pool_updates`": (functools.partial(_held_back, bt.pool_updates), _as_given((16, 256))),
    "A tiny norm in eval mode, with gradients": (_evaluated, _as_given((8, 64))),
    "New shapes": (_new_shapes, _as_given((400, 64), (3000, 128), (4, 64, 100), (2, 32, 20, 20))),
}


def trials() -> Iterator[Trial]:
    for group, (measure, cases) in GROUPS.items():
        for shape, last in cases:
            yield Trial(group, named(shape, last), functools.partial(measure, shape, last))
