"""A norm that a tool is asked to cover is covered, or named with advice that works."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(0)) * 3 + 5


def masked(model):
    with bt.mask(model, [5] * 6):
        pass


TOOLS = {
    "sync": lambda model: bt.convert(model, sync=True),
    "options": lambda model: bt.convert(model, unbiased=False),
    "mask": masked,
    "freeze": bt.freeze,
    "recalibrate": lambda model: bt.recalibrate(model, [X]),
}


class HomeMade(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("running_var", torch.ones(4))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_home_made_norm_is_named(tool):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Sequential(HomeMade()))
    with pytest.warns(UserWarning, match=r"^1\.0 cannot .* derive HomeMade from") as said:
        TOOLS[tool](model)
    assert [warning.filename for warning in said] == [__file__]


class Split(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(4)
        self.aux = nn.BatchNorm1d(4)

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        first, second = x.chunk(2)
        return torch.cat([super().forward(first), self.aux(second)])


bt.register(Split, calls_super=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_advice_for_a_subclass_works(tool):
    class Doubles(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(2 * x)

    model = nn.Sequential(Doubles(4))
    with pytest.raises(
        (ValueError, UserWarning), match=r"^0 .*register\(Doubles, calls_super=True"
    ):
        TOOLS[tool](model)
    bt.register(Doubles, calls_super=True)
    TOOLS[tool](model)
    if tool == "recalibrate":
        assert_close(model[0].running_mean, 2 * X.mean((0, 2)))
    assert not blocks.operators(lambda: bt.convert(model)(X))


@pytest.mark.parametrize("sync", [False, True])
def test_a_subclass_keeps_its_own_code(sync):
    original = blocks.randomized(nn.Sequential(Split(), nn.ReLU()))
    model = pickle.loads(pickle.dumps(bt.convert(copy.deepcopy(original), sync=sync)))
    blocks.assert_same(original, model, X.double())
    assert bt.report(model)[0].status == "plain"
    assert isinstance(model[0], bt.SyncBatchNorm) == sync
    assert blocks.operators(lambda: model(X.double())) == {"relu": 1}
    assert "folded" not in bt.report(bt.fold(model)).counts


def test_norms_that_run_only_in_training():
    model = Split()
    with pytest.warns(UserWarning, match="^aux cannot be recalibrated.*training=True"):
        bt.recalibrate(model, [X])
    bt.recalibrate(model, [X], training=True)
    assert_close(model.running_var, X[:3].var((0, 2)))
    assert_close(model.aux.running_var, X[3:].var((0, 2)))


class Synchronized(nn.SyncBatchNorm):
    def forward(self, x):
        return self.act(super().forward(x))


bt.register(Synchronized, then=["act"])


def test_a_subclass_of_pytorchs_synchronized_norm():
    original = Synchronized(4).double()
    original.act = nn.SiLU()
    assert "only sync=True" in bt.report(bt.convert(original))[0].detail
    model = pickle.loads(pickle.dumps(bt.convert(copy.deepcopy(original), sync=True)))
    assert bt.report(model)[0][1:] == ("fused", "silu; synchronized")
    assert not isinstance(model, nn.SyncBatchNorm)
    blocks.assert_same(original, model, X.double())
    assert type(bt.revert(model)) is Synchronized


@pytest.mark.parametrize("tool", TOOLS)
def test_lazy_norms(tool):
    lazy, usual = (nn.Sequential(n, nn.ReLU()) for n in (nn.LazyBatchNorm1d(), nn.BatchNorm1d(4)))
    for model in (lazy, usual):
        TOOLS[tool](bt.convert(model))
    assert_close(lazy.train()(X), usual.train()(X))
    assert_close(lazy.state_dict(), usual.state_dict())
    assert type(lazy[0]) is type(usual[0])
    assert bt.report(lazy) == bt.report(usual)


class Slimmable(nn.Module):
    def __init__(self):
        super().__init__()
        self.widest, self.called = nn.BatchNorm1d(8), nn.BatchNorm1d(4)

    def forward(self, x):
        n = self.widest
        vectors = [t[2:6] for t in (n.running_mean, n.running_var, n.weight, n.bias)]
        return self.called(F.batch_norm(x, *vectors, n.training))


@pytest.mark.parametrize("tool", ["sync", "options", "mask"])
def test_a_norm_that_is_used_through_slices_is_named(tool):
    with pytest.warns(UserWarning, match="^widest cannot .* may pass its tensors"):
        TOOLS[tool](model := Slimmable())
    assert [entry.status for entry in bt.report(model)] == ["skipped", "plain"]


def test_slices_are_recalibrated():
    model = bt.recalibrate(Slimmable(), [X, X[:2]])
    assert_close(model.widest.running_mean, F.pad(torch.cat([X, X[:2]]).mean((0, 2)), (2, 2)))
    assert (model.called.running_var - 1).abs().max() < 0.05
    assert {type(buffer) for buffer in model.buffers()} == {torch.Tensor}


def test_a_patch_that_takes_the_norm_over_is_named(monkeypatch):
    model = bt.convert(nn.Sequential(nn.BatchNorm1d(4)))
    monkeypatch.setattr(nn.BatchNorm1d, "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="^0 cannot take a mask: its class"):
        masked(model)


def test_a_forward_that_was_replaced_is_named():
    norm = bt.convert(nn.BatchNorm1d(4))
    norm.forward = functools.wraps(norm.forward)(lambda x: x)
    with pytest.warns(UserWarning, match="cannot be synchronized: its forward has been replaced"):
        bt.convert(norm, sync=True)


class Formula(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("running_mean", "running_var", "weight", "bias"):
            self.register_buffer(name, torch.ones(4))


class WithItsOwnEps(Formula):
    def forward(self, x):
        scale = self.weight / torch.sqrt(self.running_var + 0.03)
        shift = self.bias - self.running_mean * scale
        return x * scale.view(1, -1, 1, 1) + shift[:, None, None]


class EpsOutsideTheRoot(Formula):
    def forward(self, x):
        scale = self.weight / (self.running_var.sqrt() + 1e-5)
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


class Clamps(Formula):
    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        y = x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]
        return y.clamp(-1e30, 1e30)


@pytest.mark.parametrize(
    ("cls", "status"),
    [(WithItsOwnEps, "fused"), (EpsOutsideTheRoot, "skipped"), (Clamps, "skipped")],
)
def test_frozen_norms_are_known_by_what_they_compute(cls, status):
    original, converted = blocks.pair(nn.Sequential(cls(), nn.ReLU()))
    assert bt.report(converted)[0].status == status
    blocks.assert_same(original, converted, blocks.images())


def test_tools_go_by_the_tensors_that_are_there():
    model = bt.convert(nn.Sequential(nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6)))
    for module in model:
        for name, t in [*module.named_parameters(), *module.named_buffers()]:
            kept = t.detach()[:3] if t.dim() else t
            setattr(module, name, nn.Parameter(kept) if t.requires_grad else kept)
    expected = bt.recalibrate(model, [X]).eval()(X)
    assert bt.report(bt.fold(model)).counts == {"folded": 1}
    assert_close(model(X), expected)
