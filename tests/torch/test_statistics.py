"""The dtype of running statistics, `convert`'s options, and resets of frozen norms."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

import bnorm.torch as bt

NAMES = ("running_mean", "running_var")
NORMS = [lambda: bt.convert(nn.BatchNorm1d(1)), lambda: bt.BatchNorm1d(1)]
BATCH = torch.tensor([[9.0], [11.0]])


def load(norm):
    norm.load_state_dict(nn.BatchNorm1d(1).bfloat16().state_dict(), assign=True)


def assign(norm):
    for name in NAMES:
        setattr(norm, name, getattr(norm, name).bfloat16())


def through_data(norm):
    for name in NAMES:
        getattr(norm, name).data = getattr(norm, name).bfloat16()


def through_the_table(norm):
    norm._buffers.update({name: getattr(norm, name).bfloat16() for name in NAMES})


@pytest.mark.parametrize("route", [load, assign, through_data, through_the_table])
@pytest.mark.parametrize("make", NORMS)
def test_no_route_narrows_them(make, route):
    # This leaves a known call on narrow statistics, which the other norm must not take.
    bt.convert(nn.BatchNorm1d(1), statistics="model").bfloat16()(BATCH.bfloat16())
    route(norm := make().bfloat16())
    assert route not in (load, assign) or norm.running_var.dtype == torch.float32
    for _ in range(150):
        norm(BATCH.bfloat16())
    assert_close((norm.running_mean, norm.running_var), (torch.tensor([10.0]), torch.tensor([2.0])))


@pytest.mark.parametrize("make", [*NORMS, lambda: nn.BatchNorm1d(1)])
def test_they_can_follow_the_model(make):
    model = nn.Sequential(bt.convert(make().bfloat16(), statistics="model"), nn.BatchNorm1d(1))
    model = copy.deepcopy(bt.unfreeze(bt.freeze(model))).train()
    model[0](BATCH.bfloat16())
    assert model[0].running_mean.dtype == torch.bfloat16
    assert {m.running_var.dtype for m in model.half()} == {torch.float16}
    assert bt.convert(model)[0].running_mean.dtype == torch.float32


@pytest.mark.parametrize(
    "options", [{"unbiased": False}, {"online": True}, {"skip_nonfinite": True}]
)
def test_options_go_to_every_norm(options):
    converted = bt.convert(bt.convert(nn.BatchNorm1d(1, momentum=None), **options))
    built = bt.BatchNorm1d(1, momentum=None, **options)
    for x in (BATCH, BATCH * torch.inf, BATCH * 2):
        assert_close(converted(x), built(x), equal_nan=True)
    assert_close(converted.state_dict(), built.state_dict(), equal_nan=True)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"statistics": "half"}, ValueError, "statistics is 'half'"),
        ({"ghosts": 2}, TypeError, "unexpected keyword argument 'ghosts'"),
        ({"online": True}, ValueError, "^1 cannot take these options: track_running_stats"),
        ({"online": True, "statistics": "model"}, ValueError, "needs float64"),
    ],
)
def test_a_refusal_changes_nothing(options, kind, message):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1, track_running_stats=False))
    with pytest.raises(kind, match=message):
        bt.convert(model, **options)
    assert bt.report(model).counts == {"skipped": 2}


def average_by_assignment(batches, norm):
    norm.running_var, norm.running_mean = torch.ones(1), torch.zeros(1)
    norm.momentum = 1.0
    norm(batches[0])


@pytest.mark.parametrize("average", [update_bn, average_by_assignment])
@pytest.mark.parametrize("make", NORMS)
def test_weight_averaging_leaves_a_frozen_norm_its_statistics(make, average):
    trained = nn.BatchNorm1d(1)
    trained(BATCH)
    norm = bt.freeze(make())
    norm(BATCH)
    norm.load_state_dict(copy.deepcopy(trained.state_dict()), assign=True)
    average([BATCH], norm)
    assert_close(norm.state_dict(), trained.state_dict())
    norm.reset_running_stats()
    norm.train()(BATCH)
    assert norm.running_mean == 0


def test_an_option_can_be_taken_back():
    norm = bt.revert(bt.convert(bt.convert(nn.BatchNorm1d(1), online=True), online=False))
    assert_close(norm.state_dict(), nn.BatchNorm1d(1).state_dict())


class TwoDomains(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
        self.idle.running_var.fill_(9)

    def forward(self, x):
        return self.used(x)


def test_weight_averaging_spares_a_frozen_norm_that_it_does_not_reach():
    model = bt.freeze(TwoDomains())
    torch.optim.swa_utils.update_bn([torch.randn(4, 2)], model)
    assert model.state_dict()["idle.running_var"].tolist() == [9, 9]


def test_pytorchs_convert_sync_batchnorm_keeps_what_a_norm_was_given():
    norms = [bt.BatchNorm1d(2, ghost=2), bt.BatchNorm1d(2, unbiased=False), nn.BatchNorm1d(2)]
    model = nn.Sequential(bt.freeze(nn.BatchNorm1d(2)), *norms)
    twin, x = copy.deepcopy(model), torch.randn(4, 2)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_close(*((m.train()(x), m.state_dict()) for m in (model, twin)))
    assert [isinstance(norm, bt.SyncBatchNorm) for norm in model] == [True, False, True, False]
    assert type(model[3]) is nn.SyncBatchNorm


def test_a_frozen_norm_whose_momentum_is_set_before_the_reset():
    norm = bt.freeze(TwoDomains()).idle
    norm.momentum = 1.0
    norm.reset_running_stats()
    norm.momentum = 0.1
    assert norm.running_var.tolist() == [9, 9]


def zero_in_place(norm):
    norm.running_mean.zero_(), norm.running_var.fill_(1), norm.num_batches_tracked.zero_()


def zero_through_data(norm):
    norm.running_mean.data.zero_(), norm.running_var.data.fill_(1)


def zero_one_and_assign_one(norm):
    norm.running_var.fill_(1)
    norm.running_mean = torch.zeros(2)


def loaded(norm):
    norm.load_state_dict({name: t + 1 for name, t in norm.state_dict().items()})
    return norm


def written_and_called(norm):
    for _ in range(2):
        norm.running_var.data.add_(1)
        norm(torch.randn(4, 2))
    return norm


@pytest.mark.parametrize("reset", [zero_in_place, zero_through_data, zero_one_and_assign_one])
@pytest.mark.parametrize("since", [lambda norm: norm, copy.deepcopy, loaded, written_and_called])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_frozen_norm_that_is_reset_in_place_before_its_momentum_is_set(reset, since, momentum):
    norm = nn.BatchNorm1d(2, momentum=momentum)
    norm(torch.randn(4, 2))
    norm = since(bt.freeze(norm))
    expected = copy.deepcopy(norm.state_dict())
    reset(norm)
    norm.momentum = None
    assert_close(norm.state_dict(), expected)


@pytest.mark.parametrize("reset", [zero_in_place, nn.BatchNorm1d.reset_running_stats])
def test_a_reset_that_a_call_has_followed_is_meant(reset):
    norm = bt.freeze(TwoDomains()).idle
    reset(norm)
    norm(torch.randn(4, 2))
    norm.momentum = 0.5
    assert norm.running_var.tolist() == [1, 1]
