"""By default, a batch that is not finite leaves the running statistics alone."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import bnorm.torch as bt


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("wrap", "around"),
    [
        (lambda model: model, nullcontext),
        (lambda model: model, bt.disabled),
        (compiled, nullcontext),
        (compiled, bt.disabled),
    ],
    ids=["kernels", "standard", "compiled", "compiled standard"],
)
def test_each_channel_goes_on_as_if_it_had_not_seen_the_batch(momentum, wrap, around):
    layers = nn.BatchNorm2d(8, momentum=momentum), nn.ReLU(), nn.Conv2d(8, 8, 1, groups=8)
    plain = nn.Sequential(*layers).double()
    spared, model = copy.deepcopy(plain), bt.convert(copy.deepcopy(plain))
    run = wrap(model)
    for step, x in enumerate(100 + torch.randn(5, 2, 8, 4, 4, dtype=torch.float64)):
        if is_bad := step in (0, 3):
            x[0, 0, 0, 0] = torch.inf
        else:
            spared(x)
        with around():
            y = run(x)
        assert_close(y, plain(x), equal_nan=True)
        assert bool(y.isfinite().all()) != is_bad
        y.sum().backward()
    expected = plain.state_dict()
    for name in ("0.running_mean", "0.running_var"):
        expected[name][0] = spared.state_dict()[name][0]
    assert_close(model.state_dict(), expected)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_standard_operators_guard_with_few_and_read_no_value():
    counts = []
    for skips in (False, True):
        norm, x = bt.BatchNorm1d(2, skip_nonfinite=skips), torch.randn(4, 2)
        with bt.disabled(), Counting() as counting:
            norm(x)
        assert not any("scalar_dense" in name for name in counting.names)
        counts.append(len(counting.names))
    assert counts[1] - counts[0] <= 9


def test_a_count_is_stored_only_if_the_option_was_asked_for():
    keys = nn.BatchNorm1d(2).state_dict().keys()
    assert bt.BatchNorm1d(2, momentum=None).state_dict().keys() == keys
    asked = bt.convert(nn.BatchNorm1d(2, momentum=None), skip_nonfinite=True)
    assert bt.convert(asked).state_dict().keys() - keys == {"running_count"}


def test_reverting_and_exporting_drop_the_guard():
    plain, x = nn.Sequential(nn.BatchNorm1d(2)), torch.randn(4, 2)
    converted = bt.convert(copy.deepcopy(plain))
    graphs = [torch.export.export(model, (x,)).graph for model in (plain, converted)]
    operators = [sorted(str(node.target) for node in graph.nodes) for graph in graphs]
    assert operators[0] == operators[1]
    assert vars(bt.revert(converted)[0]).keys() == vars(plain[0]).keys()


def test_it_outlasts_convert_sync_batchnorm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(bt.convert(nn.Sequential(nn.BatchNorm1d(1))))
    model = copy.deepcopy(bt.convert(model))
    model(torch.tensor([[torch.inf], [0]]))
    model(torch.tensor([[2.0], [0]], requires_grad=True)).sum().backward()
    assert isinstance(model[0], bt.SyncBatchNorm)
    assert_close(model[0].running_mean, torch.tensor([0.1]))


@pytest.mark.parametrize(
    "activation", [nn.ELU(), nn.ELU(inplace=True), nn.SELU(), nn.ReLU6(), nn.Hardtanh()], ids=str
)
@pytest.mark.parametrize("trains_weight", [False, True])
def test_the_gradient_at_nan_is_pytorchs(activation, trains_weight):
    plain = nn.Sequential(nn.BatchNorm1d(1).requires_grad_(trains_weight), activation).eval()
    x = torch.full((64, 1), torch.nan, requires_grad=True)
    models = plain, bt.convert(copy.deepcopy(plain))
    assert_close(*(torch.autograd.grad(m(x), x, torch.ones(64, 1)) for m in models), equal_nan=True)


def test_skipped_batches_are_forgotten_with_the_statistics_and_left_out_of_a_pool():
    norm = bt.convert(nn.BatchNorm1d(1, momentum=None))
    norm(torch.tensor([[torch.inf], [0]]))
    with bt.pool_updates(norm):
        norm(torch.full((2, 1), 4.0))
    assert norm.running_mean == 4
    norm.load_state_dict(norm.state_dict())
    norm(torch.full((2, 1), 10.0))
    assert_close(norm.running_mean.item(), (2 * 4 + 10) / 3)


def test_recalibration_skips_a_batch_that_would_overflow_the_buffers():
    norm = bt.BatchNorm1d(1)
    bt.recalibrate(norm, [torch.tensor([[1e30], [0]]), torch.tensor([[2.0], [0]])])
    assert (norm.running_mean, norm.running_var) == (1, 2)
