"""`freeze`, `recalibrate` and `recompute`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from benchmarks import models
from support import blocks, gpu


def saved_bytes(call):
    sizes = {}

    def pack(t):
        sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        y = call()
    return sum(sizes.values()), y


@pytest.mark.parametrize("affine", [True, False])
def test_frozen_layers_stay_so(affine):
    original, model = blocks.pair(blocks.small_resnet())
    model = pickle.loads(pickle.dumps(bt.freeze(model, affine=affine))).train()
    for norm in (m for m in original.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.eval().requires_grad_(not affine)
    x = blocks.images()
    assert_close(blocks.outcome(model, x), blocks.outcome(original, x))
    assert all(entry.detail.endswith("; frozen") for entry in bt.report(model))
    bt.unfreeze(model).train()
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())


def test_a_norm_without_statistics_is_not_frozen():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ValueError, match="1 tracks no statistics"):
        bt.freeze(model)
    assert model[0].weight.requires_grad


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("adds", [False, True])
def test_a_frozen_relu_keeps_one_bit_an_element(memory, adds):
    x, residual, dy = (t.contiguous(memory_format=memory) for t in torch.randn(3, 3, 5, 7, 9))
    x[0, 0, 0, 0] = torch.nan
    norm = blocks.randomized(nn.BatchNorm2d(5)).float().eval()
    fused, leaves = bt.freeze(bt.Fused(copy.deepcopy(norm), "relu")), [x, residual][: 1 + adds]
    size, y = saved_bytes(lambda: fused(*(t.requires_grad_() for t in leaves)))
    assert x.numel() / 8 <= size <= x.numel() / 8 + 16
    expected = torch.autograd.grad((norm(x) + residual * adds).relu(), leaves, dy)
    for again in (False, True):
        actual = torch.autograd.grad(y, leaves, dy, retain_graph=True, create_graph=again)
        assert_close(actual, expected)


@pytest.mark.parametrize("convert", [lambda m: m, bt.convert])
def test_recalibration_weights_by_count(convert):
    norm = convert(nn.BatchNorm1d(1))
    bt.recalibrate(norm, iter([torch.zeros(1, 1), torch.zeros(1, 1), torch.full((6, 1), 4.0)]))
    assert_close([norm.running_mean.item(), norm.running_var.item()], [3.0, 24 / 7])
    assert (norm.training, norm.num_batches_tracked) == (True, 3)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()
        self.first, self.second, self.unused, self.frozen = (nn.BatchNorm1d(3) for _ in range(4))

    def forward(self, a, b, flag=False):
        assert flag is False
        return self.frozen(self.second(self.first(self.drop(a)).relu() + b))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda a, b: (a, b, "labels"), {}),
        (lambda a, b: {"b": b, "a": a}, {"progress": True}),
        (lambda a, b: torch.cat([a, b]), {"forward": lambda model, batch: model(*batch.chunk(2))}),
    ],
)
def test_recalibration_takes_any_signature(form, options):
    model = bt.convert(TwoInputs().double())
    bt.freeze(model.frozen)
    inputs = [1e9 + torch.randn(2, n, 3, 4, dtype=torch.float64) for n in (2, 9, 5)]
    with pytest.warns(UserWarning, match="^unused cannot be recalibrated"):
        bt.recalibrate(model, [form(*t) for t in inputs], **options)
    seen = torch.cat(
        [F.batch_norm(a - 1e9, None, None, training=True).relu() + b for a, b in inputs]
    )
    assert_close(model.second.running_var, (seen - 1e9).var((0, 2)))
    assert_close(
        model.first.running_var, (torch.cat(inputs, 1)[0] - 1e9).var((0, 2)), rtol=1e-12, atol=0
    )
    assert model.unused.running_var.eq(1).all()
    assert model.frozen.running_var.eq(1).all()


def test_recalibration_is_not_misled_by_one_last_sample_or_a_compiled_part():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1)).eval()
    model[0].compile(backend="eager")
    batches = (torch.randn(33, 1) + 100).split(16)
    with torch.no_grad():
        model(batches[0])
    bt.recalibrate(model, batches)
    assert model[0].running_mean > 99
    assert model[1].running_var < 2


def test_recalibration_refuses_a_norm_with_its_own_forward():
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.relu())

    with pytest.raises(ValueError, match="cannot be recalibrated"):
        bt.recalibrate(Own(1), [torch.ones(2, 1)])


def test_freezing_alone_fuses():
    model, x = bt.freeze(nn.Sequential(nn.BatchNorm1d(8), nn.ReLU())), torch.randn(64, 8)
    assert saved_bytes(lambda: model(x.requires_grad_()))[0] == 64 + 16


def test_recalibration_heeds_a_mask():
    norm, x = bt.BatchNorm1d(1), torch.tensor([[[1.0, 3, torch.nan]]])
    with bt.mask(norm, [2]):
        bt.recalibrate(norm, [x])
    assert (norm.running_mean, norm.running_var) == (2, 2)


def test_an_interrupted_recalibration_changes_nothing():
    def batches():
        yield blocks.images()
        raise KeyboardInterrupt

    original, model = blocks.pair(blocks.small_resnet())
    buffers = [*model.buffers()]
    for given, kind in (
        (batches(), KeyboardInterrupt),
        ([], ValueError),
        (blocks.images(), TypeError),
    ):
        with pytest.raises(kind):
            bt.recalibrate(model, given)
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert all(m.training and not m._forward_pre_hooks for m in model.modules())
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


class Then(nn.Module):
    def __init__(self, activation, between, backend=None):
        super().__init__()
        self.fused, self.between = bt.Fused(bt.BatchNorm2d(4, backend=backend), activation), between
        self.fused.norm.weight.data[0] = 0
        self.weight = nn.Parameter(torch.randn(()))

    def forward(self, x):
        return self.between(self.fused(x, x.flip(0))) * self.weight


def in_place(y):
    with torch.no_grad():
        y += 1
    return F.pad(y, (1, 1))


@pytest.mark.parametrize(
    ("activation", "between", "spared"),
    [
        ("relu", lambda y: y, True),
        ("gelu", lambda y: y[1:].transpose(1, 2), True),
        (lambda v: v * v, lambda y: F.pad(y, (0, 1, 2, 0), value=3), True),
        ("silu", lambda y: F.pad(y, (0, 0)), True),
        ("silu", lambda y: F.pad(y, (-1, 1)), False),
        ("silu", lambda y: F.pad(y, (1, 1)).mul_(2), False),
        ("relu", lambda y: y.add_(1), False),
        ("relu", in_place, False),
    ],
)
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_recompute_has_the_same_bits(activation, between, spared, memory):
    model, x = Then(activation, between), (1000 + torch.randn(3, 4, 6, 6)).to(memory_format=memory)

    def recomputed(x):
        with bt.recompute():
            return model(x)

    assert (saved_bytes(lambda: recomputed(x))[0] < saved_bytes(lambda: model(x))[0]) == spared
    assert_close(
        blocks.outcome(model, x, recomputed)[:3], blocks.outcome(model, x)[:3], rtol=0, atol=0
    )


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_recompute_on_other_back_ends(backend):
    device = gpu.DEVICE if backend == "triton" else "cpu"
    model, x = Then("silu", lambda y: y, backend).to(device), torch.randn(3, 4, 6, 6, device=device)
    (expected,) = torch.autograd.grad(model(x).sum(), model.weight)
    with bt.recompute():
        y = model(x)
    assert torch.equal(*torch.autograd.grad(y.sum(), model.weight), expected)


def test_recompute_with_checkpoints_and_changed_tensors():
    original, model = blocks.pair(blocks.small_resnet())

    def inside(x):
        with bt.recompute():
            return model(x)

    def outside(x):
        with bt.recompute():
            return checkpoint(model, x, use_reentrant=False)

    for run in (inside, outside, lambda x: checkpoint(inside, x, use_reentrant=False)):
        blocks.assert_same(original, model, blocks.images(), run)
    y = inside(x := blocks.images())
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_mobilenet_keeps_less_than_half():
    original, x = models.build("mobilenetv2"), torch.randn(4, 3, 224, 224)
    model = bt.convert(copy.deepcopy(original))

    def recomputed():
        with bt.recompute():
            return model(x).logits

    assert (
        models.kept_bytes(model, recomputed)
        < models.kept_bytes(original, lambda: original(x).logits) / 2
    )


class Changes(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.norm, self.last, self.change = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), change

    def forward(self, x):
        y = F.hardtanh(self.norm(x))
        y = self.change(y)
        return self.last(y)


def swap(y):
    y.data = y.data.sign()
    return y


def write_one(y):
    y.data[1, 2, 3, 4] = 7
    return y


def pad_and_write(y):
    y = F.pad(y, (0, 1))
    y.detach().numpy()[0, 0, 0, 0] = 7
    return y


@pytest.mark.parametrize("change", [swap, write_one, pad_and_write])
@pytest.mark.parametrize("as_hook", [False, True])
def test_an_output_that_was_changed_behind_autograd_is_kept(change, as_hook):
    original, model = blocks.pair(Changes(nn.Identity() if as_hook else change))
    for each in (original, model) * as_hook:
        each.last.register_forward_pre_hook(lambda _, arguments: change(*arguments))
    blocks.assert_same(original, model, blocks.images(), bt.recompute()(model))
