"""What a user overrides or patches runs in a converted model, as it does in the original."""

import copy
import functools
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.SiLU(), nn.Tanh(), nn.GELU(), nn.ELU()]
        layers += [nn.Dropout(0), nn.Dropout2d(0), nn.Identity()]
        self.layers = nn.Sequential(
            *(each for layer in layers for each in (nn.BatchNorm2d(8), layer, nn.Sigmoid()))
        )
        self.norm, self.instance = nn.BatchNorm2d(8), nn.InstanceNorm2d(8)
        self.chain = nn.Sequential(
            *(nn.BatchNorm2d(8), nn.ReLU(), nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3, groups=8))
        )

    def forward(self, x):
        y = F.relu(F.dropout(self.norm(self.layers(x)), 0.0))
        y = self.norm(y).tanh()
        y = self.norm(self.chain(y))
        y += x
        return self.norm(self.instance(y)) + x


def bent(owner, name):
    """Patch a function with a wrapper that passes for it, and gives another result."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs).sin()

    return mock.patch.object(owner, name, wrapper)


PLACES = [
    *((F, name) for name in ("relu", "hardtanh", "silu", "gelu", "elu", "dropout", "dropout2d")),
    *((F, name) for name in ("batch_norm", "instance_norm", "conv2d", "pad")),
    *((torch, name) for name in ("relu", "relu_", "tanh", "batch_norm", "instance_norm")),
    *((torch._C._nn, name) for name in ("silu", "hardtanh", "elu", "pad")),
    *((Tensor, name) for name in ("tanh", "__add__", "__iadd__")),
    *((cls, "forward") for cls in (nn.ReLU, nn.Identity, nn.Dropout, nn.Conv2d, nn.BatchNorm2d)),
    (nn.BatchNorm2d.__base__, "forward"),
    (nn.Conv2d, "_conv_forward"),
    (nn.InstanceNorm2d, "_apply_instance_norm"),
    (nn.Module, "_call_impl"),
    (torch._VF, "dropout"),
]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: f"{place[0].__name__}.{place[1]}")
def test_a_patch_runs_while_it_lasts(place):
    original = blocks.randomized(Everything())
    converted, x = bt.convert(copy.deepcopy(original), instance=True), blocks.images(8)
    with torch.no_grad():
        unpatched = copy.deepcopy(original)(x)
        with bent(*place):
            assert not torch.allclose(copy.deepcopy(original)(x), unpatched)
    with bent(*place):
        blocks.assert_same(original, converted, x, tol=1e-7)
    assert "batch_norm" not in blocks.operators(lambda: converted(x))


@pytest.mark.parametrize("place", [(F, "relu"), (F, "batch_norm")], ids=["relu", "batch_norm"])
def test_compiled_code_runs_a_patch(place):
    original, converted = blocks.pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    function, x, results = getattr(*place), blocks.images(), []
    # The compiler itself takes a wrapper with the name of PyTorch's function for that function.
    with mock.patch.object(*place, lambda *args, **kwargs: function(*args, **kwargs).sin()):
        for model in (original, converted):
            torch.compiler.reset()
            results.append(torch.compile(model, backend="eager")(x))
    assert_close(*results)


@pytest.mark.parametrize("place", [(F, "batch_norm"), (nn.BatchNorm2d, "forward"), (F, "relu")])
@pytest.mark.parametrize(
    "make", [lambda: bt.BatchNorm2d(4), lambda: bt.convert(nn.BatchNorm2d(4), sync=True)]
)
def test_our_own_and_synchronized_layers_give_way_too(make, place):
    fused, x = bt.Fused(make().double(), nn.ReLU()), blocks.images()
    with bent(*place):
        assert_close(fused(x), F.relu(nn.BatchNorm2d(4).double()(x)))
        assert bt.report(fused).counts["fused"] == 0


def test_a_wrapper_of_forward_keeps_the_options_and_can_be_undone_by_hand(monkeypatch):
    norm, x = bt.convert(nn.BatchNorm1d(1), ghost=2), torch.tensor([[0.0], [2], [10], [14]])
    expected, forward = norm(x), nn.BatchNorm1d.forward
    with bent(nn.BatchNorm1d, "forward"):
        assert_close(norm(x), expected.sin())
    monkeypatch.setattr(nn.BatchNorm1d, "forward", forward)
    assert_close(norm(x), expected)


def test_a_patch_that_cannot_take_an_option_is_refused():
    norm = bt.convert(nn.BatchNorm1d(1), ghost=2)
    with bent(F, "batch_norm"), pytest.raises(RuntimeError, match="has been patched"):
        norm(torch.randn(4, 1))
    assert (norm.num_batches_tracked, norm.running_var) == (0, 1)


class LooksUp(nn.BatchNorm2d):
    def __getattr__(self, name):
        found = super().__getattr__(name)
        return found.exp() if name == "weight" and "is_built" in vars(self) else found


@pytest.mark.parametrize(
    ("position", "name", "table"),
    [(0, "bias", "_parameters"), (0, "weight", "_parameters"), (2, "weight", "_parameters")],
)
@pytest.mark.parametrize("way", ["property", "attribute"])
def test_an_attribute_that_hides_a_parameter(monkeypatch, position, name, table, way):
    layers = nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)
    models, x = blocks.pair(nn.Sequential(*layers)), blocks.images(8)
    models[1](x), models[0](x)
    if way == "property":
        hiding = property(lambda self: 2 * getattr(self, table)[name])
        monkeypatch.setattr(type(layers[position]), name, hiding, raising=False)
    for model in models * (way == "attribute"):
        vars(model[position])[name] = 2 * getattr(model[position], name).detach()
    blocks.assert_same(*models, x)


def test_a_subclass_with_its_own_look_up():
    norm = LooksUp(4)
    norm.is_built = True
    blocks.assert_same(*blocks.pair(nn.Sequential(norm, nn.ReLU())), blocks.images())


OLDER_PATCHES = """
import copy, torch
from torch import nn
import torch.nn.functional as F

