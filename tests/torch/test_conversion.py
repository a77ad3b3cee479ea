"""Real models, and everything that a converted model has to survive."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images
from torch import nn
from torch.testing import assert_close
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import bnorm.torch as bt
from benchmarks import models
from support import blocks, warm
from support.blocks import assert_same, images, operators, pair, small_resnet

pytestmark = pytest.mark.usefixtures("_one_thread")

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("make", "channels", "fused", "norms"),
    [
        (
            lambda: models.build("resnet50", embedding_size=8, hidden_sizes=[16, 16, 32, 32]),
            3,
            53,
            53,
        ),
        (lambda: models.build("mobilenetv2", depth_multiplier=0.1, expand_ratio=2), 3, 52, 52),
        (blocks.ResNet, 4, 53, 53),
    ],
    ids=["resnet50", "mobilenetv2", "torchvision style"],
)
def test_coverage(make, channels, fused, norms):
    original, converted = pair(make())
    x = images(channels, 33)[:2]
    assert bt.report(converted).counts == {"fused": fused}
    assert_same(original, converted, x, tol=1e-6)
    assert not operators(lambda: converted(x))
    assert operators(lambda: original(x))["batch_norm"] == norms


@pytest.mark.parametrize(("name", "share"), [("resnet50", 1), ("mobilenetv2", 0.75)])
def test_it_keeps_no_more_for_backward(name, share):
    original, x = models.build(name), torch.randn(4, 3, 224, 224)
    converted = bt.convert(copy.deepcopy(original))
    before, after = (models.kept_bytes(m, lambda m=m: m(x).logits) for m in (original, converted))
    assert 0 < after <= share * before


def test_the_pretrained_resnet_sees_the_same_and_saves_as_itself(tmp_path):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = (np.stack(load_sample_images().images) / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    photographs = F.interpolate(
        torch.from_numpy(pixels).float().permute(0, 3, 1, 2), (224, 336), mode="area"
    )
    with torch.no_grad():
        expected = model(photographs).logits
        actual = bt.convert(model)(photographs).logits
        model.save_pretrained(tmp_path)
        loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
        assert torch.equal(loaded(photographs).logits, expected)
    assert bt.report(model).counts["fused"] == 53
    assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_names_classes_parameters_and_keys_are_kept_and_revert_undoes_it():
    model = small_resnet()
    modules = {name: (m, type(m)) for name, m in model.named_modules()}
    state, shown = model.state_dict(keep_vars=True), repr(model)
    assert bt.convert(bt.convert(model)) is model
    assert repr(model) == shown
    assert all(
        a is b
        for a, b in zip(model.state_dict(keep_vars=True).values(), state.values(), strict=True)
    )
    assert list(model.state_dict()) == list(state)
    for name, module in model.named_modules():
        assert module is modules[name][0]
        assert isinstance(module, modules[name][1])
    assert bt.report(model).counts == {"fused": 8}
    assert bt.report(bt.convert(model, fuse=False)).counts == {"plain": 8}
    assert bt.revert(bt.convert(model)) is model
    assert all(type(m) is cls for m, cls in modules.values())
    assert bt.report(model).counts == {"skipped": 8}


def test_a_copy_has_its_own_weights():
    original, converted = pair(small_resnet())
    average = torch.optim.swa_utils.AveragedModel(converted).module
    for parameter in converted.parameters():
        parameter.detach().zero_()
    assert_same(original, average, images())
    assert not operators(lambda: average(images()))


def test_it_loads_in_a_fresh_process(tmp_path):
    _, converted = pair(small_resnet().eval())
    x = images()
    torch.save((converted, x, converted(x).detach()), tmp_path / "model.pt")
    code = f"""
import torch
from support.blocks import operators
model, x, y = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
print(torch.equal(model(x), y), len(operators(lambda: model(x))))
"""
    assert warm.run("-c", code) == "True 0"


def test_what_the_first_release_pickled_still_opens():
    model, layer, moments, x, y = torch.load(
        TESTS / "fixtures" / "pickles-1.pt", weights_only=False
    )
    assert_close(torch.from_numpy(layer(model(x).detach())), y)
    assert bt.report(model).counts == {"fused": 2}
    assert (moments + moments).count == 2 * len(x)


def test_convert_sync_batchnorm_drops_no_activation():
    original, converted = pair(small_resnet())
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(converted)
    assert_same(original, synchronized, images())
    assert all(entry.detail.endswith("; synchronized") for entry in bt.report(synchronized))


def test_distributed_data_parallel_with_two_forwards(tmp_path):
    code = f"""
