"""`compare`."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import bnorm.torch as bt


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
    assert 0 < found.share_of_norms < 1
    # The input of SiLU is no longer kept.
    assert found.before.peak_bytes - found.after.peak_bytes > 0.9 * 8 * x.nbytes
    for shown in (str(found), found._repr_html_()):
        assert all(words in shown for words in ("Step, ms", "Peak memory", "1 fused", "±"))
    assert max(map(len, str(found).splitlines())) <= 100


def test_inference_with_keywords_and_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    model, example = network().eval(), {"input": torch.ones(1, 4, 3, 3)}
    found = bt.compare(model, example, seconds=0, progress=True)
    assert found.gradient_difference is None
    assert str(found).startswith("Inference")
    assert "Timing" in capsys.readouterr().err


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
