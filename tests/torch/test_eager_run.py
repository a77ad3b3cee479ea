"""An ordinary eager call: writing over a convolution's result, and noticing changes."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import bnorm.torch as bt
from support import blocks, torchscript


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU()
        self.other = nn.BatchNorm2d(4)


class Plain(Block):
    def forward(self, x):
        out = self.conv(x)
        out = self.norm(out)
        out += x
        return self.relu(out)


class ReadsItAgain(Block):
    def forward(self, x):
        out = self.conv(x)
        return self.relu(self.norm(out)), out


class KeepsAView(Block):
    def forward(self, x):
        out = self.conv(x)
        view = out[0].detach()
        out = self.norm(out)
        return out, view


class TwoNorms(Block):
    def forward(self, x):
        out = self.conv(x)
        first = self.norm(out)
        out = self.other(out)
        return self.relu(out), first


class AddsItself(Block):
    def forward(self, x):
        out = self.conv(x)
        return self.norm(out) + out


class Branches(Block):
    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        out += self.other(self.conv(out * 1))
        out += self.norm(self.conv(x))
        return self.relu(out)


def peek():
    return {name: value * 1 for name, value in sys._getframe(1).f_locals.items() if len(name) == 1}


class LeavesVariables(Block):
    def forward(self, x):
        a = self.conv(x)
        b = self.norm(a)
        c = self.other(self.conv(x))
        d = self.relu(c)
        return peek(), self.relu(b), d


@pytest.fixture
def results_of_convolutions(monkeypatch):
    addresses = []

    def conv2d(*arguments):
        y = torch.conv2d(*arguments)
        addresses.append(y.data_ptr())
        return y

    monkeypatch.setattr(F, "conv2d", conv2d)
    return addresses


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_a_result_that_nobody_else_holds_is_overwritten(mode, training, results_of_convolutions):
    original, model = (m.train(training) for m in blocks.pair(Plain()))
    x = blocks.images()
    with mode():
        for _ in range(2):
            expected, actual = original(x), model(x)
            assert_close((actual, model.state_dict()), (expected, original.state_dict()))
    assert actual.data_ptr() == results_of_convolutions[-1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cls", [ReadsItAgain, KeepsAView, TwoNorms, AddsItself, LeavesVariables])
def test_one_that_can_still_be_seen_is_not(cls, mode):
    original, model = (m.eval() for m in blocks.pair(cls()))
    x = blocks.images()
    with mode():
        for _ in range(3):
            assert_close(model(x), original(x))


@pytest.mark.parametrize("hold", [lambda y: y, torch.detach, torch.Tensor.numpy, torch.flatten])
@pytest.mark.parametrize("route", ["hook", "patch"])
def test_nor_is_one_that_a_tool_holds(route, hold, monkeypatch):
    (_, model), x, held = blocks.pair(Plain()), blocks.images(), []
    with torch.no_grad():
        expected, _ = model.conv(x), model.eval()(x)
        if route == "hook":
            model.conv.register_forward_hook(lambda *given: held.append(hold(given[-1])))
        else:
            monkeypatch.setattr(
                F, "conv2d", lambda *given: held.append(hold(y := torch.conv2d(*given))) or y
            )
        model(x)
    assert torch.equal(torch.as_tensor(held[0]).view(expected.shape), expected)


def test_nor_is_memory_that_the_caller_has_lent():
    model = bt.convert(nn.Sequential(nn.Identity(), nn.BatchNorm1d(3), nn.ReLU())).eval()
    array = -torch.ones(2, 3).numpy()
    with torch.no_grad():
        for _ in range(2):
            model(torch.from_numpy(array))
    assert (array == -1).all()


def test_branches_that_are_added_in_place_are_fused():
    class Sum(Block):
        def forward(self, x):
            out = self.norm(x)
            out += x
            out += self.other(self.conv(x))
            return self.relu(out)

    for cls in (Sum, Branches):
        blocks.assert_same(*blocks.pair(cls()), blocks.images())
    _, model = blocks.pair(Sum())
    assert not blocks.operators(lambda: model(blocks.images()))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


class EntersAMode(Block):
    def forward(self, x, mode):
        out = self.relu(self.norm(self.conv(x)))
        with mode:
            out = self.relu(self.norm(self.conv(out)))
        return self.relu(self.norm(self.conv(out)))


def test_a_mode_that_is_entered_inside_forward_sees_the_norm():
    model = blocks.pair(EntersAMode())[1]
    for _ in range(2):
        model(blocks.images(), mode := Watch())
        assert sum(name.startswith("bnorm") for name in mode.seen) == 1


@pytest.mark.parametrize("name", ["conv", "norm", "relu", None])
def test_a_hook_that_comes_after_the_first_calls_runs(name):
    (original, model), x, calls = blocks.pair(Plain()), blocks.images(), []
    blocks.assert_same(original, model, x)
    register = nn.modules.module.register_module_forward_hook
    register = getattr(model, name).register_forward_hook if name else register
    with register(lambda module, *_: calls.append(module)):
        model(x)
    assert calls == (
        [getattr(model, name)] if name else [model.conv, model.norm, model.relu, model]
    )


class OwnCall(nn.Conv2d):
    def _call_impl(self, x):
        return super()._call_impl(x) * 2


class Borrowing(nn.Conv2d):
    def _conv_forward(self, *arguments):
        self.last = super()._conv_forward(*arguments).numpy().copy()
        return torch.from_numpy(self.last)


def with_forward(module, forward):
    module.forward = forward
    return module


UNUSUAL = {
    "traced": lambda: torchscript.trace(nn.Conv2d(4, 4, 1).double(), blocks.images()),
    "scripted": lambda: torchscript.script(nn.ReLU()),
    "own call": lambda: OwnCall(4, 4, 1),
    "a function for forward": lambda: with_forward(nn.ReLU(), torch.neg),
    "another's forward": lambda: with_forward(nn.ReLU(), nn.Softplus().forward),
    "borrowed memory": lambda: Borrowing(4, 4, 1),
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_children(make):
    model = nn.Sequential(make(), nn.BatchNorm2d(4), make(), nn.BatchNorm2d(4), nn.ReLU())
    (original, converted), x = (m.eval() for m in blocks.pair(model)), blocks.images()
    with torch.no_grad():
        for _ in range(2):
            assert_close(*((m(x), getattr(m[2], "last", 0)) for m in (converted, original)))
