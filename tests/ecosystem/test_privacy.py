"""Opacus must see a converted batch norm, since one voids its guarantee of privacy."""

import opacus
import pytest
import torch
from opacus.validators import ModuleValidator
from opacus.validators.errors import UnsupportedModuleError
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches


def small(**options):
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8, **options), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 5)).double()


def make_private(model):
    return opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        data_loader=DataLoader(TensorDataset(*batches()[0]), batch_size=4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )


@pytest.mark.parametrize("tracks", [True, False])
def test_the_norm_is_refused(tracks):
    model = small(track_running_stats=tracks)
    errors = assert_agree(lambda m: str(ModuleValidator.validate(m)), model, on_kernels=False)
    assert "BatchNorm" in errors
    with pytest.raises(UnsupportedModuleError, match="BatchNorm"):
        make_private(bt.convert(model))


def test_the_fixed_model_trains_privately():
    def train_privately(model):
        fixed = ModuleValidator.fix(model).double()
        assert type(fixed[1]) is nn.GroupNorm
        private, optimizer, _ = make_private(fixed)
        x, labels = batches()[0]
        nn.functional.cross_entropy(private(x), labels).backward()
        optimizer.step()
        return [p.grad_sample for p in fixed.parameters()], fixed.state_dict()

    assert_agree(train_privately, small(), on_kernels=False)