import sys, torch, torch.distributed as dist
from support.blocks import images, pair, small_resnet
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
torch.manual_seed(0)
original, converted = pair(small_resnet())
batches = [[images(), images()] for _ in range(2)]
parallel = torch.nn.parallel.DistributedDataParallel(converted)
sum(parallel(x).square().sum() for x in batches[rank]).backward()
sum(original(x).square().sum() / 2 for own in batches for x in own).backward()
torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (converted, original)))
dist.destroy_process_group()
"""
    warm.run_together(*(("-c", code, rank) for rank in range(2)), GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_autocast(memory_format):
    original, converted = (m.float().to(memory_format=memory_format) for m in pair(small_resnet()))
    x = images().float().to(memory_format=memory_format)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = original(x), converted(x)
        assert not operators(lambda: converted(x))
    actual.sum().backward()
    assert_close(actual, expected, rtol=0.05, atol=0.05)
    assert converted.bn1.weight.grad.dtype == torch.float32


def test_per_sample_gradients():
    def gradients(model):
        def loss(parameters, x):
            return torch.func.functional_call(model.eval(), parameters, x[None]).sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    x = images()
    assert_close(*map(gradients, pair(small_resnet())))


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class OwnInit(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4, eps=0.1)


class WithActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)
        self.drop, self.act = nn.Identity(), nn.SiLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps = 0.01
        for name in ("running_mean", "running_var", "weight", "bias"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return x * scale[:, None, None] + (self.bias - self.running_mean * scale)[:, None, None]


bt.register(WithActivation, then=["drop", "act"])
bt.register(Fixed, frozen=True)


@pytest.mark.parametrize(
    ("make", "status", "detail"),
    [
        (lambda: OwnForward(4), "skipped", "it has a forward of its own; see register"),
        (OwnInit, "fused", "relu"),
        (WithActivation, "fused", "silu"),
        (Fixed, "fused", "relu"),
        (lambda: DetrFrozenBatchNorm2d(4), "fused", "relu"),
    ],
)
def test_other_norms(make, status, detail):
    original, converted = pair(nn.Sequential(nn.Conv2d(4, 4, 3), make(), nn.ReLU()))
    x = images()
    assert bt.report(converted)[0] == ("1", status, detail)
    converted = copy.deepcopy(converted)
    assert_same(original, converted, x)
    assert_close(converted[1].eval()(x), original[1](x))
    assert type(bt.revert(converted)[1]) is type(original[1])


def test_a_frozen_norm_keeps_no_input_and_promotes_as_it_did():
    original, converted = pair(nn.Sequential(DetrFrozenBatchNorm2d(4), nn.ReLU()))
    x = images().requires_grad_()
    assert models.kept_bytes(converted, lambda: converted(x)) < 1.1 * x.nbytes
    assert_close(converted(x.float()), original(x.float()))


def test_the_report_says_why():
    model = nn.Sequential(
        nn.BatchNorm1d(2), nn.Softmax(1), nn.LazyBatchNorm1d(), nn.BatchNorm1d(2), nn.ReLU()
    )
    model.add_module("\x1b[31m", nn.BatchNorm1d(2, device="meta"))
    bt.convert(model)[4].register_forward_hook(lambda *_: None)
    lines = str(bt.report(model)).splitlines()
    expected = [
        "its result is read by `Softmax` in `Sequential.forward`, line",
        "it is lazy",
        "and that module has hooks",
        "device meta",
        "4 norms",
    ]
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert "\x1b" not in lines[3]


@pytest.mark.parametrize("function", [bt.convert, bt.revert, bt.report])
def test_only_modules(function):
    with pytest.raises(TypeError, match="model is a dict"):
        function({})


def test_the_loss_curves_of_the_digits_example_agree(capsys):
    main = runpy.run_path(TESTS.parent / "examples" / "digits.py")["main"]
    main.__globals__.update(EPOCHS=3, SIZE=12)
    main()
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split()[2:4] for line in lines if line.startswith("epoch")]
    theirs, ours = np.array(rows, float).T.reshape(2, 2, 3)
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    assert (ours[:, -1] < ours[:, 0] / 3).all()
