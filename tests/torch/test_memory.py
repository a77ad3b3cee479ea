"""Tensors that do not hold what their shapes claim, or hold it only lazily."""

import pytest
import torch

import bnorm
import bnorm.torch as bt
from bnorm.graph import Tape
from bnorm.torch.dispatch import facts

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


@pytest.mark.parametrize(("name", "again"), [("input", False), ("input", True), ("weight", True)])
def test_a_tensor_that_is_freed_before_backward(name, again):
    given = operands()
    y = bt.batch_norm(**given | {name: given[name].requires_grad_()}, training=True)
    freed(given[name])
    with pytest.raises(ValueError, match=f"^{name} needs"):
        torch.autograd.grad(y.sum(), given[name], create_graph=again)


def freed(t):
    t.untyped_storage().resize_(0)


def moved(t):
    t.untyped_storage().resize_(2 * t.nbytes)


@pytest.mark.parametrize("change", [freed, moved])
@pytest.mark.parametrize("name", ["x", "residual", "mask"])
def test_a_tensor_that_the_numpy_api_has_borrowed(name, change):
    given = {"x": torch.randn(4, 3), "residual": torch.randn(4, 3), "mask": torch.ones(4, 1) > 0}
    y, saved = bnorm.forward(**given, training=True, activation="relu")
    change(given[name])
    with pytest.raises(ValueError, match=f"^{name} (needs|has moved)"):
        bnorm.backward(y, saved)


@pytest.mark.parametrize("change", [freed, moved])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_tensor_that_is_bound_to_a_workspace(device, change, tmp_path):
    tape, x = Tape(), torch.randn(4, 3)
    tape.batch_norm(tape.input("x", (4, 3)), name="norm", training=True)
    ws = tape.workspace(device=device)
    ws["x"] = x
    tape.run(ws)
    change(x)
    for use in (tape.run, tape.estimate, lambda ws: ws.save(tmp_path / "ws.safetensors")):
        with pytest.raises(ValueError, match=r"^x (needs|has moved)"):
            use(ws)
    freed(x)
    with pytest.raises(ValueError, match=r"^x needs"):
        ws["x"] = x
    ws["x"] = torch.randn(4, 3)
    tape.run(ws)


def test_generated_code_reads_the_same_facts_as_python():
    facts.renew("cpu")
    assert facts.read is not facts._read_in_python
    x, empty = torch.randn(4, 3, 5), torch.randn(5)
    freed(empty)
    with torch.inference_mode():
        for_inference = x.clone()
    plain = [None, 7, x, x[1:, :, ::2], x.mT, x[:0], x[0, 0, 0], x[:1].expand(4, 3, 5), x > 0]
    plain += [x.half(), x.bfloat16(), x.clone().requires_grad_(), for_inference]
    numbers = [(facts.read(t)[8:], facts._read_in_python(t)[8:]) for t in plain]
    assert all(generated == python for generated, python in numbers)
    # The words for the kinds differ between the two, but have to tell the same arguments apart.
    for a in plain:
        for b in plain:
            readers = facts.read, facts._read_in_python
            assert len({read(a)[:8] == read(b)[:8] for read in readers}) == 1
    unusual = [empty, x._neg_view(), x.to_sparse(), x.to("meta"), x.to_mkldnn(), 1.0, x.numpy()]
    unusual += [torch._efficientzerotensor(3), x.as_subclass(type("Own", (torch.Tensor,), {}))]
    for t in unusual:
        assert facts.read(x, t) is facts._read_in_python(x, t) is None


def test_the_numpy_api_refuses_freed_and_lazy_tensors():
    gone = torch.randn(4, 3)
    freed(gone)
    negated = torch.randn(4, 3, dtype=torch.complex64).conj().imag
    for x in (gone, negated, torch._efficientzerotensor(4, 3)):
        with pytest.raises((TypeError, ValueError), match=r"^x "):
            bnorm.forward(x, training=True)


@pytest.mark.parametrize("name", ["input", "weight", "residual"])
def test_a_pending_negation_is_honoured(name):
    given = operands()
    expected = bt.batch_norm(**given)
    given[name] = (-given[name])._neg_view()
    torch.testing.assert_close(bt.batch_norm(**given), expected)
