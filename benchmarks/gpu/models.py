"""Whole training steps on a GPU, as they are in eager PyTorch with cuDNN and after `convert`.

    python -m benchmarks.gpu.models RESULTS.json [--rehearse]

The file is written again after every case, so a run that is cut short keeps what it has.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import bnorm.torch as bt
from benchmarks.models import build
from benchmarks.sides import check_losses, first_call
from bnorm.bench import timing
from bnorm.utilities.files import replacing

ROUNDS = 7
STEPS_IN_A_TURN = 4
# cuDNN picks its algorithms, the kernels compile and the optimizer makes its buffers.
WARM_UP_STEPS = 3


class Case(NamedTuple):
    model: str
    batch: int
    layout: str
    dtype: str
    """Anything but float32 runs under autocast."""


# At the small batch the host sets the pace.
CASES = [
    Case(model, *rest)
    for rest in [
        (128, "interleaved", "bfloat16"),
        (128, "planar", "float32"),
        (16, "planar", "float32"),
    ]
    for model in ("resnet50", "mobilenetv2")
]
REHEARSED_CASES = [Case("resnet50", 2, "interleaved", "float32")]
_REHEARSED_SETTINGS = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}


def _trainer(case: Case, converted: bool, rehearse: bool) -> Callable[[], torch.Tensor]:
    """A step on a model and a batch of its own, which are the same for both contenders."""
    device, pixels = ("cpu", 64) if rehearse else ("cuda", 224)
    memory_format = torch.contiguous_format if case.layout == "planar" else torch.channels_last
    torch.manual_seed(0)
    model = build(case.model, **(_REHEARSED_SETTINGS if rehearse else {}))
    model.to(device, memory_format=memory_format)
    images = torch.randn(case.batch, 3, pixels, pixels).to(device, memory_format=memory_format)
    labels = torch.randint(10, (case.batch,), device=device)
    if converted:
        for module in bt.convert(model).modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                # By name, it raises where the default would fall back to PyTorch's operators.
                module.backend = "triton"
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=case.dtype != "float32"):
            loss = torch.nn.functional.cross_entropy(model(images).logits, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure(case: Case, rehearse: bool) -> dict[str, Any]:
    steps, losses, first_seconds, peak_bytes = {}, {}, {}, {}
    wait = torch.cpu.synchronize if rehearse else torch.cuda.synchronize
    for name in ("torch", "bnorm"):
        of_others = 0 if rehearse else torch.cuda.memory_allocated()
        steps[name] = step = _trainer(case, name == "bnorm", rehearse)
        first_seconds[name], losses[name] = first_call(step)
        if not rehearse:
            timing.queued(step, WARM_UP_STEPS, wait)
            torch.cuda.reset_peak_memory_stats()
            timing.queued(step, 1, wait)
            peak_bytes[name] = torch.cuda.max_memory_allocated() - of_others
    check_losses(losses["torch"], losses["bnorm"])
    rounds, in_a_turn = (1, 1) if rehearse else (ROUNDS, STEPS_IN_A_TURN)
    turns = {n: functools.partial(timing.queued, s, in_a_turn, wait) for n, s in steps.items()}
    times = timing.in_rounds(turns, rounds)
    return {
        "case": f"{case.model}, batch {case.batch}, {case.layout}, {case.dtype}",
        "seconds": {name: [device for device, _ in own] for name, own in times.items()},
        "first_seconds": first_seconds,
        "peak_bytes": peak_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    rows = []
    for case in REHEARSED_CASES if arguments.rehearse else CASES:
        rows.append(measure(case, arguments.rehearse))
        print(rows[-1]["case"], flush=True)
        with replacing(arguments.results) as draft:
            draft.write_text(json.dumps({"rows": rows}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
