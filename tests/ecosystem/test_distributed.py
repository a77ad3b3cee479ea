"""DDP, FSDP and timm's synchronized norms, on two gloo ranks on loopback.

The ranks run this file as a script. They start once, and record what each check raises.
"""

import copy
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing import assert_close

import bnorm.torch as bt
from ecosystem.test_comparison import assert_agree, batches, count_kernels, train
from support import blocks

RANKS = 2


def with_fsdp1(model, **options):
    policy = ModuleWrapPolicy([blocks.Bottleneck])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def with_fsdp2(model, unit=blocks.Bottleneck):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [m for m in model.modules() if type(m) is unit] + [model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def train_wrapped(wrap, dtype, model):
    model, data = wrap(model.to(dtype)), batches(2 * RANKS, dtype)[dist.get_rank() :: RANKS]
    losses = train(model, data)
    with torch.no_grad():
        y = model.eval()(data[0][0])
    return losses, y, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def check_wrapper(wrap):
    assert_agree(partial(train_wrapped, wrap, torch.float64))


def check_wrapper_in_bfloat16(wrap):
    """The fused kernels round once where PyTorch rounds after each step, hence the tolerance."""
    prepare = partial(bt.convert, statistics="model")
    assert_agree(partial(train_wrapped, wrap, torch.bfloat16), prepare=prepare, tolerance=0.05)


def check_synchronized(prepare_original, prepare_ours):
    """Two ranks must compute what one process does on the whole batch."""
    torch.manual_seed(0)
    model = blocks.randomized(timm.create_model("test_efficientnet", num_classes=5))
    original = prepare_original(copy.deepcopy(model)).double()
    ours = bt.convert(prepare_ours(model).double(), sync=True)
    report = bt.report(ours)
    assert all(e.status != "skipped" and "synchronized" in e.detail for e in report), report

    # Every other image goes to each rank, so that both hold a part of each of timm's splits.
    x, mine = torch.randn(8, 3, 32, 32, dtype=torch.float64), slice(dist.get_rank(), None, RANKS)
    expected = original(x)
    actual, kernels = count_kernels(lambda: ours(x[mine]))
    assert kernels >= len(report)
    assert_close(actual, expected[mine])
    assert_close(ours.state_dict(), original.state_dict())
    expected.square().sum().backward()
    actual.square().sum().backward()
    for parameter, reference in zip(ours.parameters(), original.parameters(), strict=True):
        dist.all_reduce(parameter.grad)
        assert_close(parameter.grad, reference.grad)


def unchanged(model):
    return model


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP1": with_fsdp1,
    "FSDP1 with the original parameters": partial(with_fsdp1, use_orig_params=True),
    "FSDP2": with_fsdp2,
    "FSDP2 around each norm": partial(with_fsdp2, unit=nn.BatchNorm2d),
}
SPLIT = timm.layers.convert_splitbn_model
CHECKS = {
    **{name: partial(check_wrapper, wrap) for name, wrap in WRAPPERS.items()},
    **{
        f"{name} in bfloat16": partial(check_wrapper_in_bfloat16, WRAPPERS[name])
        for name in ("DDP", "FSDP1", "FSDP2")
    },
    "BatchNormAct2d": partial(check_synchronized, unchanged, unchanged),
    "SyncBatchNormAct": partial(check_synchronized, unchanged, timm.layers.convert_sync_batchnorm),
    "SplitBatchNorm2d": partial(check_synchronized, SPLIT, SPLIT),
}


@pytest.fixture(scope="module")
def errors_of_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "ecosystem.test_distributed", folder]
    start = partial(subprocess.Popen, cwd=Path(__file__).parents[1], env=environment)
    processes = [start([*command, str(rank)]) for rank in range(RANKS)]
    try:
        assert [process.wait(900) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks(check, errors_of_ranks):
    for errors in errors_of_ranks:
        assert errors[check] is None, errors[check]


def main(folder, rank):
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{folder}/store", **options)
    errors = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check()
        except Exception:
            errors[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
