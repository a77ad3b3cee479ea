"""Blocks with the steps that real recipes put after a norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12


def drop_path(x, rate, training):
    if rate == 0 or not training:
        return x
    kept = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - rate)
    return x * kept.div_(1 - rate)


class DropPath(nn.Module):
    rate = 0.4

    def forward(self, x):
        return drop_path(x, self.rate, self.training)


class Swish(nn.Module):
    def __init__(self, alpha=1.0):
        super().__init__()
        self.alpha = alpha

    def forward(self, x):
        return x * torch.sigmoid(self.alpha * x)


class Tail(nn.Module):
    """A norm on a dense or a pointwise convolution's result. Each subclass goes on from there."""

    def __init__(self, size=3, slopes=WIDTH, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, size, padding="same"), norm(WIDTH)
        self.other, self.drop, self.prelu = norm(WIDTH), DropPath(), nn.PReLU(slopes)


class Dropped(Tail):
    def forward(self, x):
        return self.drop(self.norm(self.conv(x))) + x


class DroppedAndActivated(Tail):
    def forward(self, x):
        y = drop_path(self.norm(self.conv(x)), 0.3, self.training)
        y += x
        return F.relu(y)


class ActivatedAndDropped(Tail):
    def forward(self, x):
        return x + self.drop(self.prelu(self.norm(self.conv(x))))


class Leaky(Tail):
    def forward(self, x):
        return self.prelu(self.norm(self.conv(x)))


class LeakySum(Tail):
    def forward(self, x):
        shortcut = x.cos()
        return F.prelu(self.drop(self.norm(self.conv(x))) + shortcut, self.prelu.weight)


class AddedLast(Tail):
    def forward(self, x):
        return x + F.silu(self.norm(self.conv(x)))


class TwoNorms(Tail):
    def forward(self, x):
        return self.other(x) + self.norm(self.conv(x))


class TwoNormsActivated(Tail):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y += self.other(x)
        return y.relu()


class Everything(Tail):
    def forward(self, x):
        return self.prelu(self.drop(self.norm(self.conv(x))) + self.other(x))


TAILS = {
    Dropped: "norm_factor_add",
    DroppedAndActivated: "norm_factor_add_relu",
    ActivatedAndDropped: "norm_prelu_factor_add",
    Leaky: "norm_prelu",
    LeakySum: "norm_factor_add_prelu",
    AddedLast: "norm_silu_add",
    TwoNorms: "norm_norm_add",
    TwoNormsActivated: "norm_norm_add_relu",
    Everything: "norm_factor_norm_add_prelu",
}
each_tail = pytest.mark.parametrize("tail", TAILS, ids=lambda tail: tail.__name__)
