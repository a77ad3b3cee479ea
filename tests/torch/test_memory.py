"""Tensors that do not hold what their shapes claim, or hold it only lazily."""

import pytest
import torch

import bnorm
import bnorm.torch as bt

NAMES = ["input", "running_mean", "running_var", "weight", "bias", "residual", "mask"]


def operands():
    vectors = {name: torch.ones(8) for name in NAMES[1:5]}
    tensors = {name: torch.randn(4, 8, 6) for name in ("input", "residual")}
    return vectors | tensors | {"mask": torch.ones(4, 1, 6, dtype=torch.bool)}


@pytest.mark.parametrize("left", [0, 0.5], ids=["freed", "shrunk"])
@pytest.mark.parametrize("name", NAMES)
def test_storage_that_has_gone_since_the_last_call(name, left):
    given = operands()
    bt.batch_norm(**given, training=True)
    intact = "running_var" if name == "running_mean" else "running_mean"
    before, storage = given[intact].clone(), given[name].untyped_storage()
    storage.resize_(int(storage.nbytes() * left))
    with pytest.raises(ValueError, match=f"^{name} needs .* bytes of storage"):
        bt.batch_norm(**given, training=True)
    assert torch.equal(given[intact], before)


def test_a_view_beyond_what_is_left():
    whole = torch.randn(8, 3)
    x = whole[4:]
    whole.untyped_storage().resize_(x.nbytes)
    with pytest.raises(ValueError, match=r"^input needs 96 bytes .* has 48"):
        bt.batch_norm(x, None, None, training=True)
    with pytest.raises(ValueError, match=r"^x needs 96 bytes .* has 48"):
        bnorm.forward(x, training=True)


def test_an_input_that_is_freed_before_backward():
    x = torch.randn(4, 3, requires_grad=True)
    y = bt.batch_norm(x, None, None, training=True)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^input needs"):
        y.sum().backward()


def test_the_numpy_api_refuses_freed_and_lazy_tensors():
    freed = torch.randn(4, 3)
    freed.untyped_storage().resize_(0)
    negated = torch.randn(4, 3, dtype=torch.complex64).conj().imag
    for x in (freed, negated, torch._efficientzerotensor(4, 3)):
        with pytest.raises((TypeError, ValueError), match=r"^x "):
            bnorm.forward(x, training=True)


@pytest.mark.parametrize("name", ["input", "weight", "residual"])
def test_a_pending_negation_is_honoured(name):
    given = operands()
    expected = bt.batch_norm(**given)
    given[name] = (-given[name])._neg_view()
    torch.testing.assert_close(bt.batch_norm(**given), expected)
