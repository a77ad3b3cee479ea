"""Comparing a converted model with its original, and listing the kernels' calls that it makes."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import bnorm.torch as bt
from bnorm.torch.dispatch import calls

FORMATS = [torch.contiguous_format, torch.channels_last]


@contextmanager
def forward_calls():
    """The names of the forward calls of the kernels. A lone norm's is empty."""
    names, run = [], calls.TensorCall.run

    def listing(call, *arguments):
        if call.name.endswith("forward"):
            names.append(call.name.removeprefix("bnorm::").removesuffix("forward").rstrip("_"))
        return run(call, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls.TensorCall, "run", listing)
        yield names


def unit(inputs, outputs, size=1, activation=nn.ReLU6, **settings):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, **settings)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def pair(model, **options):
    torch.manual_seed(0)
    model = model.double()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -1, 1.5)
    return model, bt.convert(copy.deepcopy(model), **options)


def sample(*shape):
    return torch.randn(shape or (3, 12, 7, 6), dtype=torch.float64)


def trained(model, x, run=None, needs_dx=True):
    x = x.clone().requires_grad_(needs_dx)
    model.zero_grad()
    torch.manual_seed(1)
    y = (model if run is None else run)(x)
    y.sin().sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()], model.state_dict()


def check(original, converted, x=None, run=None, needs_dx=True, same_strides=True):
    """Two steps, as the second takes another road. Returns the forward calls of one."""
    x = sample() if x is None else x
    for _ in range(2):
        expected = trained(original, x, None, needs_dx)
        with forward_calls() as names:
            actual = trained(converted, x, run, needs_dx)
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-7)
        assert actual[0].stride() == expected[0].stride() or x.dim() == 5 or not same_strides
    return names


def check_inference(original, converted, x):
    with torch.no_grad(), forward_calls() as names:
        torch.testing.assert_close(converted.eval()(x), original.eval()(x), rtol=1e-9, atol=1e-9)
    return names
