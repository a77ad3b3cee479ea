"""Steps of a few PyTorch layers, which take turns in one process."""

import copy
import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

import bnorm.torch as bt
from benchmarks import zoo
from bnorm.bench import heaps, timing
from bnorm.bench.figures import Row

Shape = tuple[int, ...]


def named(shape: Shape, last: bool = False) -> str:
    return "x".join(map(str, shape)) + ", channels last" * last


def norm(shape: Shape, kind: str = "BatchNorm", **options: object) -> nn.Module:
    """PyTorch's layer for inputs of this shape."""
    return getattr(nn, f"{kind}{max(len(shape) - 2, 1)}d")(shape[1], **options)


def with_relu(layer: nn.Module) -> nn.Module:
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def pair(original: nn.Module, **options: object) -> dict[str, nn.Module]:
    return {"torch": original, "bnorm": bt.convert(copy.deepcopy(original), **options)}


def both_passes(block: nn.Module, x: Tensor, dy: Tensor) -> None:
    leaves = [t for t in (x, *block.parameters()) if t.requires_grad]
    torch.autograd.grad(block(x), leaves, dy)


def steps(blocks: Mapping[str, nn.Module], shape: Shape, last: bool, rounds: int) -> Row:
    """Times each block's forward and backward pass, on the same tensors."""
    x = torch.randn(shape)
    x = (zoo.with_channels_last(x) if last else x).requires_grad_()
    heaps.touch(x.nbytes)
    dy = torch.randn_like(blocks["bnorm"](x))
    calls = {name: functools.partial(both_passes, block, x, dy) for name, block in blocks.items()}
    return {"seconds": timing.in_turns(calls, rounds)}
