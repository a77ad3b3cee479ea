"""Pruning, which masks a norm's parameters or cuts channels out of it after `convert`."""

import torch_pruning
from torch import nn
from torch.nn.utils import prune

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches, count_kernels, network, train

X = batches()[0][0]


def test_masking_weights_and_making_that_permanent():
    def mask(model):
        layers = [m for m in model.modules() if type(m) in (nn.Conv2d, nn.BatchNorm2d)]
        prune.global_unstructured([(m, "weight") for m in layers], prune.L1Unstructured, amount=0.2)
        prune.l1_unstructured(model.bn1, "weight", amount=1)
        losses = train(model)
        for layer in layers:
            prune.remove(layer, "weight")
        assert not model.bn1.weight.all()
        return losses, train(model), model.state_dict()

    assert_agree(mask)


def cut_channels(model):
    """The model trains first, so that bnorm has met it at its old sizes."""
    train(model)
    importance = torch_pruning.importance.BNScaleImportance()
    options = {"pruning_ratio": 0.5, "ignored_layers": [model.fc]}
    torch_pruning.pruner.MetaPruner(model, X, importance, **options).step()
    assert model.layers[0].bn3.num_features == 4
    return model.train()


def test_cutting_channels():
    assert_agree(lambda model: (train(cut_channels(model)), model.state_dict()))


def test_a_model_with_fewer_channels_still_runs_on_the_kernels():
    model = cut_channels(bt.convert(network()))
    assert count_kernels(lambda: model(X))[1] == 8
    assert bt.report(model).counts["fused"] == 8
