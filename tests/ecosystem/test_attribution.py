"""Captum's methods, which hook the norms and activations that `convert` would fuse."""

import pytest
from captum import attr
from torch import nn

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches
from support import blocks


class Network(nn.Module):
    """Each activation is a module that runs once, as DeepLift and LRP require."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.norm, self.relu = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()
        self.head = nn.Linear(128, 5)
        blocks.randomized(self).eval()

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.relu(self.norm(self.conv(x)) + x).flatten(1))


METHODS = {
    "DeepLift": attr.DeepLift,
    "LRP": attr.LRP,
    "guided backpropagation": attr.GuidedBackprop,
    "integrated gradients": attr.IntegratedGradients,
    "GradCAM at a convolution": lambda model: attr.LayerGradCam(model, model.conv),
    "GradCAM at a norm": lambda model: attr.LayerGradCam(model, model.norm),
    "GradCAM at an activation": lambda model: attr.LayerGradCam(model, model.stem[2]),
}


@pytest.mark.parametrize("method", METHODS)
def test_attributions_agree(method):
    def attribute(model):
        x, labels = batches()[0]
        return METHODS[method](model).attribute(x.requires_grad_(), target=labels)

    assert assert_agree(attribute, Network()).any()


def test_fusion_returns_when_the_hooks_are_gone():
    model, (x, labels) = bt.convert(Network()), batches()[0]
    attr.DeepLift(model).attribute(x.requires_grad_(), target=labels)
    assert bt.report(model).counts == {"fused": 2}
    assert not blocks.operators(lambda: model(x))
