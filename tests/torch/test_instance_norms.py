"""`convert(model, instance=True)`, against PyTorch's own layers."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import torchscript

pytestmark = pytest.mark.usefixtures("_one_thread")

RANKS = {nn.InstanceNorm1d: (7,), nn.InstanceNorm2d: (5, 6), nn.InstanceNorm3d: (3, 4, 5)}


def pair(cls=nn.InstanceNorm2d, *, dtype=torch.float64, **arguments):
    torch.manual_seed(0)
    plain = nn.Sequential(cls(4, **arguments), nn.LeakyReLU()).to(dtype)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    return plain, bt.convert(copy.deepcopy(plain), instance=True)


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), (x, *model.parameters())), model.state_dict()


def operators(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("cls", RANKS)
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("tracks", "momentum"), [(False, 0.1), (True, 0.3), (True, None)])
def test_it_does_what_pytorch_does(cls, affine, tracks, momentum):
    plain, ours = pair(cls, affine=affine, track_running_stats=tracks, momentum=momentum)
    assert type(ours[0]) is cls
    for training in (True, False):
        for samples in ((3,), (), (1,), (3,)):
            x = torch.randn(*samples, 4, *RANKS[cls], dtype=torch.float64).add_(2).requires_grad_()
            assert_close(step(ours.train(training), x), step(plain.train(training), x))
            with torch.no_grad():
                found = operators(copy.deepcopy(ours), x)
            assert "bnorm::forward" in found
            assert found.isdisjoint({"aten::instance_norm", "aten::leaky_relu"})


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(4, 5), (2, 4, 1, 1), (2, 3, 5, 5)])
def test_it_has_the_same_errors_and_warnings(affine, shape):
    def outcome(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = model(torch.ones(shape, dtype=torch.float64)).tolist()
            except (ValueError, IndexError, RuntimeError) as error:
                result = repr(error)
        return result, [str(warning.message) for warning in caught]

    plain, ours = pair(affine=affine)
    assert outcome(ours) == outcome(plain)


def test_an_empty_batch_changes_nothing():
    plain, ours = pair(affine=True, track_running_stats=True)
    assert ours(torch.ones(0, 4, 5, 5, dtype=torch.float64)).shape == (0, 4, 5, 5)
    assert_close(ours.state_dict(), plain.state_dict())


def test_only_when_asked_and_report_and_revert():
    plain, ours = pair(affine=True)
    assert bt.report(bt.convert(copy.deepcopy(plain))).counts == {"skipped": 1}
    assert [entry.status for entry in bt.report(ours)] == ["fused"]
    assert vars(bt.revert(ours)[0]).keys() == vars(plain[0]).keys()


def test_it_keeps_channels_last_and_takes_half_precision():
    plain, ours = pair(affine=True, track_running_stats=True, dtype=torch.bfloat16)
    x = torch.randn(2, 4, 5, 6).bfloat16().contiguous(memory_format=torch.channels_last)
    y = ours(x)
    assert y.stride() == x.stride()
    assert_close(y, plain(x), atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: torchscript.script(model),
        lambda model, x: torchscript.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: lambda x: torch.vmap(model)(x),
        lambda model, x: bt.fold(model.eval()),
        lambda model, x: bt.freeze(model),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_tools_around_a_model(tool):
    plain, ours = pair(affine=True)
    x = torch.randn(3, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    ys = tool(ours, x)(x), plain(x)
    assert_close(*ys)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in ys))


def test_a_lazy_one_and_one_beside_a_depthwise_convolution():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            *(
                nn.LazyInstanceNorm2d(),
                nn.ReLU(),
                nn.Conv2d(8, 8, 3, groups=8),
                nn.InstanceNorm2d(8),
            ),
            *(nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
        )

    plain, ours, x = build(), bt.convert(build(), instance=True), torch.randn(2, 8, 6, 6)
    for training in (True, True, False):
        with torch.no_grad():
            assert_close(ours.train(training)(x), plain.train(training)(x))
    assert not any("depthwise" in entry.detail for entry in bt.report(ours))
    assert_close(bt.fold(ours)(x), plain(x))
    assert bt.report(ours).counts == {"fused": 2, "folded": 1}


def test_masks_pauses_and_pools_reach_it():
    plain, ours = pair(nn.InstanceNorm1d, track_running_stats=True)
    x = torch.randn(2, 4, 7, dtype=torch.float64)
    with bt.mask(ours, [7, 4]), bt.pause_updates(ours):
        assert_close(ours(x)[1, :, :4], F.leaky_relu(F.instance_norm(x[1:, :, :4]))[0])
    assert_close(ours.state_dict(), plain.state_dict())
    with bt.pool_updates(ours):
        ours(x)
    assert_close(ours[0].running_var, 0.9 + 0.1 * x.var((0, 2)))
    assert ours[0].num_batches_tracked == 0


def test_what_is_left_to_pytorch_cannot_take_a_mask():
    _, ours = pair(nn.InstanceNorm1d)
    with pytest.raises(ValueError, match="take a mask"), bt.mask(ours, [7, 4]):
        ours(torch.randn(2, 3, 7))


def test_what_it_cannot_do_gets_a_warning():
    class Own(nn.InstanceNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.warns(UserWarning, match="0 cannot be converted: its class"):
        bt.convert(nn.Sequential(Own(3)), instance=True)
    with pytest.warns(UserWarning, match="0 cannot take ghost"):
        bt.convert(nn.Sequential(nn.InstanceNorm2d(3)), instance=True, ghost=4)
    model = nn.Sequential(nn.InstanceNorm2d(3, track_running_stats=True))
    with pytest.warns(UserWarning, match="instance=True"), bt.pause_updates(model):
        pass


def test_convert_says_so_if_it_leaves_the_only_norms():
    with pytest.warns(UserWarning, match="0 cannot be converted: .* instance=True"):
        bt.convert(nn.Sequential(nn.InstanceNorm2d(3)))


def test_compare():
    plain, _ = pair()
    x = torch.randn(2, 4, 5, 6, dtype=torch.float64)
    with pytest.raises(ValueError, match="instance=True"):
        bt.compare(plain, x)
    found = bt.compare(plain, x, instance=True, seconds=0)
    assert (found.before.pytorch_calls, found.after.kernel_calls) == (1, 1)
