"""Steps with `ghost`, `renorm` and held-back updates, beside the plain norm and each one's peer."""

import copy
import functools
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

import bnorm.torch as bt
from benchmarks.real_work import models
from benchmarks.real_work.layers import Shape, both_passes
from bnorm.bench import timing

# A shape, whether its channels are last, and the length of a run.
GHOST = [
    ((16384, 128), False, 128),
    ((8192, 256), False, 512),
    ((65536, 64), False, 256),
    ((8192, 256), False, 32),
    *(((256, 64, 16, 16), last, 32) for last in (False, True)),
    *(((250, 256, 7, 7), last, 16) for last in (False, True)),
    *(((64, 64, 56, 56), last, 8) for last in (False, True)),
]
INSTANCE = [
    (shape, last)
    for shape in (
        *((1, 64, 256, 256), (4, 256, 64, 64), (16, 512, 16, 16)),
        *((2, 32, 64, 64, 64), (2, 128, 16, 16, 16)),
    )
    for last in (False, True)
] + [((16, 256, 400), False)]
RENORM = [
    ((512, 2048), False),
    ((4096, 1024), False),
    *((shape, last) for shape in ((8, 64, 56, 56), (32, 256, 14, 14)) for last in (False, True)),
]
LIMITS = 3.0, 5.0
MICRO_BATCHES = 4

_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d}
_INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


class _OverChunks(nn.Module):
    """Ghost batch norm as it is written by hand."""

    def __init__(self, norm: nn.Module, samples: int) -> None:
        super().__init__()
        self.norm, self.samples = norm, samples

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.norm(chunk) for chunk in x.split(self.samples)])


def _with_relu(norm: nn.Module) -> nn.Module:
    return nn.Sequential(norm, nn.ReLU(inplace=True))


def _ours(shape: Shape, **options: object) -> nn.Module:
    return bt.convert(_with_relu(_BATCH_NORMS[len(shape)](shape[1])), **options)


def _against_the_first(steps: Mapping[str, Callable[[], object]], rounds: int) -> list[float]:
    """The seconds of the first, and how many times as long each of the others takes."""
    first, *others = timing.in_turns(steps, rounds).values()
    ratios = ([b / a for a, b in zip(first, times, strict=True)] for times in others)
    return [statistics.median(first), *map(statistics.median, ratios)]


def _steps(shape: Shape, last: bool, blocks: list[nn.Module], rounds: int) -> list[float]:
    x, dy = (torch.randn(shape) for _ in range(2))
    if last:
        x, dy = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, dy))
    steps = (functools.partial(both_passes, block, x.requires_grad_(), dy) for block in blocks)
    return _against_the_first({str(i): step for i, step in enumerate(steps)}, rounds)


def ghost(shape: Shape, last: bool, samples: int, rounds: int) -> list[float]:
    """Against the plain norm, and the loop over chunks."""
    loop = _with_relu(_OverChunks(_BATCH_NORMS[len(shape)](shape[1]), samples))
    return _steps(shape, last, [_ours(shape, ghost=samples), _ours(shape), loop], rounds)


def instance(shape: Shape, last: bool, rounds: int) -> list[float]:
    theirs = _with_relu(_INSTANCE_NORMS[len(shape)](shape[1], affine=True))
    return _steps(shape, last, [bt.convert(copy.deepcopy(theirs), instance=True), theirs], rounds)


def renorm(shape: Shape, last: bool, rounds: int) -> list[float]:
    """With new limits on every step. Against the plain norm, and TorchRL's."""
    from torchrl.modules import BatchRenorm1d

    ours = _ours(shape, renorm=LIMITS)

    def widen_limits(block: nn.Sequential, _: object) -> None:
        vars(block[0])["renorm"] = tuple(limit + 1e-6 for limit in block[0].renorm)

    plain = _ours(shape)
    ours.register_forward_pre_hook(widen_limits)
    plain.register_forward_pre_hook(lambda *_: None)
    peer = BatchRenorm1d(shape[1], max_r=LIMITS[0], max_d=LIMITS[1], warmup_steps=0)
    return _steps(shape, last, [ours, plain, _with_relu(peer)], rounds)


def held_back(case: models.Case, rounds: int) -> list[float]:
    """A few forward and backward passes as usual, and in each of the two blocks."""
    model, x = models.build(case)
    bt.convert(model)

    def accumulate(block: Callable[[nn.Module], AbstractContextManager[None]]) -> None:
        with block(model):
            for _ in range(MICRO_BATCHES):
                model(x).square().mean().backward()

    blocks = {"usual": nullcontext, "paused": bt.pause_updates, "pooled": bt.pool_updates}
    return _against_the_first(
        {n: functools.partial(accumulate, b) for n, b in blocks.items()}, rounds
    )
