"""A tape gives the bits of the eager calls, on every back end."""

import itertools
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bnorm
from bnorm.backends.cpu import sampling
from bnorm.graph import Tape
from support import engines, gpu, systems, tapes
from support.engines import run_python
from support.tensors import BFLOAT16, guarded, same_bits

CALLS = [
    ((8, 64), np.float32, {"training": True}),
    ((4, 5, 20, 20), BFLOAT16, {"training": True, "activation": "relu", "unbiased": False}),
    ((4, 9, 9, 6), np.float64, {"training": True, "axis": -1, "activation": "silu"}),
    ((4, 9, 9, 6), np.float16, {"training": False, "axis": (1, 3), "eps": 0.5}),
    ((37,), np.float32, {"training": True, "axis": 0, "online": True, "momentum": 0.25}),
    ((0, 3), np.float32, {"training": True}),
]


@pytest.mark.parametrize("align", [1, 8])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("shape", "dtype", "options"), CALLS)
def test_the_bits_of_the_eager_calls(shape, dtype, options, backend, align):
    tape = Tape()
    x, residual = (tape.input(name, shape, dtype) for name in "xr")
    back = tape.backward(tape.batch_norm(x, name="y", residual=residual, **options))
    ws = tapes.fill(tape.workspace(align), ["x", "r", "y/grad", "y/weight", "y/bias"])
    vectors = [ws[f"y/{name}"].copy() for name in ("mean", "var", "weight", "bias")]
    for _ in range(2):
        tape.run(ws, backend)
        back.run(ws, backend)
        y, saved = bnorm.forward(ws["x"], *vectors, residual=ws["r"], backend=backend, **options)
        grads = bnorm.backward(ws["y/grad"], saved)
    names = "y", "y/mean", "y/var", "x/grad", "r/grad", "y/weight/grad", "y/bias/grad"
    expected = y, *vectors[:2], grads.x, grads.residual, grads.weight, grads.bias
    for name, value in zip(names, expected, strict=True):
        assert same_bits(ws[name], value), name


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [(), (3, 7)])
def test_the_glue(backend, shape):
    tape = Tape()
    a, b, c = (tape.input(name, shape) for name in "abc")
    tape.copy(a, name="copy")
    tape.add(a, b, name="sum")
    tape.activation(b, "relu", name="relu")
    tape.scaled_add(b, a, 0.5)
    tape.fill(c, -np.inf)
    ws = tape.workspace()
    ws["a"][...] = np.resize([-0.0, 0.0, 1e-40, np.inf, 3e38, 0.1], shape)
    ws["b"][...], ws["c"][...] = np.resize([-2.5, 1], shape), np.nan
    before = ws["b"].copy()
    tape.run(ws, backend)
    assert same_bits(ws["copy"], ws["a"])
    assert_array_equal(ws["sum"], ws["a"] + before)
    assert_array_equal(ws["relu"], np.maximum(before, 0))
    assert_array_equal(ws["b"], before + ws["a"] / 2)
    assert np.all(ws["c"] == -np.inf)


def test_padding_stays_zero_and_enters_nothing():
    tape, back = tapes.everything()
    dense, padded = (tapes.fill(tape.workspace(align)) for align in (1, 8))
    for ws, recorded in itertools.product((dense, padded), (tape, back)):
        recorded.run(ws)
    for name in dense:
        assert_allclose(padded[name].astype(float), dense[name].astype(float), atol=1e-5)
    for name in ("x", "y", "x/grad"):
        rows = np.lib.stride_tricks.as_strided(padded[name], (6, 4, 8))
        assert rows[..., :5].any()
        assert not rows[..., 5:].any()


@pytest.mark.triton
@pytest.mark.parametrize("align", [1, 8])
def test_on_triton(align):
    tape, back = tapes.everything()
    expected, ws = tapes.fill(tape.workspace()), tape.workspace(align, device=gpu.DEVICE)
    for name in ("x", "mask", "y/grad"):
        ws[name].copy_(torch.from_numpy(expected[name]))
    for _, recorded in itertools.product(range(3 if gpu.DEVICE == "cuda" else 1), (tape, back)):
        recorded.run(expected)
        recorded.run(ws, "triton")
    for name, array in expected.items():
        assert_allclose(ws[name].double().cpu(), array.astype(float), 1e-4, 1e-4, err_msg=name)


