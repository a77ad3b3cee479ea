"""Norm, activation, depthwise convolution, norm, activation: the real layers of some networks.

Each different depthwise layer of a network at 224 px is one case. No result is checked.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import blocks, zoo
from benchmarks.sections import Trial
from bnorm.bench.figures import Row

# Each of torchvision's networks, with its activation. The first two are published.
NETWORKS = {
    "mobilenet_v2": nn.ReLU6,
    "efficientnet_b0": nn.SiLU,
    "mnasnet1_0": nn.ReLU,
    "mobilenet_v3_large": nn.Hardswish,
}
INPUT = (16, 3, 224, 224)


class Layer(NamedTuple):
    shape: blocks.Shape
    size: int
    stride: int
    activation: type[nn.Module]


def _layers_of(network: str) -> list[Layer]:
    """Each different one once."""
    model, x = zoo.build(zoo.Model("torchvision", network, (1, *INPUT[1:])))
    found = {}

    def note(conv: Any, inputs: Any) -> None:
        shape = INPUT[0], *inputs[0].shape[1:]
        found[Layer(shape, conv.kernel_size[0], conv.stride[0], NETWORKS[network])] = None

    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.groups == conv.in_channels:
            conv.register_forward_pre_hook(note)
    model.eval()(x)
    return [*found]


def _measure(layer: Layer, last: bool, rounds: int) -> Row:
    shape, size, stride, activation = layer
    channels = shape[1]
    conv = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=False)
    first, second = ((nn.BatchNorm2d(channels), activation(inplace=True)) for _ in range(2))
    layout = torch.channels_last if last else torch.contiguous_format
    original = nn.Sequential(*first, conv, *second).to(memory_format=layout)
    return blocks.steps(blocks.pair(original), shape, last, rounds)


def trials() -> Iterator[Trial]:
    for number, network in enumerate(NETWORKS):
        for layer in _layers_of(network):
            case = (
                f"{network} {blocks.named(layer.shape)}, size {layer.size}, stride {layer.stride}"
            )
            for group, last in (("Step, channels first", False), ("Step, channels last", True)):
                yield Trial(group, case, functools.partial(_measure, layer, last), number >= 2)
