"""A converted mobile network's training step against the plain one's, on whatever system runs this.

    python -m support.mobile_step

It needs only PyTorch. It also fails if a fast path is lost, which the results alone would not show.
"""

import copy
import platform
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import bnorm.torch as bt
from bnorm.backends.cpu import settings
from bnorm.backends.cpu.runtime import pool
from bnorm.torch import compat
from bnorm.torch.dispatch import calls, facts, threads

# Each has its channels, its depthwise kernel's size and stride, and its activation.
BLOCKS = [
    (24, 3, 2, nn.ReLU6),
    (24, 3, 1, nn.ReLU6),
    (40, 5, 2, nn.Hardswish),
    (40, 5, 1, nn.Hardswish),
    (64, 3, 2, nn.SiLU),
    (64, 3, 1, nn.SiLU),
]
CLASSES = 10
THREADS = 3
# Relative errors, in the norm of all of a part's values. In float32, a value that rounding moves
# across an activation's kink changes its gradient altogether, in PyTorch as in bnorm.
TOLERANCES = {
    torch.float64: {"output": 1e-12, "statistics": 1e-12, "gradients": 1e-11},
    torch.float32: {"output": 1e-5, "statistics": 1e-6, "gradients": 5e-3},
}


def _unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.Identity):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, size, stride, activation):
        super().__init__()
        wide = 4 * inputs
        self.has_shortcut = stride == 1
        self.body = nn.Sequential(
            _unit(inputs, wide, activation=activation),
            _unit(wide, wide, size, stride, wide, activation),
            _unit(wide, outputs),
        )

    def forward(self, x):
        return x + self.body(x) if self.has_shortcut else self.body(x)


def network():
    layers, channels = [_unit(3, 16, 3, 2, activation=nn.ReLU6)], 16
    for block in BLOCKS:
        layers.append(InvertedResidual(channels, *block))
        channels = block[0]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


def step(model, images, labels):
    output = model(images)
    F.cross_entropy(output, labels).backward()
    parts = {
        "output": [output.detach()],
        "statistics": [buffer for buffer in model.buffers() if buffer.is_floating_point()],
        "gradients": [parameter.grad for parameter in model.parameters()],
    }
    return {name: torch.cat([t.flatten() for t in part]).double() for name, part in parts.items()}


def watched_step(model, images, labels):
    """The step of a converted model, which must run every depthwise convolution itself."""
    run = calls.TensorCall.run
    with mock.patch.object(calls.TensorCall, "run", autospec=True, side_effect=run) as watched:
        found = step(bt.convert(model), images, labels)
    names = Counter(call.args[0].name for call in watched.call_args_list)
    for direction in ("forward", "backward"):
        joined = sum(
            n * name.count("depthwise_norm") for name, n in names.items() if direction in name
        )
        assert joined == len(BLOCKS), names
    return found


def check():
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    original, labels = network(), torch.randint(CLASSES, (8,))
    images = torch.randn(len(labels), 3, 64, 64)
    exact = step(copy.deepcopy(original).double(), images.double(), labels)
    for dtype, tolerances in TOLERANCES.items():
        for layout in (torch.contiguous_format, torch.channels_last):
            model = copy.deepcopy(original).to(dtype, memory_format=layout)
            given = images.to(dtype, memory_format=layout), labels
            plain, converted = step(copy.deepcopy(model), *given), watched_step(model, *given)
            for part, expected in exact.items():
                theirs, ours = (
                    (s[part] - expected).norm() / expected.norm() for s in (plain, converted)
                )
                print(f"{dtype}, {layout}, {part}: off by {ours:.1e}, and PyTorch by {theirs:.1e}")
                assert ours < tolerances[part]
    assert not compat.missing, compat.missing
    assert facts.read is not facts._read_in_python, "Python reads the tensors"
    assert threads.executor.cache_info().currsize, "every kernel ran on one thread"
    assert not pool._pools, "bnorm started threads of its own"
    machine = f"{platform.system()}, {platform.machine()}, {settings.target().name}"
    print(f"The step agrees on {machine}, on the threads of torch {torch.__version__}")


if __name__ == "__main__":
    check()
