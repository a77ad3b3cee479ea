"""A backward pass writes over a large gradient only if nobody else can see that."""

import pytest
import torch
from torch import nn

import bnorm.torch as bt

SHAPE = (4, 8, 64, 64)


class Tap(torch.autograd.Function):
    """Notes the address of its gradient, and passes on a fresh copy."""

    @staticmethod
    def forward(ctx, x, addresses):
        ctx.addresses = addresses
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        fresh = dy.clone()
        ctx.addresses += dy.data_ptr(), fresh.data_ptr()
        return fresh, None


def block():
    return nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()).double()


def sample():
    torch.manual_seed(0)
    return torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it has another holder after a Function")
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_that_only_autograd_holds_is_reused(training):
    found = []
    for model in (block(), bt.convert(block())):
        x, addresses = sample(), []
        Tap.apply(model.train(training)(Tap.apply(x, addresses)), addresses).sin().sum().backward()
        found.append([x.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*found)
    assert addresses[1] == addresses[2]


def by_a_hook(keep):
    def run(x, y):
        held = []
        y.register_hook(lambda dy: held.append(keep(dy)))
        y.sin().sum().backward()
        return torch.as_tensor(held[0])

    return run


def by_the_caller(x, y):
    dy = y.detach().cos()
    y.backward(dy)
    return dy


def by_a_hook_after_the_node(x, y):
    held = []
    y.grad_fn.register_hook(lambda _, dys: held.append(dys[0].clone()))
    y.sin().sum().backward()
    return held[0]


def as_a_result(x, y):
    return torch.autograd.grad(y.sin().sum(), (y, x))[0]


def as_retained(x, y):
    y.retain_grad()
    y.sin().sum().backward()
    return y.grad


def by_another_branch(x, y):
    # The node that was made first runs last.
    other = torch.zeros_like(y, requires_grad=True)
    earlier = other.clone()
    (earlier + bt.convert(block())(x)).sin().sum().backward()
    return other.grad - bt.convert(block())(x).cos() + y.cos()


HOLDERS = {
    "a hook": by_a_hook(lambda dy: dy),
    "a hook's detached tensor": by_a_hook(torch.Tensor.detach),
    "a hook's view": by_a_hook(lambda dy: dy[:]),
    "a hook's array": by_a_hook(lambda dy: dy.numpy()),
    **{f.__name__: f for f in (by_the_caller, by_a_hook_after_the_node, as_a_result)},
    **{f.__name__: f for f in (as_retained, by_another_branch)},
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_gradient_that_anyone_else_holds_stays_as_it_is(hold):
    x = sample()
    y = bt.convert(block())(x)
    torch.testing.assert_close(hold(x, y), y.cos())