def test_threads_and_their_number(rng):
    tape = Tape()
    tape.batch_norm(tape.input("x", (64, 16, 32)), None, None, name="y", training=True)
    with engines.forced(engines.SHRUNK):
        ws = tapes.fill(tape.workspace(), "x")
        expected = bnorm.forward(ws["x"], training=True)[0]
        for count in (1, 4, 2):
            bnorm.set_num_threads(count)
            callers = [
                threading.Thread(target=lambda: [tape.run(ws) for _ in range(50)]) for _ in "ab"
            ]
            ws["y"][...] = 0
            for step, caller in itertools.product(("start", "join"), callers):
                getattr(caller, step)()
            assert same_bits(ws["y"], expected)


def test_a_run_allocates_nothing():
    tape = Tape()
    tape.batch_norm(tape.input("x", (64, 1024)), training=True)
    ws = tape.workspace()
    tape.run(ws)
    tracemalloc.start()
    tape.run(ws)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200  # The tuple that finds the replay, and a bound method or two.


@systems.needs_fork
def test_a_forked_child_replays():
    code = """
        import os, bnorm
        from bnorm.graph import Tape
        bnorm.set_num_threads(2)
        tape = Tape()
        tape.fill(tape.input("x", 1 << 20), 3)
        ws = tape.workspace()
        tape.run(ws)
        if os.fork() == 0:
            ws["x"][...] = 0
            tape.run(ws)
            os._exit(int(ws["x"].min()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "3"


@pytest.mark.parametrize("sample", [0.01, 0.3, 1])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((9, 40, 300), 1),
        ((700, 24), 1),
        ((1, 2, 9000), 2),
        ((1, 2, 9000), 1),
        ((40, 90, 7), 1),
        ((5, 6, 7, 300), (0, 2)),
    ],
)
def test_an_estimate_keeps_to_its_own_memory(monkeypatch, shape, axis, sample):

    monkeypatch.setattr(sampling, "SAMPLE_FROM_BYTES", 0 if sample < 1 else 1 << 30)
    monkeypatch.setattr(sampling, "_resident", lambda n, like: guarded(np.zeros(n, like.dtype)))
    tape = Tape()
    x = tape.input("x", shape)
    y = tape.batch_norm(x, training=True, axis=axis, activation="relu", residual=x)
    y = tape.scaled_add(tape.batch_norm(y, name="y", training=False, axis=axis), x, 2)
    with engines.forced(engines.SHRUNK):
        for recorded, align in itertools.product((tape.backward(y), tape), (1, 16)):
            ws = tapes.fill(tape.workspace(align))
            if align == 1:
                ws["x"] = guarded(ws["x"])
            tape.run(ws)
            before = tapes.snapshot(ws)
            assert all(0 < recorded.estimate(ws, sample) < 10 for _ in range(3))
            assert tapes.snapshot(ws) == before


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "stream.py"
    output = run_python(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')")
    assert "spread 1.00" in output
    assert "batch_norm + hardtanh" in output


def test_tapes_share_no_automatic_name_by_accident():
    first, second, third = Tape(), Tape(), Tape()
    first.batch_norm(first.input("p", (8, 4)), training=True)
    second.batch_norm(second.input("q", (8, 4)), training=True)
    third.batch_norm(third.input("q", (8, 4)), training=True, name="other")
    ws = first.workspace()
    for use in (ws.include, lambda tape: tape.run(ws)):
        with pytest.raises(ValueError, match="both call something batch_norm_0"):
            use(second)
    assert "q" not in ws
    (twin := Tape()).batch_norm(first["p"], training=True)
    with pytest.raises(ValueError, match="both call something batch_norm_0"):
        twin.run(ws)
    ws.include(third)
    ws["p"][...], ws["q"][...] = 10, 100
    for tape in (third, Tape.from_bytes(first.to_bytes())):
        tape.run(ws)
    assert np.allclose(ws["batch_norm_0/mean"], 1)
