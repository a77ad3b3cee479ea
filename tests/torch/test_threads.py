"""Kernels run on PyTorch's threads, which are found in the same way on every system."""

import ctypes
import os
import sys

import pytest
import torch

import bnorm.torch as bt
from bnorm.torch import compat
from bnorm.torch.dispatch import engine, threads
from bnorm.utilities import system
from support import warm
from support.engines import run_python


@pytest.fixture
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    engine.forget()
    yield
    torch.set_num_threads(before)


def test_the_library_that_exports_a_function_is_asked_itself(monkeypatch):
    """Only that works on Windows."""
    expected, find = compat.symbol("torch_parallel_for"), system.symbol
    monkeypatch.setattr(
        system, "symbol", lambda library, name: "torch_cpu" in library and find(library, name)
    )
    assert compat.symbol("torch_parallel_for") == expected != 0
    assert threads.uses_pytorchs()


def test_the_report_counts_a_function_that_is_missing(monkeypatch):
    monkeypatch.setattr(compat, "missing", [])
    assert compat.symbol("torch_absent") == compat.symbol("torch_absent") == 0
    assert "1 of PyTorch's private names" in str(bt.report(bt.BatchNorm1d(1)))


@pytest.mark.usefixtures("_three_threads")
def test_a_call_from_inside_pytorchs_own_loop():
    x, word = torch.randn(64, 16, 1000), ctypes.c_int64
    expected, found = bt.batch_norm(x, None, None, training=True), []
    Body = ctypes.CFUNCTYPE(None, word, word, word)
    loop = ctypes.CFUNCTYPE(ctypes.c_int32, word, word, word, Body, word)
    body = Body(lambda *_: found.append(bt.batch_norm(x, None, None, training=True)))
    assert loop(compat.symbol("torch_parallel_for"))(0, 3, 1, body, 0) == 0
    assert [torch.equal(y, expected) for y in found] == [True] * 3


def test_a_team_that_is_smaller_than_pytorch_says():
    code = """
    import torch, bnorm.torch as bt
    x, results = torch.randn(64, 16, 1000), []
    for count in (1, 5):
        torch.set_num_threads(count)
        results.append(bt.batch_norm(x, None, None, training=True))
    print(torch.equal(*results))
    """
    assert run_python(code, env=os.environ | {"OMP_THREAD_LIMIT": "2"}) == "True"


@pytest.mark.parametrize("policy", ["passive", *["active"] * (sys.platform != "darwin")])
def test_a_small_norm_takes_only_threads_that_spin(policy):
    code = """
    import torch, bnorm.torch as bt
    from bnorm.torch.dispatch import threads
    asked, executor = [], threads.executor
    threads.executor = lambda count: asked.append(count) or executor(count)
    torch.set_num_threads(2)
    for batch in (8, 256):
        bt.batch_norm(torch.randn(batch, 32, 8, 8), None, None, training=True)
        print(asked == [2])
        asked.clear()
    """
    environment = {name: value for name, value in os.environ.items() if name != "KMP_BLOCKTIME"}
    small, large = run_python(code, env=environment | {"OMP_WAIT_POLICY": policy}).split()
    assert (small, large) == (str(policy == "active"), "True")


def test_a_mobile_network_keeps_every_fast_path():
    assert "The step agrees" in warm.run("-m", "support.mobile_step")
