"""Checks, fusion, gradients and descriptions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bnorm.graph import Cost, Tape
from support import tapes
from support.tensors import padded


def norm():
    tape = Tape()
    x = tape.input("x", (8, 3))
    return tape, x, tape.batch_norm(x, name="bn", training=True)


def test_what_a_norm_declares():
    tape, _, y = norm()
    tape.backward(y)
    ws = tape.workspace()
    starts = {name: ws[f"bn/{name}"].tolist() for name in ("mean", "var", "weight", "bias")}
    assert starts == {"mean": [0] * 3, "var": [1] * 3, "weight": [1] * 3, "bias": [0] * 3}
    assert {"bn", "bn/saved", "bn/grad", "x/grad", "bn/weight/grad", "bn/bias/grad"} < {*ws}
    shared = tape.batch_norm(y, None, None, "bn/weight", None, name="two", training=True)
    assert [t.name for t in tape.tensors if t.name.startswith("two")] == [shared.name, "two/saved"]
    assert tape.parameters == 12


@pytest.mark.parametrize("no_count", [False, 0, np.False_])
def test_inference_takes_any_false_value_for_no_running_count(no_count):
    ours, plain = Tape(), Tape()
    ours.batch_norm(ours.input("x", (8, 3)), training=False, running_count=no_count)
    plain.batch_norm(plain.input("x", (8, 3)), training=False)
    assert ours.to_bytes() == plain.to_bytes()


REFUSALS = [
    (lambda t: t.input("x", 3), ValueError, "'x' is taken"),
    (lambda t: t.input("a\x1b[2J", 3), ValueError, "printable"),
    (lambda t: t.input("a", (2**30, 2**30)), ValueError, "more than 2"),
    (lambda t: t.input("a", (-1, 3)), ValueError, "sizes from 0"),
    (lambda t: t.input("a", 3, int), TypeError, "dtype int64"),
    (lambda t: t.add("x", "bn/mean"), ValueError, r"has shape \(3,\), but x"),
    (lambda t: t.add("x", np.ones((8, 3))), TypeError, "b is a ndarray"),
    (lambda t: t.add("x", "nothing"), ValueError, "no such tensor"),
    (lambda t: t.add("x", Tape().input("d", (8, 3), float)), TypeError, "dtype float64"),
    (lambda t: t.copy(Tape().input("x", 5)), ValueError, "already has x"),
    (lambda t: t.copy("x", "x"), ValueError, "cannot be used twice"),
    (lambda t: t.activation("x", None), ValueError, "has no activation"),
    (lambda t: t.batch_norm("x", training=True, axis=2), ValueError, "axis is 2"),
    (lambda t: t.batch_norm("x", training=True, weight="x"), ValueError, r"weight \(x\) has shape"),
    (lambda t: t.batch_norm("x", training=True, mask="x"), TypeError, "must hold bool"),
    (lambda t: t.batch_norm("x", training=True, running_count=np.ones(3)), TypeError, "ndarray"),
    (lambda t: t.batch_norm("x", None, training=True), ValueError, "updated together"),
    (lambda t: t.batch_norm("bn/mean", training=True, axis=0), ValueError, "online=True"),
    (lambda t: t.batch_norm("x", training=True, momentum=2), ValueError, "momentum is 2"),
    (lambda t: t.backward("bn", wrt="bn/mean"), ValueError, "no gradient by it"),
    (lambda t: t.backward("bn/mean"), ValueError, "must be the output"),
    (lambda t: t.backward("bn", "x", "bn/bias"), ValueError, "not among wrt"),
    (lambda t: t.backward("bn").backward("x/grad"), ValueError, "differentiated again"),
    (lambda t: t.run({}), TypeError, "ws is a dict"),
    (lambda t: t.run(t.workspace(), "tpu"), ValueError, "backend is 'tpu'"),
    (lambda t: t.run(Tape().workspace()), ValueError, "reads x, which is not in"),
    (lambda t: t.workspace(0), ValueError, "align is 0"),
    (lambda t: t.estimate(t.workspace(), 0), ValueError, "sample is 0"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS)
def test_a_refusal_changes_nothing(call, kind, message):
    tape, _, _ = norm()
    before = tape.to_bytes()
    with pytest.raises(kind, match=message):
        call(tape)
    assert tape.to_bytes() == before


def test_binding():
    tape, _, _ = norm()
    ws, own = tape.workspace(), np.arange(24, dtype=np.float32).reshape(8, 3)
    tape.run(ws)
    ws["x"], ws["bn"] = np.frombuffer(own.tobytes(), np.float32).reshape(8, 3), (out := padded(own))
    ws["bn/bias"] += 1
    tape.run(ws)
    assert_allclose(out.mean(0), 1, atol=1e-6)
    for name, array, kind, message in [
        ("x", own[1:], ValueError, r"x has shape \(7, 3\)"),
        ("x", own.astype(float), TypeError, "dtype float64"),
        ("x", np.asfortranarray(own), ValueError, "C order"),
        ("x", np.broadcast_to(own[0], own.shape), ValueError, "C order"),
        ("x", out, ValueError, "shares memory with bn"),
        ("x", own.tolist(), TypeError, "x is a list"),
        ("bn/mean", np.frombuffer(bytes(12), np.float32), ValueError, "read-only"),
        ("y", own, KeyError, "no 'y'"),
    ]:
        with pytest.raises(kind, match=message):
            ws[name] = array
    tape.fill("x", 0)
    with pytest.raises(ValueError, match="x is read-only"):
        tape.run(ws)


def test_a_fused_value_is_stored_only_if_something_reads_it():
    tape, _, z = norm()
    tape.activation(z, "relu", name="y")
    ws = tapes.fill(tape.workspace(), "x")
    tape.run(ws)
    for name, message in (("bn", "bn is fused"), ("bn/grad", "has no 'bn/grad'")):
        with pytest.raises(KeyError, match=message):
            ws[name]
    reader = Tape()
    reader.copy(z, name="seen")
    ws.include(reader)
    with pytest.raises(ValueError, match="reads bn, which the last run fused away"):
        reader.run(ws)
    tape.run(ws)
    reader.run(ws)
    assert ws["seen"].min() < 0
    assert_array_equal(ws["y"], np.maximum(ws["seen"], 0))
    assert "bn" in tape.workspace(keep=z)


@pytest.mark.parametrize(
    ("between", "fused"),
    [
        (lambda t: t.batch_norm("x", training=True), True),
        (lambda t: t.copy("bn"), False),
        (lambda t: t.fill("x", 0), False),
        (lambda t: t.copy("bn/mean"), False),
    ],
)
def test_what_stops_fusion(between, fused):
    tape, x, z = norm()
    between(tape)
    tape.activation(tape.add(x, z), "tanh", name="y")
    assert ("y = batch_norm + add + tanh(" in str(tape)) == fused


OPS = st.sampled_from(
    ["norm", "norm", "eval", "tanh", "add", "add", "copy", "into", "scaled", "fill"]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(OPS, st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=8))
def test_random_tapes_against_autograd(program):
    tape, rng = Tape(), np.random.default_rng(0)
    names = [tape.input(name, (5, 2), float).name for name in "abc"]
    weight = tape.input("w", 2, float)
    start = {n: rng.normal(size=tape[n].shape) for n in (*names, "w")}
    leaves = {n: torch.tensor(value, requires_grad=True) for n, value in start.items()}
    values, stats = dict(leaves), torch.tensor([[0.0, 0], [1, 1]], dtype=torch.float64)
    for op, i, j in program:
        (a, b), w = (names[-i], names[-j]), values["w"]
        if op in ("norm", "eval"):
            result = tape.batch_norm(a, True, True, weight, weight, training=op == "norm", eps=0.1)
            value = F.batch_norm(values[a], *stats.clone(), w, w, op == "norm", eps=0.1)
        elif op == "tanh":
            result, value = tape.activation(a, "tanh"), values[a].tanh()
        elif op == "add":
            result, value = tape.add(a, b), values[a] + values[b]
        elif op == "fill":
            result, value = tape.fill(a, 2), torch.full_like(values[a], 2)
        elif op == "copy" or a == b:
            result, value = tape.copy(a), values[a] * 1
        elif op == "into":
            result, value = tape.copy(b, a), values[b] * 1
        else:
            result, value = tape.scaled_add(a, b, -0.3), values[a] - 0.3 * values[b]
        values[result.name] = value
        names += [result.name] * (result.name not in names)

    y = tape.copy(names[-1], name="y")
    try:
        back = tape.backward(y)
    except ValueError as error:
        back = None
        assert "changes it afterwards" in str(error)  # noqa: PT017
    ws = tape.workspace()
    for name, value in start.items():
        ws[name][...] = value
    tape.run(ws, "reference")
    assert_allclose(ws["y"], values[names[-1]].detach(), atol=1e-12)
    if back and values[names[-1]].requires_grad:
        ws["y/grad"][...] = dy = rng.normal(size=(5, 2))
        back.run(ws, "reference")
        values[names[-1]].backward(torch.tensor(dy))
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                assert_allclose(ws[f"{name}/grad"], leaf.grad, atol=1e-11, err_msg=name)


def test_accumulating_and_given_statistics():
    tape = Tape()
    y = tape.batch_norm(tape.input("x", (8, 3)), name="y", training=False, eps=0)
    back = tape.backward(y, ["y/mean", "y/bias"], accumulate="y/bias/grad")
    ws = tape.workspace()
    ws["y/grad"][...] = 1
    for recorded in (tape, back, back):
        recorded.run(ws)
    assert (ws["y/mean/grad"].tolist(), ws["y/bias/grad"].tolist()) == ([-8] * 3, [16] * 3)
    assert "x/grad" not in ws


def test_an_eval_tape_shares_parameters_and_leaves_backward_alone():
    tape, _, y = norm()
    back, evaluate = tape.backward(y), Tape()
    evaluate.batch_norm(evaluate.input("one", (1, 3)), name="out", parameters="bn", training=False)
    ws = tapes.fill(tape.workspace(), ["x", "bn/grad"])
    ws.include(evaluate)
    tape.run(ws)
    back.run(ws)
    expected = ws["x/grad"].copy()
    evaluate.run(ws)
    back.run(ws)
    assert_array_equal(ws["x/grad"], expected)
    assert_allclose(ws["out"][0], -ws["bn/mean"] / np.sqrt(ws["bn/var"] + 1e-5), rtol=1e-5)


def test_backward_reads_a_value_that_forward_has_rounded():
    tape = Tape()
    x, r = (tape.input(name, (512, 64), "bfloat16") for name in "xr")
    z = tape.batch_norm(x, name="bn", training=True)
    back = tape.backward(tape.activation(tape.add(z, r), "relu", name="y"))
    ws = tapes.fill(tape.workspace(keep=z), "xr")
    ws["y/grad"][...] = 1
    tape.run(ws)
    back.run(ws)
    assert_array_equal(ws["r/grad"] != 0, ws["y"] > 0)


def test_costs_and_descriptions():
    tape, x, z = norm()
    y = tape.add(tape.activation(z, "relu", name="h"), "h", name="y")
    vectors = 3 * (4 * 6 + 40)
    assert tape.cost == Cost(24 * (10 + 1), 96 * (3 + 3) + vectors, 12, 6)
    assert tape.summary().splitlines()[1].split()[-4:] == ["12", "6", "240", str(96 * 3 + vectors)]
    assert tape.tree(y).splitlines()[:4] == [
        "y: float32[8, 3] = add",
        "|- h: float32[8, 3] = relu",
        "|  `- bn: float32[8, 3] = batch_norm",
        f"|     |- {x}",
    ]
    assert tape.tree(y).endswith("`- h: float32[8, 3] = relu (see above)")


def test_nothing_recurses():
    tape = Tape()
    y = tape.input("x", 2)
    for _ in range(2000):
        y = tape.add(y, "x")
    loaded = Tape.from_bytes(tape.to_bytes())
    back = loaded.backward(y)
    ws = loaded.workspace()
    ws["x"][...] = ws[f"{y.name}/grad"][...] = 1
    loaded.run(ws)
    back.run(ws)
    assert ws[y][0] == ws["x/grad"][0] == 2001
    assert max(map(len, tape.tree(y).splitlines())) < 130
