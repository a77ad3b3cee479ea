"""`with bt.mask(model, ...)`."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import bnorm.torch as bt
from bnorm.torch.nn.blocks import padding_of
from support import blocks

pytestmark = pytest.mark.usefixtures("_one_thread")

LENGTHS = torch.tensor([7, 3, 5])
MASK = torch.arange(7) < LENGTHS[:, None]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, x):
        x = torch.relu(self.norm(self.conv(x)) + x)
        return self.last(x).sigmoid()

    def by_hand(self, x, mask):
        x = torch.relu(self.norm(self.conv(x), mask[:, None]) + x)
        return self.last(x, mask[:, None]).sigmoid()


def pair():
    model = bt.convert(blocks.randomized(Block()))
    return model, copy.deepcopy(model), torch.randn(3, 4, 7, dtype=torch.float64)


@pytest.mark.parametrize("given", [MASK, MASK.long(), LENGTHS, LENGTHS.tolist()])
def test_every_form_reaches_fused_norms(given):
    model, twin, x = pair()
    with bt.mask(model, given):
        actual = blocks.outcome(model, x)
    assert_close(actual, blocks.outcome(twin, x, functools.partial(twin.by_hand, mask=MASK)))
    assert_close(model(x), twin(x))


@pytest.mark.parametrize(
    "reentrant", [(False,), (True,), (True, True), (True, False), (False, False)]
)
def test_checkpointing_finds_each_calls_own_mask(reentrant):
    model, twin, x = pair()

    def run(function, x, wrapped):
        for kind in reentrant if wrapped else ():
            function = functools.partial(checkpoint, function, use_reentrant=kind)
        return function(x)

    def gradients(model, wrapped):
        leaf = x.clone().requires_grad_()
        with bt.mask(model, MASK):
            loss = run(model, leaf, wrapped).square().sum()
        loss = loss + run(model, leaf, wrapped).square().sum()
        with bt.mask(model, ~MASK):
            (loss + run(model, leaf, wrapped).square().sum()).backward()
        return leaf.grad, [p.grad for p in model.parameters()], model.state_dict()

    assert_close(gradients(model, True), gradients(twin, False))


def test_compiled():
    model, twin, x = pair()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mask in (MASK, ~MASK):
        with bt.mask(model, mask):
            assert_close(compiled(x), twin.by_hand(x, mask))
    assert_close(compiled(x), twin(x))
    with bt.mask(model, MASK):
        y, snapshot = (
            checkpoint(compiled, x.requires_grad_(), use_reentrant=True),
            copy.deepcopy(model),
        )
    assert_close(snapshot(x), twin(x))
    with pytest.raises(RuntimeError, match="cannot find its mask"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("layer", "shape", "dim", "lined_up"),
    [
        (bt.BatchNorm1d(2, axis=-1), (3, 7, 2), -1, (3, 7, 1)),
        (bt.BatchNorm2d(2), (3, 2, 4, 7), -1, (3, 1, 1, 7)),
        (bt.BatchNorm2d(2), (3, 2, 7, 7), 1, (3, 1, 7, 1)),
    ],
)
def test_other_layouts(layer, shape, dim, lined_up):
    x = torch.randn(shape)
    for given in (MASK, LENGTHS):
        with bt.mask(layer, given, dim=dim):
            y = layer(x)
        assert torch.equal(y, layer(x, MASK.view(lined_up)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (MASK[:, 1:], r"mask has shape \(3, 6\), but a norm's input has shape \(3, 4, 7\)"),
        (MASK[:1], "mask has shape"),
        ([8, 1, 1], "lengths of up to 8"),
        ([1, 1], "there are 2 lengths"),
        ([1, -1, 1], "negative"),
        (MASK * 2, "only 0 and 1"),
    ],
)
def test_a_size_that_does_not_match_raises(given, message):
    model, twin, x = pair()
    with pytest.raises(ValueError, match=message), bt.mask(model, given):
        model(x)
    assert_close([model.state_dict(), model(x)], [twin.state_dict(), twin(x)])


def test_padding_no_longer_enters_a_conformers_statistics():
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as conformer

    config = transformers.Wav2Vec2ConformerConfig(hidden_size=8, conv_depthwise_kernel_size=3)
    module, x = conformer.Wav2Vec2ConformerConvolutionModule(config), torch.randn(3, 7, 8)

    def statistics(padding, masked):
        model = bt.convert(copy.deepcopy(module))
        padded = nn.functional.pad(x * MASK[..., None], (0, 0, 0, padding))
        with bt.mask(model, LENGTHS if masked else [7 + padding] * 3):
            model(padded)
        return torch.stack([model.batch_norm.running_mean, model.batch_norm.running_var])

    assert_close(statistics(1, True), statistics(50, True))
    assert not torch.allclose(statistics(1, False), statistics(50, False))


def no_wrapper(model, x):
    return model(x)


@pytest.mark.parametrize(
    "run",
    [no_wrapper, *(functools.partial(checkpoint, use_reentrant=kind) for kind in (False, True))],
)
def test_a_mask_is_held_only_while_a_backward_pass_can_ask_for_it(run):
    model, _, x = pair()
    with bt.mask(model, MASK):
        held = weakref.ref(padding_of(model.norm))
        loss = run(model, x.requires_grad_()).sum()
    assert (held() is None) == (run is no_wrapper)
    loss.backward()
    del loss
    gc.collect()
    assert held() is None


def test_a_checkpoint_keeps_its_mask_under_other_hooks_and_many_evaluations():
    model, twin, x = pair()

    def offloaded(x):
        x = x.sin()
        with torch.autograd.graph.save_on_cpu():
            return model(x)

    with bt.mask(model, MASK):
        y = checkpoint(offloaded, x.requires_grad_(), use_reentrant=False)
    for _ in range(300):
        with bt.mask(model, ~MASK):
            pass
    assert_close(*(torch.autograd.grad(t.sum(), x) for t in (y, twin.by_hand(x.sin(), MASK))))


def test_frozen_norms_zero_the_padding_or_warn():
    model, x = nn.ModuleDict({"stem": DetrFrozenBatchNorm2d(2)}), torch.ones(3, 2, 1, 7)
    with bt.mask(model, LENGTHS):
        assert torch.equal(model.stem(x)[:, 0, 0] != 0, MASK)
        with pytest.warns(UserWarning, match="'stem' leaves its padding as it is"):
            assert model.stem(x[:2]).all()
