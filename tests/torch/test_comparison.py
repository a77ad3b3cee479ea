"""`compare`."""

import copy
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import bnorm.torch as bt
from bnorm.torch.tools import comparison, profiling


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(comparison, "_TURN_SECONDS", 0)


def network():
    layers = nn.Dropout(inplace=True), nn.Conv2d(4, 32, 1), nn.BatchNorm2d(32), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 1, 1))


@pytest.mark.parametrize("is_converted", [False, True])
def test_it_measures_and_changes_nothing(is_converted):
    model, x = bt.convert(network()) if is_converted else network(), torch.randn(8, 4, 16, 16)
    prune.random_unstructured(model[1], "weight", 0.5)
    model(x).sum().backward()

    def state():
        gradients = [p.grad for p in model.parameters()]
        return copy.deepcopy([x, model.state_dict(), gradients, torch.get_rng_state()])

    before, entries = state(), bt.report(model)
    found = bt.compare(model, x, seconds=0)
    assert_close(state(), before, rtol=0, atol=0)
    assert bt.report(model) == entries
    assert (found.before.kernel_calls, found.before.pytorch_calls) == (0, 1)
    assert (found.after.kernel_calls, found.after.pytorch_calls) == (1, 0)
    assert 0 < found.output_difference < 1e-5
    assert 0 < found.gradient_difference < 1e-4
    for side in (found.before, found.after):
        assert 0 < side.output_error < 1e-5
        assert 0 < side.gradient_error < 1e-4
        assert len(side.seconds_channels_last) == len(side.seconds)
    assert 0 < found.share_of_norms < 1
    # The input of SiLU is no longer kept.
    assert found.before.peak_bytes - found.after.peak_bytes > 0.9 * 8 * x.nbytes
    for shown in (str(found), found._repr_html_()):
        assert all(
            words in shown for words in ("Step, ms", "Peak memory", "float64", "1 fused", "±")
        )
    assert max(map(len, str(found).splitlines())) <= 100


def test_inference_with_keywords_and_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    model, example = network().eval(), {"input": torch.ones(1, 4, 3, 3)}
    found = bt.compare(model, example, seconds=0, progress=True)
    assert found.gradient_difference is None
    assert str(found).startswith("Inference")
    assert "Timing" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["in place", "forward", "wrapped", "a part"])
def test_a_compiled_model_is_timed_compiled(way):
    model, graphs = nn.Sequential(Block()), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    if way == "wrapped":
        model = torch.compile(model, backend=backend)
    elif way == "forward":
        model[0].forward = torch.compile(model[0].forward, backend=backend)
    else:
        model[0].compile(backend=backend)
        model = model if way == "a part" else model[0]
    found = bt.compare(model, torch.randn(2, 4, 3, 3), seconds=0)
    assert ["bnorm" in code for code in graphs] == [False, True]
    assert found.share_of_norms is None
    assert found.after.output_error < 1e-5
    assert "Both sides run compiled code" in str(found)


def test_one_side_does_not_use_up_the_graphs_of_the_other():
    model, graphs = Block(), []
    model.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        bt.compare(model, torch.randn(2, 4, 3, 3), seconds=0)
        assert torch._dynamo.config.recompile_limit == 1
    assert ["bnorm" in code for code in graphs] == [False, True]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class Fussy(Block):
    def forward(self, x):
        return super().forward(x.float()).view(-1)


def test_a_model_that_takes_neither_float64_nor_channels_last():
    found = bt.compare(Fussy(), torch.randn(2, 4, 3, 3), seconds=0)
    assert (found.after.output_error, found.after.seconds_channels_last) == (None, ())
    assert "does not run in float64" in str(found)


@pytest.mark.parametrize(
    ("after", "last", "speedup", "words"),
    [
        ((0.8, 0.79, 0.81, 0.8, 0.8), 1, 1.25, "1.25x (between 1.23x and 1.27x), which is faster"),
        ((2, 2, 2, 2, 2), 1, 0.5, "which is slower"),
        ((0.8, 0.4, 1.25, 0.8, 0.8), 1, 1.25, "the answer, which lies between 0.80x and 2.00x"),
        ((0.25,) * 5, 1, 2, "the noise hides the answer, since"),
        ((0.8,) * 5, 0.5, 1.25, "Channels last makes both faster: 2.00x before, 1.60x after"),
    ],
)
def test_what_it_concludes_from_the_times(after, last, speedup, words):
    found = bt.compare(Block(), torch.randn(2, 4, 3, 3), seconds=0)
    sides = {
        name: replace(getattr(found, name), seconds=seconds, seconds_channels_last=(last,) * 5)
        for name, seconds in {"before": (1,) * 5, "after": after}.items()
    }
    found = replace(found, share_of_norms=0.5, **sides)
    assert found.speedup == speedup
    assert words in str(found)
    assert ("Channels last" in str(found)) == (last < 1)


def test_a_pause_within_one_operator_does_not_count_for_the_share(monkeypatch):
    times = iter([{"conv": 900, "norm": 1}, {"conv": 1, "norm": 900}, {"conv": 2, "norm": 2}])
    once = lambda *_: profiling.Profile(0, 1, Counter(), Counter(next(times)))  # noqa: E731
    monkeypatch.setattr(profiling, "_profile_once", once)
    assert profiling.profile(lambda: None, on_gpu=False).microseconds == {"conv": 1, "norm": 1}


def test_a_frozen_model_is_timed_with_the_gradient_of_its_input(monkeypatch):
    calls, backward = [], torch.autograd.backward
    monkeypatch.setattr(torch.autograd, "backward", lambda *a: calls.append(backward(*a)))
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    bt.compare(network().requires_grad_(False), x * 2, seconds=0)
    assert calls
    assert x.grad is None


def test_it_says_when_float64_is_no_measure():
    class Noisy(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * torch.rand(x.shape, dtype=x.dtype)

    model, x = nn.Sequential(nn.BatchNorm1d(4), Noisy(4)), torch.randn(8, 4)
    assert "gives other results" in str(bt.compare(model, x, seconds=0))
    assert "not finite" in str(bt.compare(model, x * torch.nan, seconds=0))


def test_refusals():
    with pytest.raises(ValueError, match="no batch norm"):
        bt.compare(nn.Linear(1, 1), torch.ones(1))
    with pytest.raises(TypeError, match="example is a NoneType"):
        bt.compare(model := network(), None)
    model.peek = lambda: model[2]
    with pytest.raises(TypeError, match="would still reach the original"):
        bt.compare(model, torch.ones(2, 4, 3, 3))
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="deepcopy fails"):
        bt.compare(model, torch.ones(2, 4, 3, 3))
