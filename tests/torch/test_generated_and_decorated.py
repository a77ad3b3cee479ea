"""Fusion in a `forward` that `torch.fx` has written, or that has decorators."""

import copy
import functools
import pickle

import pytest
import torch
from torch import fx, nn

import bnorm.torch as bt
from support import blocks, torchscript


def assert_fused(original, converted, run=None):
    blocks.assert_same(original, converted, blocks.images(), run)
    assert set(blocks.operators(lambda: converted(blocks.images()))) <= {"add"}
    assert "fused" in bt.report(converted).counts


@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_graph_module(copied):
    original = blocks.randomized(blocks.small_resnet())
    converted = bt.convert(fx.symbolic_trace(copy.deepcopy(original)))
    assert_fused(original, copied(converted))
    assert bt.report(converted).counts == {"fused": 8}


def test_a_graph_module_that_is_edited_compiled_scripted_and_folded():
    original, converted = blocks.pair(fx.symbolic_trace(blocks.small_resnet()))
    for model in (original, converted):
        first = next(node for node in model.graph.nodes if node.target == "relu")
        first.op, first.target = "call_function", torch.tanh
        model.recompile()
    assert bt.report(converted)[0].detail == "tanh"
    assert_fused(original, converted, torch.compile(converted, backend="eager", fullgraph=True))
    x = blocks.images()
    torch.testing.assert_close(torchscript.script(converted)(x), original(x))
    assert bt.report(bt.fold(converted)).counts == {"folded": 8}
    torch.testing.assert_close(converted(x), original(x))


def counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs) * 2

    wrapper.calls = 0
    return wrapper


def without_wraps(function):
    def wrapper(self, x):
        return function(self, x.flip(0))

    return wrapper


def looks_it_up(function):
    factors = {function: 3}

    @functools.wraps(function)
    def wrapper(self, x):
        return function(self, x) * factors[function]

    return wrapper


def decorated(*decorators):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(4)

        def forward(self, x):
            return self.norm(x).relu()

        for decorator in decorators:
            forward = decorator(forward)

    return nn.Sequential(nn.Conv2d(4, 4, 1), Block())


@pytest.mark.parametrize(
    "decorators",
    [[counted], [without_wraps], [torch.autocast("cpu", enabled=False), torch.enable_grad()]],
)
def test_decorators_run_around_the_fused_method(decorators):
    original, converted = blocks.pair(decorated(*decorators))
    assert_fused(original, converted)
    assert getattr(type(original[1]).forward, "calls", 5) == 5


def test_a_decorator_that_looks_at_the_function_sees_the_original():
    original, converted = blocks.pair(decorated(looks_it_up))
    blocks.assert_same(original, converted, blocks.images())
    assert bt.report(converted)[0].status == "fused"


def test_new_code_under_a_decorator_runs(monkeypatch):
    original, converted = blocks.pair(decorated(counted))
    inner = type(original[1]).forward.__wrapped__
    monkeypatch.setattr(inner, "__code__", (lambda self, x: self.norm(x).sin()).__code__)
    blocks.assert_same(original, converted, blocks.images())
    assert bt.report(converted).counts == {"plain": 1}
