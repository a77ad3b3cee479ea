"""What each of several processes checks. `python -m support.ranks STORE RANK SIZE`"""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from bnorm.backends.cpu import kernels
from bnorm.torch.dispatch import collectives
from support import blocks
from support.engines import forget_plans

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def assert_everyone_has(t, group=None):
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, t.detach().cpu().numpy().tobytes(), group)
    assert len(set(gathered)) == 1


def compare(
    shapes, *, group=None, masked=False, dtype=torch.float32, call=None, order=1, **options
):
    """With one process on the joined values, in float64."""
    torch.manual_seed(0)
    rank, tol = dist.get_rank(group), 1e-10 if dtype == torch.float64 else 1e-5
    far = 1e12 if dtype == torch.float64 else 1000
    parts = [
        [(torch.randn(s, dtype=torch.float64) + mean).to(dtype) for mean in (far + i, 0, 0)]
        + [(torch.rand(s[0], 1, *s[2:]) < 0.7) | (not masked)]
        for i, s in enumerate(shapes)
    ]
    ours = bt.Fused(bt.SyncBatchNorm(3, process_group=group, dtype=dtype, **options), "silu")
    options.pop("backend", None)
    one = bt.Fused(bt.BatchNorm1d(3, dtype=torch.float64, **options), "silu")

    def step(layer, x, residual, dy, mask, run=None):
        leaves = [x.requires_grad_(), residual.requires_grad_(), *layer.parameters()]
        y = (layer if run is None else run)(x, residual, mask if masked else None)
        grads = torch.autograd.grad(y, leaves, dy, create_graph=order == 2)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves)
        return y, *grads

    def rows(t):
        return t.movedim(1, -1).flatten(0, -2)

    joined = [torch.cat([rows(part[i]) for part in parts]) for i in range(4)]
    expected = step(one, *(t.double() for t in joined[:3]), joined[3])
    actual = step(ours, *parts[rank], call and call(ours))
    sizes = [len(rows(part[0])) for part in parts]
    tol = 1e-3 if order == 2 else tol
    for mine, whole in zip(actual[:3], expected, strict=False):
        assert_close(rows(mine).double(), whole.split(sizes)[rank], rtol=tol, atol=tol)
    for mine, whole in zip(actual[3:], expected[3:], strict=True):
        dist.all_reduce(mine := mine.detach().double(), group=group)
        assert_close(mine, whole, rtol=tol, atol=10 * tol)
    for name, buffer in ours.named_buffers():
        assert_close(buffer, one.get_buffer(name), rtol=tol, atol=tol, check_dtype=False)
        assert_everyone_has(buffer, group)


UNEVEN = [(0, 3, 4, 4), (2, 3, 20, 17), (1, 3, 1, 1)]


@check
def updates_are_pooled_over_ranks_and_paused():
    torch.manual_seed(0)
    ours, one = bt.SyncBatchNorm(3), bt.BatchNorm1d(3)
    steps = [[torch.randn(rank * step, 3) + rank for rank in range(3)] for step in (1, 4)]
    one(torch.cat([part for parts in steps for part in parts]))
    with bt.pool_updates(ours):
        for parts in steps:
            ours(parts[dist.get_rank()])
    with bt.pause_updates(ours):
        y = ours(parts[dist.get_rank()])
    assert_close(ours.state_dict(), one.state_dict())
    assert_close(y, one(torch.cat(parts)).split([*map(len, parts)])[dist.get_rank()])


@check
def uneven_ranks():
    for dtype in (torch.float32, torch.float64):
        compare(UNEVEN, dtype=dtype, masked=dtype == torch.float32)
    compare([(0, 3, 4, 4)] * 3)
    compare([(1, 3)] * 3, momentum=None)
    compare(UNEVEN, online=True)
    compare(UNEVEN, renorm=(1.2, 3), on_single="running")


@check
def other_paths():
    compare(UNEVEN, backend="reference", masked=True)
    compare(UNEVEN, order=2)
    compare([(0, 3, 4), (2, 3, 5), (1, 3, 1)], backend="triton")
    compare(
        UNEVEN[1:] + UNEVEN[1:2],
        call=lambda m: torch.compile(m, fullgraph=True, backend="aot_eager"),
    )


@check
def many_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "MAX_GATHERED_RANKS", 2)
        forget_plans()
        compare(UNEVEN, dtype=torch.float64)
        compare([(0, 3)] * 3)
    forget_plans()


@check
def subgroups():
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    compare([(4, 3, 5)], group=alone) if dist.get_rank() == 1 else compare(UNEVEN[:2], group=pair)


@check
def one_collective_each_way():
    layer, x = bt.SyncBatchNorm(3), torch.randn(4, 3, requires_grad=True)

    def count(call):
        with torch.autograd.profiler.profile() as profile:
            result = call()
        return sum(event.name.startswith("c10d::") for event in profile.function_events), result

    forward, y = count(lambda: layer(x))
    assert (forward, count(y.sum().backward)[0], count(lambda: layer.eval()(x))[0]) == (1, 1, 0)


@check
def data_parallel():
    torch.manual_seed(0)
    original = blocks.randomized(blocks.small_resnet())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(original))
    model = nn.parallel.DistributedDataParallel(bt.convert(model, sync=True))
    assert bt.report(model).counts["fused"] == 7
    x = torch.randn(6, 4, 6, 6, dtype=torch.float64)
    (original(x).square().sum() + original(-x).sum()).div(3).backward()
    mine = x.chunk(3)[dist.get_rank()]
    (model(mine).square().sum() + model(-mine).sum()).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in original.parameters()])
    assert_close(model.module.state_dict(), original.state_dict())


@check
def recalibration():
    model = nn.parallel.DistributedDataParallel(bt.SyncBatchNorm(1))
    batches = [[torch.zeros(2, 1)], [torch.full((3, 1), 4.0)] * 2, []][dist.get_rank()]
    norm = bt.recalibrate(model, batches).module
    assert_close([norm.running_mean.item(), norm.running_var.item()], [3.0, 24 / 7])
    assert norm.num_batches_tracked == 3


@check
def a_rank_dies():
    layer = bt.SyncBatchNorm(3)
    before = copy.deepcopy(layer.state_dict())
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(0)
    with pytest.raises(RuntimeError):
        layer(torch.randn(4, 3))
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def on_one_gpu():
    """gloo lets the ranks share a GPU, which NCCL does not."""
    with torch.device("cuda"):
        compare(UNEVEN, backend="triton", masked=True)
        compare([(0, 3, 4), (900, 3, 50), (1, 3, 1)], backend="triton")


def main(store, rank, size, device="cpu"):
    torch.set_num_threads(1)
    # All ranks want a kernel at the same moment. This way one compiles it, and the others read it.
    kernels.load = FileLock(f"{store}.lock")(kernels.load)
    options = {"rank": int(rank), "world_size": int(size), "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **options)
    for name, function in ({"on_one_gpu": on_one_gpu} if device == "cuda" else CHECKS).items():
        print(name, flush=True)
        function()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
