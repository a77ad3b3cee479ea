"""The layers and `Fused`."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.testing._internal.common_modules import module_db
from torch.utils.checkpoint import checkpoint

import bnorm
import bnorm.torch as bt
from bnorm import ops
from bnorm.torch.dispatch import functional
from support.blocks import assert_same, images, operators, randomized

INFOS = [i for i in module_db if i.module_cls in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)]
every_layer = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.module_cls.__name__)
PAIR = torch.tensor([[0.0], [2.0]])


def ours(info):
    return getattr(bt, info.module_cls.__name__)


@every_layer
@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_samples(info, training):
    samples = info.module_inputs_func(info, "cpu", torch.float64, False, training)
    assert samples
    for sample in samples:
        made = sample.constructor_input
        layers = [cls(*made.args, **made.kwargs).double() for cls in (info.module_cls, ours(info))]
        assert repr(layers[0]) == repr(layers[1])
        for _ in range(2):
            assert_same(*layers, sample.forward_input.args[0])


@every_layer
def test_pytorchs_error_inputs(info):
    errors = info.module_error_inputs_func(info, "cpu", torch.float32, False, True)
    assert errors
    for error in errors:
        made, called = (
            error.module_error_input.constructor_input,
            error.module_error_input.forward_input,
        )
        with pytest.raises(error.error_type, match=error.error_regex):
            ours(info)(*made.args, **made.kwargs)(*called.args, **called.kwargs)
    with pytest.raises(ValueError, match=r"expected .*D input"):
        ours(info)(3)(torch.ones(3))


@every_layer
def test_the_signature_extends_pytorchs(info):
    theirs, mine = (inspect.signature(cls).parameters for cls in (info.module_cls, ours(info)))
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in list(mine.values())[: len(theirs)]
    ]
    assert issubclass(ours(info), info.module_cls)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"online": True}], ids=str)
def test_checkpointing_updates_once(reentrant, options):
    layers = [bt.BatchNorm1d(1, **options) for _ in range(2)]
    layers[0](PAIR).exp().sum().backward()
    x = PAIR.clone().requires_grad_()
    checkpoint(lambda x: layers[1](x).exp(), x, use_reentrant=reentrant).sum().backward()
    assert_close(layers[1].state_dict(), layers[0].state_dict())
    assert_close(layers[1].weight.grad, layers[0].weight.grad)
    assert layers[1].num_batches_tracked == 1
    assert_close(layers[1].running_mean.item(), 1.0 if options else 0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bt.BatchNorm1d(1, momentum=0.01).bfloat16(),
        lambda: bt.BatchNorm1d(1, momentum=0.01, dtype=torch.bfloat16),
        lambda: bt.convert(nn.BatchNorm1d(1, momentum=0.01).bfloat16()),
    ],
)
def test_statistics_stay_float32(make):
    layer, x = make(), (PAIR + 9).bfloat16()
    for _ in range(1000):
        layer(x)
    assert (layer.weight.dtype, layer.running_mean.dtype) == (torch.bfloat16, torch.float32)
    assert_close(layer.running_mean.item(), 10.0, rtol=0, atol=1e-3)
    assert_close(bt.revert(copy.deepcopy(layer)).eval()(x), layer.eval()(x), rtol=0.02, atol=0.02)


def test_casting_keeps_the_digits_of_the_statistics():
    layer = bt.BatchNorm1d(1)
    layer.running_mean.fill_(1.0001)
    assert layer.half().running_mean == torch.tensor(1.0001)
    assert layer.double().running_mean.dtype == torch.float64
    assert layer.to("meta", torch.float16).to_empty(device="cpu").running_var.dtype == torch.float32


def test_an_infinite_batch_is_skipped():
    layer = bt.BatchNorm1d(1, momentum=None, skip_nonfinite=True)
    assert not layer(PAIR / 0).isfinite().any()
    layer(PAIR)
    assert (layer.running_mean, layer.running_var) == (1, 2)


def test_an_online_layer_forgets_its_initial_values():
    torch.manual_seed(0)
    layer = bt.BatchNorm1d(1, momentum=0.001, online=True).float()
    for sample in 1000 + torch.randn(3000, 1, 1):
        layer(sample)
    assert layer.running_var.dtype == torch.float64
    assert_close(layer.running_var.item(), 1.0, rtol=0, atol=0.15)


def test_axis_and_mask():
    x, lengths = torch.randn(2, 5, 3), torch.tensor([5, 2])
    mask = torch.arange(5) < lengths[:, None]
    y = bt.BatchNorm1d(3, axis=-1)(x, mask[..., None])
    assert_close(y[mask], nn.BatchNorm1d(3)(x[mask]))
    assert not y[~mask].any()


def test_fused_says_that_a_norm_with_its_own_forward_takes_no_mask():
    class NormAct(nn.BatchNorm1d):
        def forward(self, x):
            return self.act(super().forward(x))

    bt.register(NormAct, then=["act"])
    (norm := NormAct(3)).act = nn.ReLU()
    with pytest.raises(TypeError, match=r"NormAct\.forward takes none"):
        bt.Fused(norm)(torch.randn(4, 3), mask=torch.ones(4, 1, dtype=torch.bool))


def test_a_count_that_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match="running_count is a int"):
        bt.batch_norm(torch.randn(4, 3), None, None, training=True, running_count=3)


def test_revert_says_which_norms_an_option_holds_back():
    model = bt.convert(nn.Sequential(nn.BatchNorm1d(2)), unbiased=False)
    with pytest.warns(UserWarning, match="0 cannot be reverted: .* no option unbiased"):
        bt.revert(model)
    model[0].unbiased = True
    assert not isinstance(bt.revert(model)[0], bt.BatchNorm1d)


def test_freeze_escapes_a_name():
    model = nn.ModuleDict({"a\x1b[2J": nn.BatchNorm1d(2, track_running_stats=False)})
    with pytest.raises(ValueError, match=r"a\\x1b\[2J tracks no"):
        bt.freeze(model)


def test_two_forwards_then_one_backward():
    layers, x = [randomized(cls(4)) for cls in (nn.BatchNorm2d, bt.BatchNorm2d)], images()
    for layer in layers:
        (layer(x).exp().sum() + layer(2 * x + 1).sin().sum()).backward()
    assert_close(layers[1].weight.grad, layers[0].weight.grad)


def test_a_pruned_layer():
    layers = [randomized(cls(4)) for cls in (nn.BatchNorm2d, bt.BatchNorm2d)]
    for layer in layers:
        prune.l1_unstructured(layer, "weight", 2)
    assert_same(*layers, images())


def test_inference_mode_and_back():
    layer, x = bt.BatchNorm1d(7).eval(), torch.randn(11, 7)
    with torch.inference_mode():
        expected = layer(x)
    y = layer(x)
    y.sum().backward()
    assert torch.equal(y, expected)
    assert_close(layer.bias.grad, torch.full((7,), 11.0))


@pytest.mark.parametrize(
    ("activation", "theirs"),
    [
        ("relu", torch.relu),
        (nn.LeakyReLU(0.3), nn.LeakyReLU(0.3)),
        (lambda v: v * ops.tanh(v), lambda v: v * v.tanh()),
        (None, lambda v: v),
    ],
)
def test_fused_survives_saving_hooks_and_a_swap_of_its_norm(activation, theirs):
    x, residual, buffer = images(), images(), io.BytesIO()
    expected = theirs(randomized(nn.BatchNorm2d(4))(x) + residual)
    torch.save(bt.Fused(randomized(nn.BatchNorm2d(4)), activation), buffer)
    fused = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert_close(fused(x, residual), expected)
    assert not operators(lambda: fused(x, residual))
    assert bt.report(fused).counts == {"fused": 1}

    seen = []
    fused.norm.register_forward_hook(lambda module, args, y: seen.append(y))
    assert_close(fused(x, residual), expected)
    assert_close(theirs(seen[0] + residual), expected)
    assert bt.report(fused).counts == {"plain": 1}

    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(bt.revert(fused))
    assert type(swapped.norm) is nn.SyncBatchNorm
    assert_close(swapped(x, residual), expected)
    with pytest.raises(TypeError, match="the norm is now a SyncBatchNorm"):
        swapped(x, mask=torch.ones(3, 1, 1, 1))


def test_a_repeated_call_is_recalled_without_preparing_it_again(monkeypatch):
    layer, x = bt.BatchNorm1d(4), torch.randn(8, 4)
    expected = layer(x)
    monkeypatch.setattr(functional, "normalize", None)
    assert torch.equal(layer(x), expected)


def test_every_call_shows_in_the_profiler():
    layer, x = bt.BatchNorm1d(3), torch.randn(4, 3)
    with torch.profiler.profile() as profile:
        layer(x).sum().backward()
        with torch.inference_mode():
            layer.eval()(x)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["bnorm::forward"], counts["bnorm::backward"]) == (2, 1)


@pytest.mark.parametrize("name", [None, "auto"])
def test_the_names_of_the_default_back_end(name):
    layer, x = bt.BatchNorm1d(3, backend=name), torch.randn(4, 3)
    assert layer.backend == "auto"
    with pytest.raises(ValueError, match="backend is 'cpu', but must be 'auto' or"):
        bt.BatchNorm1d(3, backend="cpu")
    assert "backend" not in repr(layer)
    assert " on " not in bt.report(layer)[0].detail
    expected = torch.from_numpy(bnorm.forward(x, training=True, backend=name)[0])
    assert torch.equal(layer(x), expected)


def test_our_convert_sync_batchnorm():
    model = nn.Sequential(nn.BatchNorm1d(2), bt.BatchNorm1d(2, ghost=2), nn.SyncBatchNorm(2))
    with pytest.raises(ValueError, match="cannot go with sync"):
        bt.SyncBatchNorm.convert_sync_batchnorm(model)
    assert bt.report(model)[0].status == "skipped"
    model[1].ghost = None
    assert bt.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert all(isinstance(norm, bt.SyncBatchNorm) for norm in model)