relu, call, forward = F.relu, nn.Module.__call__, nn.BatchNorm1d.__base__.forward
F.relu = lambda x, inplace=False: relu(x) + 1
nn.Tanh.forward = lambda self, x: x.sin()
nn.Module.__call__ = lambda self, x: call(self, x) * 2
nn.BatchNorm1d.__base__.forward = lambda self, x: forward(self, x) + 3
import bnorm.torch as bt

x = torch.randn(4, 2)
assert torch.allclose(bt.BatchNorm1d(2, ghost=2)(x)[:2], nn.BatchNorm1d(2)(x[:2]), atol=1e-3)
nn.BatchNorm1d.__base__.forward = forward
plain = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.BatchNorm1d(2), nn.Tanh())
converted = bt.convert(copy.deepcopy(plain))
assert torch.allclose(converted(x), plain(x), atol=1e-3)
nn.Module.__call__ = call
assert torch.allclose(converted(x), plain(x), atol=1e-3)
"""


def test_patches_that_are_older_than_the_import():
    done = subprocess.run([sys.executable, "-c", OLDER_PATCHES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def own_forward(self, x):
    return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)


REPLACEMENTS = {
    "instance": lambda norm, new: mock.patch.object(norm, "forward", types.MethodType(new, norm)),
    "class": lambda norm, new: mock.patch.object(type(norm), "forward", new),
    "base": lambda norm, new: mock.patch.object(nn.BatchNorm1d, "forward", new),
}


@pytest.mark.filterwarnings("ignore:.* cannot take a mask")
@pytest.mark.parametrize("where", REPLACEMENTS)
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, bt.BatchNorm1d])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_replaced_forward_runs_unless_it_would_drop_a_mask_or_an_option(where, cls, is_alone):
    norm, x = cls(4), torch.randn(6, 4)
    model = bt.convert(norm if is_alone else nn.Sequential(norm, nn.Identity()))
    with REPLACEMENTS[where](norm, own_forward):
        assert torch.equal(model(x), own_forward(copy.deepcopy(norm), x))
        before = copy.deepcopy(norm.state_dict())
        with bt.mask(model, torch.arange(6) < 4), pytest.raises(RuntimeError, match="its mask"):
            model(x)
        norm.ghost = 2
        with pytest.raises(RuntimeError, match="would ignore ghost=2"):
            model(x)
        torch.testing.assert_close(norm.state_dict(), before)
        assert torch.equal(model.eval()(x), own_forward(norm, x))


@pytest.mark.parametrize("where", REPLACEMENTS)
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, bt.BatchNorm1d])
def test_a_replaced_forward_that_calls_the_original_keeps_the_options(where, cls):
    norm, x = bt.convert(cls(4), ghost=2), torch.randn(6, 4)
    expected, original = norm(x), (nn.BatchNorm1d if where == "base" else cls).forward
    with REPLACEMENTS[where](norm, lambda self, x: 2 * original(self, x)):
        assert torch.equal(norm(x), 2 * expected)


@pytest.mark.parametrize("where", REPLACEMENTS)
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, bt.BatchNorm1d])
def test_compiled_code_checks_a_replaced_forward_too(where, cls):
    norm, x = cls(4), torch.randn(6, 4)
    model = bt.convert(nn.Sequential(norm, nn.Identity()), ghost=2, fuse=cls is nn.BatchNorm1d)
    expected, original = model(x), (nn.BatchNorm1d if where == "base" else cls).forward
    torch.compiler.reset()
    with REPLACEMENTS[where](norm, lambda self, x: 2 * original(self, x)):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), 2 * expected)
    before = copy.deepcopy(norm.state_dict())
    torch.compiler.reset()
    with REPLACEMENTS[where](norm, own_forward), pytest.raises(RuntimeError, match="ghost=2"):
        torch.compile(model, backend="eager")(x)
    assert_close(norm.state_dict(), before)


def test_a_forward_that_is_replaced_by_its_compiled_self():
    norm, x = bt.convert(nn.BatchNorm1d(4), ghost=2), torch.randn(6, 4)
    expected = norm(x)
    norm.forward = torch.compile(norm.forward, backend="eager", fullgraph=True)
    for _ in range(12):
        torch.testing.assert_close(norm(x), expected)


def test_a_patch_that_a_hook_makes_between_two_steps(monkeypatch):
    layers = (layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()))
    outputs, x = [], torch.randn(6, 4, dtype=torch.float64)
    for model in blocks.pair(nn.Sequential(*layers)):
        model(x)
        model[3].register_forward_hook(
            lambda *_: monkeypatch.setattr(F, "relu", lambda x, inplace: x.sin())
        )
        outputs.append(model(x))
        monkeypatch.undo()
    assert_close(*outputs)


class PatchesRelu(nn.Conv2d):
    def _conv_forward(self, *arguments):
        F.relu = lambda x, inplace=False: x.sin()
        return super()._conv_forward(*arguments)


def test_a_patch_that_a_convolution_makes_between_two_steps():
    layers = nn.BatchNorm2d(4), nn.ReLU(), PatchesRelu(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
    outputs, x = [], blocks.images()
    for model in blocks.pair(nn.Sequential(*layers)):
        with mock.patch.object(F, "relu", F.relu):
            outputs.append(model(x))
    assert_close(*outputs)
