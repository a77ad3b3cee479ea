"""The frozen norms that transformers defines model by model, and those that timm makes."""

import copy
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from timm.layers import freeze_batch_norm_2d, unfreeze_batch_norm_2d
from torch import nn

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches, network
from support import blocks

MODULE_OF_CLASS = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^class (\w*FrozenBatchNorm2d)\(", path.read_text("utf-8"), re.M)
}


def test_the_search_finds_transformers_classes():
    assert {"DetrFrozenBatchNorm2d", "DFineFrozenBatchNorm2d"} < MODULE_OF_CLASS.keys()


@pytest.mark.parametrize("name", MODULE_OF_CLASS)
def test_transformers_frozen_norms_are_converted(name):
    norm = getattr(importlib.import_module(MODULE_OF_CLASS[name]), name)(4)
    model = blocks.randomized(nn.Sequential(nn.Conv2d(4, 4, 1), norm, nn.ReLU()))
    assert_agree(lambda m: blocks.outcome(m, blocks.images()), model)
    assert bt.report(bt.convert(model)).counts == {"fused": 1}


def test_timm_freezes_and_unfreezes_a_converted_model():
    def freeze_and_unfreeze(model):
        x = blocks.images(3, 32)
        frozen = blocks.outcome(freeze_batch_norm_2d(model), x)
        assert not any(isinstance(m, nn.BatchNorm2d) for m in model.modules())
        return frozen, blocks.outcome(unfreeze_batch_norm_2d(model).double(), x)

    model = blocks.randomized(timm.create_model("test_efficientnet", num_classes=5))
    assert_agree(freeze_and_unfreeze, model, on_kernels=False)


def test_a_model_that_timm_froze_is_converted():
    model = blocks.randomized(timm.create_model("test_efficientnet", num_classes=5))
    assert_agree(lambda m: blocks.outcome(m, blocks.images(3, 32)), freeze_batch_norm_2d(model))
    assert not bt.report(bt.convert(model)).counts["skipped"]


def test_timm_freezes_a_bfloat16_model_whose_statistics_follow_it():
    assert_agree(
        lambda model: freeze_batch_norm_2d(model.bfloat16())(batches(1, torch.bfloat16)[0][0]),
        network().float(),
        on_kernels=False,
        prepare=lambda model: bt.convert(model, statistics="model"),
    )


def test_timms_convert_sync_batchnorm_keeps_what_a_norm_was_given():
    norms = timm.layers.BatchNormAct2d(2), nn.BatchNorm2d(2), bt.BatchNorm2d(2, renorm=(2, 1))
    model, x = bt.convert(nn.Sequential(*norms)), torch.randn(4, 2, 3, 3)
    bt.freeze(model[0]), bt.convert(model[1], ghost=2)
    twin = copy.deepcopy(model)
    model = timm.layers.convert_sync_batchnorm(model)
    torch.testing.assert_close(*((m.train()(x), m.state_dict()) for m in (model, twin)))
    assert [isinstance(norm, bt.SyncBatchNorm) for norm in model] == [True, False, True]
    assert not timm.layers.convert_sync_batchnorm(twin[0]).train().training


IMPORTED_LATER = """
import torch, bnorm.torch as bt
norms = bt.BatchNorm2d(2, ghost=2), bt.freeze(torch.nn.BatchNorm2d(2))
from timm.layers import convert_sync_batchnorm
ghost, frozen = map(convert_sync_batchnorm, norms)
assert ghost.ghost == 2 and isinstance(frozen, bt.SyncBatchNorm) and not frozen.train().training
"""


def test_it_does_so_when_timm_is_imported_later():
    done = subprocess.run([sys.executable, "-c", IMPORTED_LATER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
