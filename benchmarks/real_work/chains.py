"""Norm, activation, depthwise convolution, norm, activation: the real layers of some networks."""

import copy
import functools
import statistics
from typing import Any, NamedTuple

import torch
from torch import nn

import bnorm.torch as bt
from benchmarks.real_work import layers, models
from bnorm.bench import timing
from bnorm.torch.fusion.chains import is_depthwise

NETWORKS = {
    "torchvision:mobilenet_v2": nn.ReLU6,
    "torchvision:efficientnet_b0": nn.SiLU,
    "torchvision:mnasnet1_0": nn.ReLU,
    "torchvision:mobilenet_v3_large": nn.Hardswish,
}
INPUT = (16, 3, 224, 224)


class Layer(NamedTuple):
    shape: tuple[int, ...]
    size: int
    stride: int
    activation: type[nn.Module]


def layers_of(network: str) -> list[Layer]:
    """Each different one once."""
    model, x = models.build(models.Case(network, (1, *INPUT[1:])))
    found = {}

    def note(conv: Any, inputs: Any) -> None:
        shape = INPUT[0], *inputs[0].shape[1:]
        found[Layer(shape, conv.kernel_size[0], conv.stride[0], NETWORKS[network])] = None

    for conv in filter(is_depthwise, model.modules()):
        conv.register_forward_pre_hook(note)
    model.eval()(x)
    return [*found]


def speed_ups(layer: Layer, channels_last: bool, rounds: int) -> tuple[float, float]:
    """Of a training step over PyTorch's: with the norms fused alone, and as a chain."""
    shape, size, stride, activation = layer
    channels = shape[1]
    conv = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=False)
    first, second = ((nn.BatchNorm2d(channels), activation(inplace=True)) for _ in range(2))
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    original = nn.Sequential(*first, conv, *second).to(memory_format=memory_format)
    apart, chain = (bt.convert(copy.deepcopy(original)) for _ in range(2))
    layers.without_chains(apart)
    x = torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()
    dy = torch.randn_like(original(x))
    blocks = {"torch": original, "apart": apart, "chain": chain}
    steps = {
        name: functools.partial(layers.both_passes, block, x, dy) for name, block in blocks.items()
    }
    times = timing.in_turns(steps, rounds)
    ratios = (
        [a / b for a, b in zip(times["torch"], times[n], strict=True)] for n in ("apart", "chain")
    )
    fused_alone, as_chain = map(statistics.median, ratios)
    return fused_alone, as_chain
