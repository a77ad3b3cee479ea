"""How the tests of tools compare a converted model with its original, and that this can fail."""

import copy

import pytest
import torch
from torch.testing import assert_close

import bnorm.torch as bt
from bnorm.torch.tools import profiling
from support import blocks


def count_kernels(call):
    """The result of `call()`, and how many norms it ran forward on bnorm's kernels."""
    with torch.autograd.profiler.profile() as profile:
        result = call()
    events = profile.kineto_results.events()
    return result, sum(profiling.norms_in(event.name()) for event in events)


def assert_agree(use, model=None, *, on_kernels=True, tolerance=1e-9, prepare=bt.convert):
    """Check that `use` returns the same for a model and for a converted copy, and return that.

    Tensors are compared within the tolerance, also inside containers, and strings exactly. Pass
    `on_kernels=False` for a tool that replaces the norms or traces them.
    """
    model = network() if model is None else model
    converted = prepare(copy.deepcopy(model))
    assert bt.report(converted).counts.keys() & {"fused", "plain"}
    torch.manual_seed(0)
    expected = use(model)
    torch.manual_seed(0)
    actual, kernels = count_kernels(lambda: use(converted))
    if isinstance(expected, str):
        assert actual == expected
    else:
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert kernels or not on_kernels, "nothing ran on bnorm's kernels"
    return actual


def network():
    """A ResNet in float64 with eight norms, of which seven can be fused."""
    torch.manual_seed(0)
    return blocks.randomized(blocks.small_resnet())


def batches(count=2, dtype=torch.float64):
    """Images and labels for `network`, which are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(count, 4, 4, 6, 6, generator=generator).to(dtype)
    return list(zip(images, torch.randint(5, (count, 4), generator=generator), strict=True))


def train(model, data=None):
    """Take a step for each batch, and return the losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for x, labels in batches() if data is None else data:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def test_plain_training_agrees():
    assert_agree(lambda model: (train(model), model.state_dict()))


def test_a_different_result_is_noticed():
    def convert_wrongly(model):
        model.bn1.eps *= 2
        return bt.convert(model)

    with pytest.raises(AssertionError, match="not close"):
        assert_agree(train, prepare=convert_wrongly)


def test_a_run_without_the_kernels_is_noticed():
    with pytest.raises(AssertionError, match="nothing ran"):
        assert_agree(lambda model: train(bt.revert(model)))
