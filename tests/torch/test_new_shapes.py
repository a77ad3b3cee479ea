"""A new shape of a known kind only fills in numbers, and gets what deciding anew would give."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

import bnorm
import bnorm.torch as bt
from bnorm.core import call
from support import engines


def with_pytorch(x, residual, dy, vectors, training):
    mean, var, weight, bias = (v.clone() for v in vectors)
    leaves = [t.detach().requires_grad_() for t in (x, residual, weight, bias)]
    options = {"residual": leaves[1], "activation": "relu"}
    y = bt.batch_norm(leaves[0], mean, var, *leaves[2:], training, **options)
    return y, *torch.autograd.grad(y, leaves, dy), mean, var


def with_numpy(x, residual, dy, vectors, training):
    arrays = [v.numpy().copy() for v in vectors]
    options = {"residual": residual.numpy(), "activation": "relu", "training": training}
    y, saved = bnorm.forward(x.numpy(), *arrays, **options)
    found = bnorm.backward(dy.numpy(), saved)
    return [*map(torch.from_numpy, (y, found.x, found.residual, found.weight, *arrays[:2]))]


def operands(shape, last=False, cropped=False):
    memory = torch.channels_last if last else torch.contiguous_format
    x = torch.randn(*shape[:-1], shape[-1] + cropped).contiguous(memory_format=memory)
    residual, dy = (torch.randn(shape).contiguous(memory_format=memory) for _ in range(2))
    return x[..., : shape[-1]], residual, dy, [*torch.rand(4, shape[1]) + 0.5]


@pytest.mark.parametrize("engine", [engines.SHIPPED, engines.SHRUNK], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("step", [with_pytorch, with_numpy])
@pytest.mark.in_turns
def test_the_same_bits_and_strides_as_from_deciding_anew(step, training, engine):
    choices, lengths = random.Random(0), (1, 2, 3, 7, 8, 16, 17, 33, 64)
    shapes = [(choices.choice(lengths[1:6]), *choices.choices(lengths, k=3)) for _ in range(60)]
    cases = [operands(s, choices.random() < 0.5, choices.random() < 0.2) for s in shapes]
    with engines.forced(engine):
        in_a_row = [step(*case, training) for case in cases]
        for case, actual in zip(cases, in_a_row, strict=True):
            engines.forget_plans()
            expected = step(*case, training)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("step", [with_pytorch, with_numpy])
@pytest.mark.parametrize(
    "shape", [lambda n: (n, 64), lambda n: (4, 8, n), lambda n: (2, 8, n // 20, n % 20 + 20)]
)
def test_nothing_is_decided_again(step, shape):
    for n in range(400, 440):
        step(*operands(shape(n)), True)
    with mock.patch.object(call, "decide", wraps=call.decide) as decide:
        for n in range(440, 480):
            step(*operands(shape(n)), True)
    assert decide.call_count == 0


def test_a_wrong_shape_of_a_known_kind_is_refused():
    for function, ones in ((bt.batch_norm, torch.ones), (bnorm.forward, np.ones)):
        function(ones((4, 3)), None, None, ones(3), training=True)
        with pytest.raises((ValueError, RuntimeError), match="weight"):
            function(ones((4, 5)), None, None, ones(3), training=True)
        with pytest.raises(ValueError, match="value"):
            function(ones((1, 3)), None, None, ones(3), training=True)
