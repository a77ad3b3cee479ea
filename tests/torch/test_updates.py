"""`pause_updates` and `pool_updates`."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from support import blocks

C = 8


def network(**settings):
    """Its first norm runs as one with a convolution, and its second alone."""
    torch.manual_seed(0)
    first, second = (nn.BatchNorm1d(C, **settings) for _ in range(2))
    return nn.Sequential(first, nn.ReLU(), nn.Conv1d(C, C, 3, groups=C), second, nn.SiLU()).double()


def batches(mean=0.0):
    sizes = (2, 5, 3)
    return [torch.randn(n, C, 7, dtype=torch.float64) * n + mean + n for n in sizes]


def state(model):
    return copy.deepcopy(model.state_dict())


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), [*model.parameters()])


@pytest.mark.parametrize("options", [{}, {"online": True}, {"skip_nonfinite": True}], ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_paused_model_computes_the_same_and_changes_nothing(momentum, options):
    model = bt.convert(network(momentum=momentum), **options)
    model(batches()[0])
    before = state(model)
    for x in batches():
        expected = gradients(copy.deepcopy(model), x)
        with bt.pause_updates(model):
            assert_close(gradients(model, x), expected)
            assert not blocks.operators(lambda x=x: model(x))
    assert_close(state(model), before, rtol=0, atol=0)
    model(x)
    assert model[0].num_batches_tracked == 2


def test_eval_mode_still_uses_the_running_statistics():
    model, x = network().eval(), batches()[0]
    expected, before = model(x), state(model)
    for block in (bt.pause_updates, bt.pool_updates):
        with block(model):
            assert_close(model(x), expected)
    assert_close(state(model), before)


TRANSFORMS = {
    "grad": lambda m, x: torch.func.grad(lambda x: m(x).square().sum())(x),
    "vmap": lambda m, x: torch.vmap(m)(torch.stack([x, x.square()])),
    "jacrev": lambda m, x: torch.func.jacrev(m)(x),
    "jvp": lambda m, x: torch.func.jvp(m, (x,), (x.cos(),)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_work_inside_and_name_it_outside(transform):
    model, x = bt.convert(network()), batches()[0]
    before = state(model)
    with bt.pause_updates(model):
        assert_close(transform(model, x), transform(network(track_running_stats=False), x))
    with pytest.raises(RuntimeError, match="pause_updates"):
        transform(model, x)
    assert_close(state(model), before, rtol=0, atol=0)


def after_one_large_batch(model, parts, run):
    """The state, if each norm had seen at once all that it sees of the parts."""
    expected, watched, seen = copy.deepcopy(model), copy.deepcopy(model), {0: [], 3: []}
    for i, inputs in seen.items():
        watched[i].register_forward_pre_hook(lambda _, given, to=inputs: to.append(given[0]))
    for x in parts:
        run(watched, x)
    for i, inputs in seen.items():
        expected[i](torch.cat(inputs))
    return state(expected)


WAYS = {
    "eager": lambda model, x: model(x),
    "without gradients": torch.no_grad()(lambda model, x: model(x)),
    "checkpointed": lambda model, x: checkpoint(model, x, use_reentrant=False).sum().backward(),
    "disabled": bt.disabled()(lambda model, x: model(x)),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)
def test_a_pool_makes_one_update_from_all_values(run):
    model, parts = network(), batches()
    expected, before = after_one_large_batch(model, parts, WAYS["eager"]), state(model)
    with bt.pool_updates(model):
        for x in parts:
            run(model, x)
        assert_close(state(model), before)
    assert_close(state(model), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"unbiased": False}, {"skip_nonfinite": True}], ids=str)
@pytest.mark.parametrize("momentum", [0.3, None])
def test_a_pool_follows_the_norms_settings_far_from_zero(momentum, options):
    model = bt.convert(network(momentum=momentum).float(), **options)
    for _ in range(2):
        parts = [x.float() for x in batches(1e5)]
        expected = after_one_large_batch(model, parts, WAYS["eager"])
        with bt.pool_updates(model):
            for x in parts:
                assert not blocks.operators(lambda x=x: model(x))
        assert_close(state(model), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_pool_leaves_out_padding_and_batches_that_are_not_finite(backend):
    norm, expected = (bt.BatchNorm1d(C, skip_nonfinite=True, backend=backend) for _ in range(2))
    x, mask = torch.randn(4, C, 7), torch.rand(4, 1, 7) < 0.6
    expected(x, mask)
    with bt.pool_updates(norm):
        norm(x[:1], mask[:1]), norm(x / 0), norm(x[1:], mask[1:])
    assert_close(state(norm), state(expected))


def test_an_error_leaves_no_update_and_ends_the_block():
    model = network()
    before = state(model)
    with pytest.raises(KeyboardInterrupt), bt.pool_updates(model):  # noqa: PT012
        model(batches()[0])
        raise KeyboardInterrupt
    assert_close(state(model), before)
    model(batches()[0])
    assert model[0].num_batches_tracked == 1


def test_blocks_inside_each_other():
    model, (a, b, c) = network(), batches()
    expected = after_one_large_batch(model, [a, c], WAYS["eager"])
    with bt.pool_updates(model):
        for x, inner in ((a, nullcontext), (b, bt.pause_updates), (c, bt.pool_updates)):
            with inner(model):
                model(x)
    with bt.pause_updates(model), bt.pool_updates(model):
        model(a)
    assert_close(state(model), expected)


@pytest.mark.parametrize("block", [bt.pause_updates, bt.pool_updates])
def test_a_copy_is_in_no_block(block):
    model = nn.Sequential(nn.BatchNorm1d(C), bt.BatchNorm1d(C)).double()
    with block(model):
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(batches()[0])
            assert [norm.num_batches_tracked for norm in other] == [1, 1]


@pytest.mark.parametrize(
    ("norm", "why"),
    [(bt.BatchNorm1d(C, online=True), "online=True"), (nn.LazyBatchNorm1d(), "lazy")],
)
def test_what_cannot_be_pooled_is_named(norm, why):
    with pytest.raises(ValueError, match=f"^0 cannot be pooled: .*{why}"):
        bt.pool_updates(nn.Sequential(norm)).__enter__()


def test_pooling_is_no_keyword():
    with pytest.raises(TypeError, match="unexpected keyword argument 'pooled'"):
        bt.BatchNorm1d(C, pooled=True)
