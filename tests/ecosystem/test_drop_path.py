"""Each library's drop path joins the norm before it."""

import pytest
import timm.layers
import torchvision.ops
from monai.networks import layers
from monai.networks.nets.efficientnet import drop_connect
from torch import nn
from transformers.models.timesformer.modeling_timesformer import TimesformerDropPath

from support.recipes import Dropped
from support.regions import check, pair


class DropConnect(nn.Module):
    def forward(self, x):
        return drop_connect(x, 0.3, self.training)


@pytest.mark.parametrize(
    "drop",
    [
        timm.layers.DropPath(0.3),
        torchvision.ops.StochasticDepth(0.3, "row"),
        layers.DropPath(0.3),
        DropConnect(),
        TimesformerDropPath(0.3),
    ],
    ids=["timm", "torchvision", "monai", "monai_efficientnet", "transformers"],
)
def test_it_is_one_call_with_the_same_numbers(drop):
    model = Dropped()
    model.drop = drop
    assert check(*pair(model)) == ["norm_factor_add"]
