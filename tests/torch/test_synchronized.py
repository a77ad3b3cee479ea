"""`SyncBatchNorm`, in real processes on loopback."""

import pickle
import socket
import sys

import pytest
import torch
from torch import nn

import bnorm.torch as bt
from support import blocks, gpu, ranks, turns, warm

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "1"}


def three_ranks(tmp_path, device, variables):
    """Runs them to their end, and returns what the first has printed."""
    commands = (("-m", "support.ranks", tmp_path / "store", rank, 3, device) for rank in range(3))
    return warm.run_together(*commands, **variables)[0]


def test_three_ranks(tmp_path):
    log = three_ranks(tmp_path, "cpu", LOOPBACK)
    assert all(name in log for name in ranks.CHECKS)


@pytest.mark.triton
@pytest.mark.skipif(gpu.DEVICE == "cpu", reason="needs a GPU")
def test_three_ranks_on_one_gpu(tmp_path):
    assert "on_one_gpu" in three_ranks(tmp_path, "cuda", LOOPBACK | {"TRITON_INTERPRET": "0"})


def test_the_example():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    place = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    example = warm.TESTS.parent / "examples" / "synchronized.py"
    forked = ["--start-method", "fork", "--run-path"] * (sys.platform == "linux")
    options = *place, *turns.amount(forked, [])
    printed = warm.run("-m", "torch.distributed.run", *options, example, **LOOPBACK)
    assert "relu; synchronized" in printed
    assert float(printed.split()[-1]) < 0.2


def test_alone_it_is_a_plain_norm_that_pickles_and_reverts():
    original, converted = blocks.pair(blocks.small_resnet())
    converted = pickle.loads(pickle.dumps(bt.convert(converted, sync=True)))
    assert isinstance(converted.bn1, bt.SyncBatchNorm)
    assert not isinstance(converted.bn1, nn.SyncBatchNorm)
    blocks.assert_same(original, converted, blocks.images())
    assert [*map(type, bt.revert(converted).modules())] == [*map(type, original.modules())]
    theirs = nn.SyncBatchNorm(3)
    assert type(bt.convert(theirs, sync=True)) is bt.SyncBatchNorm
    assert theirs(torch.randn(2, 3, 1, 1, 1)).dim() == 5
    assert type(bt.revert(theirs)) is nn.SyncBatchNorm
