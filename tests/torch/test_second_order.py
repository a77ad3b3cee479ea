"""Gradient penalties through converted models, on the kernels."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.models import kept_bytes
from bnorm.torch.dispatch import standard
from support import blocks

pytestmark = pytest.mark.usefixtures("_one_thread")


def penalty(model, x):
    y = model(x)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return slope.square().sum() + y.sum()


@pytest.mark.parametrize("mode", ["training", "eval", "frozen"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Tanh, nn.Identity])
@pytest.mark.in_turns(2)
def test_it_matches_and_takes_no_standard_operators(activation, mode):
    model = blocks.small_resnet()
    for block in (model, *model.layers):
        block.relu = activation()
    model.train(mode == "training")
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.requires_grad_(mode != "frozen")
    x, results = blocks.images().requires_grad_(), []
    with mock.patch.object(standard, "backward", side_effect=AssertionError):
        for each in blocks.pair(model):
            leaves = [x, *(p for p in each.parameters() if p.requires_grad)]
            results.append(torch.autograd.grad(penalty(each, x), leaves))
    assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.SiLU])
def test_it_keeps_no_more_than_pytorch(activation):
    critic = nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1), nn.BatchNorm2d(16), activation(), nn.Conv2d(16, 1, 3)
    )
    x = blocks.images(size=16).requires_grad_()
    theirs, ours = (kept_bytes(m, lambda m=m: penalty(m, x)) for m in blocks.pair(critic))
    assert ours <= theirs
