"""What a mask and synchronization add to a step of norm + ReLU, through `bnorm.torch`."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from bnorm.bench import timing
from bnorm.utilities import system

SYNCHRONIZED = "synchronized 16x128x28x28, two ranks of one thread"
# The shape, and its channel axis.
MASKED = {
    f"masked {'x'.join(map(str, shape))}, channels {'last' if axis == -1 else 'first'}": (
        shape,
        axis,
    )
    for shape, axis in [
        ((32, 256, 500), 1),
        ((32, 512, 100), 1),
        ((64, 512, 50), 1),
        ((32, 500, 256), -1),
        ((64, 500, 80), -1),
    ]
}
CASES = [SYNCHRONIZED, *MASKED]
STEPS_IN_A_TURN = 50


def _step(
    norm: Any,
    shape: tuple[int, ...],
    block: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Callable[[], Any]:
    import torch

    import bnorm.torch as bt

    layer, x, dy = (
        bt.Fused(norm, "relu"),
        torch.randn(shape, requires_grad=True),
        torch.randn(shape),
    )

    def step() -> Any:
        with block():
            y = layer(x)
        return torch.autograd.grad(y, (x, norm.weight, norm.bias), dy)

    return step


def _masked(case: str, rounds: int) -> dict[str, list[float]]:
    import torch

    import bnorm.torch as bt

    shape, axis = MASKED[case]
    norm, steps = bt.BatchNorm1d(shape[axis], axis=axis), shape[2 if axis == 1 else 1]
    lengths = torch.linspace(steps // 2, steps, shape[0]).long()
    masked = _step(norm, shape, functools.partial(bt.mask, norm, lengths))
    return timing.in_turns({"without": _step(norm, shape), "bnorm": masked}, rounds)


def _rank(store: str, rank: int, rounds: int) -> None:
    import torch
    import torch.distributed as dist

    import bnorm.torch as bt

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    norms = {"without": bt.BatchNorm2d(128), "bnorm": bt.SyncBatchNorm(128)}
    steps = {name: _step(norm, (16, 128, 28, 28)) for name, norm in norms.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for name, step in [*steps.items()] * rounds * 3:
        step()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            step()
        dist.barrier()
        seconds[name].append((time.perf_counter() - start) / STEPS_IN_A_TURN)
    print(json.dumps(seconds))
    dist.destroy_process_group()


def _synchronized(rounds: int) -> Any:
    loopback = system.LOOPBACK_INTERFACE
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": loopback} if loopback else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, os.path.join(folder, "store"), str(rounds)]
        with subprocess.Popen([*command, "1"], env=environment, stdout=subprocess.DEVNULL) as other:
            try:
                output = subprocess.check_output([*command, "0"], env=environment, text=True)
            finally:
                other.kill()
    return json.loads(output.splitlines()[-1])


def measure(case: str, rounds: int) -> list[dict[str, Any]]:
    seconds = _synchronized(rounds) if case == SYNCHRONIZED else _masked(case, rounds)
    return [{"feature": case, "seconds": seconds}]


if __name__ == "__main__":
    _rank(sys.argv[1], int(sys.argv[3]), int(sys.argv[2]))
