"""The host's time for a converted model on a device without kernels, such as a T4 or Apple's GPUs.

CPU tensors stand in for the device's. They are so small that a step is all Python and dispatch,
which is what a GPU's host pays too. A real launch adds its own time to every operator.
"""

import copy
import functools
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.models import resnet50

import bnorm.torch as bt
from benchmarks.sections import Trial
from bnorm.bench import timing
from bnorm.bench.figures import Row
from bnorm.torch.dispatch import devices

# Every layer has this many times fewer channels than ResNet-50's.
THINNING = 32
SHAPE = 2, 3, 8, 8
STEPS_IN_A_ROUND = 40


def _thin_resnet() -> nn.Module:
    """ResNet-50's modules and code, with next to no arithmetic."""
    model: nn.Module = resnet50(num_classes=2)
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, nn.BatchNorm2d(layer.num_features // THINNING))
        elif isinstance(layer, nn.Conv2d):
            inputs = SHAPE[1] if name == "conv1" else layer.in_channels // THINNING
            thin = nn.Conv2d(inputs, layer.out_channels // THINNING, 1, layer.stride[0], bias=False)
            model.set_submodule(name, thin)
        elif isinstance(layer, nn.Linear):
            model.set_submodule(name, nn.Linear(layer.in_features // THINNING, 2))
    return model


@contextmanager
def _cpu_as_a_gpu_without_triton() -> Iterator[None]:
    """PyTorch runs on one thread and without oneDNN, whose set-up would hide the host's share."""
    state: dict[str, Any] = {"_triton_obstacles": {}, "_warned_of": set(), "unserved": set()}
    threads = torch.get_num_threads()
    with (
        mock.patch.multiple(devices, _is_gpu=lambda device: True, _HAS_TRITON=False, **state),
        warnings.catch_warnings(action="ignore"),
        torch.backends.mkldnn.flags(enabled=False),
    ):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _step(model: nn.Module, x: Tensor) -> None:
    with torch.set_grad_enabled(model.training):
        y = model(x)
    if model.training:
        torch.autograd.grad(y.sum(), [*model.parameters()])


def _measure(training: bool, rounds: int) -> Row:
    plain, x = _thin_resnet().train(training), torch.randn(SHAPE)
    models = {
        "plain": plain,
        "unguarded": bt.convert(copy.deepcopy(plain), skip_nonfinite=False),
        "guarded": bt.convert(copy.deepcopy(plain)),
    }
    turns = {
        name: functools.partial(timing.queued, functools.partial(_step, model, x), 1, lambda: None)
        for name, model in models.items()
    }
    with _cpu_as_a_gpu_without_triton():
        times = timing.in_rounds(turns, rounds * STEPS_IN_A_ROUND)
    theirs, ours, guarded = (statistics.median(host for _, host in times[name]) for name in models)
    norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in plain.modules())
    figures = {"PyTorch (ms)": theirs * 1e3, "bnorm (%)": 100 * guarded / theirs}
    if training:
        figures["With `skip_nonfinite=False` (%)"] = 100 * ours / theirs
        figures["The guard, for each norm (us)"] = (guarded - ours) * 1e6 / norms
    return {"figures": figures}


def trials() -> Iterator[Trial]:
    for group, training in (("A training step", True), ("Inference", False)):
        yield Trial(group, "ResNet-50", functools.partial(_measure, training))
