"""Tensor subclasses that only carry metadata run on the kernels, and others have their way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks


class Bare(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    """As in medical imaging: results take the tag of the first such argument."""

    tag = None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and result.tag is None:
            result.tag = next((a.tag for a in args if isinstance(a, cls)), None)
        return result


class Unwrapping(torch.Tensor):
    """As in torchvision's transforms: results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def doubling(*functions):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func in functions else result

    return Doubling


def results(model, x, cls):
    leaf = x.clone().requires_grad_()
    given = leaf.as_subclass(cls)
    given.tag = "scan 7"
    y = model(given)
    gradients = torch.autograd.grad(y.square().sum(), [leaf, *model.parameters()])
    tensors = [t.as_subclass(torch.Tensor) for t in (y, *gradients, *model.buffers())]
    return (type(y), getattr(y, "tag", None)), tensors


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("cls", [Bare, Tagged, Unwrapping])
def test_metadata_passes_through_fused_blocks(cls, training):
    x, models = blocks.images(), [m.train(training) for m in blocks.pair(blocks.small_resnet())]
    (kind, expected), (found, actual) = (results(model, x, cls) for model in models)
    assert found == kind
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    assert not blocks.operators(lambda: models[1](x.as_subclass(cls)))


def test_every_feature_takes_them():
    x, residual = torch.randn(2, 4, 6, 3)
    options = {"mask": torch.rand(4, 6, 1) < 0.8, "axis": -1, "activation": lambda v: v * v}
    expected = bt.batch_norm(x, None, None, training=True, residual=residual, **options)
    x, residual = x.as_subclass(Tagged), residual.as_subclass(Tagged)
    x.tag = "scan 7"
    y = bt.batch_norm(x, None, None, training=True, residual=residual, **options)
    assert (type(y), y.tag) == (Tagged, "scan 7")
    assert torch.equal(y, expected)


@pytest.mark.parametrize("functions", [[F.batch_norm], [F.relu]], ids=["norm", "activation"])
def test_one_that_computes_in_its_own_way(functions):
    cls, x = doubling(*functions), blocks.images()
    models = blocks.pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    (_, expected), (_, actual) = (results(model, x, cls) for model in models)
    assert_close(actual, expected)


class AddsTo(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, other):
        return (other + self.norm(x)).relu(), (self.norm(x) + other).relu()


def test_a_sum_takes_the_metadata_of_its_left_side():
    x, other = (t.as_subclass(Tagged) for t in torch.randn(2, 4, 3))
    x.tag, other.tag = "x", "other"
    assert [y.tag for y in bt.convert(AddsTo())(x, other)] == ["other", "x"]
