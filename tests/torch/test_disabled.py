"""`disabled` and `BNORM_DISABLE`."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from support import blocks, warm

pytestmark = pytest.mark.usefixtures("_one_thread")


def kernels(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return sum(event.name.startswith("bnorm::") for event in profile.function_events)


@pytest.mark.parametrize("compiled", [False, True])
def test_it_gives_pytorchs_bits_and_ends(compiled):
    original, converted = blocks.pair(blocks.ResNet((1,), 2))
    run = torch.compile(converted, backend="eager", fullgraph=True) if compiled else converted
    x = blocks.images()
    y = run(x)
    original(x)
    with bt.disabled(), bt.recompute():
        with bt.disabled():
            assert "bnorm is off" in bt.report(converted)[0].detail
        assert torch.equal(run(x), original(x))
        blocks.assert_same(original, converted, x, run, tol=1e-12)
        assert not kernels(lambda: run(x).sum().backward())
        assert compiled or not kernels(lambda: y.sum().backward())
        assert not kernels(lambda: bt.recalibrate(converted, [x]))
    converted.train()
    assert kernels(lambda: run(x))


def test_options_masks_and_wide_statistics_keep_their_meaning():
    model = bt.convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()), unbiased=False).bfloat16()
    twin, x = copy.deepcopy(model), torch.randn(3, 2, 5).bfloat16()
    with bt.mask(model, [5, 2, 1]), bt.mask(twin, [5, 2, 1]):
        expected = twin(x)
        with bt.disabled():
            assert_close(model(x), expected)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("is_off_in_forward", [False, True])
def test_a_checkpoint_runs_again_as_it_ran(is_off_in_forward):
    original, converted = blocks.pair(blocks.small_resnet())
    x = blocks.images().requires_grad_()
    with bt.disabled() if is_off_in_forward else contextlib.nullcontext():
        y = checkpoint(converted, x, use_reentrant=False)
    with contextlib.nullcontext() if is_off_in_forward else bt.disabled():
        assert_close(*(torch.autograd.grad(t.square().sum(), x) for t in (y, original(x))))


def test_the_variable():
    code = "import torch, bnorm.torch as bt; n = bt.BatchNorm1d(2); "
    code += "print(n(torch.ones(2, 2)).grad_fn.name(), bt.report(n)[0].detail)"
    printed = warm.run("-c", code, BNORM_DISABLE="1")
    assert printed == "NativeBatchNormBackward0 bnorm is off, since BNORM_DISABLE is set"
