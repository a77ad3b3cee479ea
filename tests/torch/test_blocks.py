"""Blocks end, whatever the order in which threads or tasks leave them."""

import contextvars
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks


def in_a_thread(function, *arguments):
    outcomes = []

    def run():
        try:
            outcomes.append(function(*arguments))
        except RuntimeError as error:
            outcomes.append(error)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return outcomes[0]


def one_norm():
    return bt.convert(nn.Sequential(nn.BatchNorm1d(1, momentum=None), nn.ReLU()))


def unmasked(model):
    return int(model.eval()(torch.ones(1, 1, 8)).count_nonzero())


@pytest.mark.parametrize("elsewhere", [in_a_thread, lambda f: contextvars.Context().run(f)])
def test_a_mask_holds_everywhere_and_an_overlapping_one_is_refused(elsewhere):
    model = one_norm()

    def overlap():
        with pytest.raises(RuntimeError, match="mask block of another"), bt.mask(model, [5]):
            pass
        return unmasked(model)

    with bt.mask(model, [3]):
        assert elsewhere(overlap) == 3
        with bt.mask(model, [2]):
            assert unmasked(model) == 2
        assert unmasked(model) == 3
    assert unmasked(model) == 8


@pytest.mark.parametrize("first", [bt.pause_updates, bt.pool_updates])
@pytest.mark.parametrize("second", [bt.pause_updates, bt.pool_updates])
def test_overlapping_blocks_each_hold_until_their_own_end(first, second):
    model, taken = one_norm(), []
    a, b = first(model), second(model)
    a.__enter__()
    in_a_thread(b.__enter__)
    model(torch.full((2, 1), 1.0))
    taken += [1.0] * (first is second is bt.pool_updates)
    a.__exit__(None, None, None)
    model(torch.full((2, 1), 2.0))
    taken += [2.0] * (second is bt.pool_updates)
    in_a_thread(b.__exit__, None, None, None)
    model(torch.full((2, 1), 6.0))
    taken.append(6.0)
    assert model[0].num_batches_tracked == len(taken)
    assert_close(model[0].running_mean.item(), sum(taken) / len(taken))


@pytest.mark.parametrize("block", [bt.recompute, bt.disabled])
def test_blocks_without_a_model_that_end_out_of_order(block):
    model, x = one_norm(), torch.randn(4, 1)
    a, b = block(), block()
    for step in (a.__enter__, b.__enter__):
        step()
    for each in (a, b):
        each.__exit__(None, None, None)
    assert not blocks.operators(lambda: model(x))
    assert not hasattr(model(x).grad_fn, "recipe")


def test_a_clone_is_in_the_block_only_while_that_lasts():
    model = one_norm()
    with bt.mask(model, [3]), bt.pause_updates(model):
        twin = blocks.cloned(model)
        assert unmasked(twin) == 3
    assert unmasked(twin) == 8
    twin.train()(torch.randn(4, 1))
    assert twin[0].num_batches_tracked == 1
