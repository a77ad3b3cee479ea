"""Models to convert, and the comparison of a converted one with its original."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import bnorm.torch as bt

_UNFUSED = ("relu", "hardtanh", "silu", "gelu", "mish", "elu", "sigmoid", "tanh", "batch_norm")


def operators(call):
    """Which of the operators that could have been fused run in `call`, and how often."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        call()
    outermost = [e for e in profile.function_events if e.cpu_parent is None]
    names = (
        e.name.removeprefix("aten::").rstrip("_")
        for e in outermost
        if e.input_shapes and e.input_shapes[0]
    )
    return Counter(name for name in names if name == "add" or name.endswith(_UNFUSED))


def randomized(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    return model.double()


def outcome(model, x, run=None):
    """The outputs, every gradient and every buffer."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if run is None else run)(x.clone())
    outputs = list(y) if isinstance(y, tuple) else [getattr(y, "logits", y)]
    sum((out * torch.randn(out.shape, dtype=out.dtype)).sum() for out in outputs).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return outputs, x.grad, gradients, dict(model.state_dict())


def assert_same(original, converted, x, run=None, tol=1e-9):
    for training in (True, False):
        expected = outcome(original.train(training), x)
        actual = outcome(converted.train(training), x, run)
        torch.testing.assert_close(actual, expected, rtol=tol, atol=tol)


def pair(model):
    original = randomized(model)
    return original, bt.convert(copy.deepcopy(original))


def cloned(module):
    """As meta-learning libraries clone a module, through its `__dict__`."""
    twin = object.__new__(type(module))
    twin.__dict__ = dict(vars(module))
    twin._parameters, twin._buffers = copy.deepcopy((module._parameters, module._buffers))
    twin._modules = {name: child and cloned(child) for name, child in module._modules.items()}
    return twin


def images(channels=4, size=6):
    return torch.randn(3, channels, size, size, dtype=torch.float64)


class Bottleneck(nn.Module):
    """In torchvision's manner: one in-place ReLU, `+=`, and the shortcut computed last."""

    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = (
            nn.Conv2d(width, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1 or inputs != 4 * width:
            projection = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(4 * width))

    def forward(self, x):
        identity = x
        out = self.conv1(x)
        out = self.bn1(out)
        out = self.relu(out)
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.conv3(out)
        out = self.bn3(out)
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, depths=(3, 4, 6, 3), width=4):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        blocks, inputs = [], width
        for stage, depth in enumerate(depths):
            for i in range(depth):
                blocks.append(Bottleneck(inputs, width << stage, 2 if stage and not i else 1))
                inputs = 4 * width << stage
        self.layers, self.fc = nn.Sequential(*blocks), nn.Linear(inputs, 5)

    def _forward_impl(self, x):
        x = self.conv1(x)
        x = self.bn1(x)
        x = self.relu(x)
        x = F.adaptive_avg_pool2d(self.layers(x), 1)
        return self.fc(torch.flatten(x, 1))

    def forward(self, x):
        return self._forward_impl(x)


def small_resnet():
    return ResNet((2,), 2)


class DoublingNorm(nn.BatchNorm1d):
    """A stored pickle names this class."""

    def forward(self, x):
        return super().forward(2 * x)


bt.register(DoublingNorm, calls_super=True)


def after_the_norm(entry):
    """The add and the activation that a report's entry is fused with, without any convolution."""
    steps = entry.detail.partition(";")[0].partition(" in ")[0].replace(", ", " + ").split(" + ")
    own = [step for step in steps if step != "norm" and not step.startswith(_CONVOLUTIONS)]
    return " + ".join(own) if entry.status == "fused" else ""


_CONVOLUTIONS = ("pointwise ", "depthwise ", "linear ")
