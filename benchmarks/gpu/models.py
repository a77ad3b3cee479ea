"""Whole training steps on a GPU, as they are in eager PyTorch with cuDNN and after `convert`.

    python -m benchmarks.gpu.models RESULTS.json [--rehearse]

The file is written again after every case, so a run that is cut short keeps what it has.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import bnorm.torch as bt
from bnorm.bench.models import LOSS_TOLERANCE, build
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
REHEARSED_CASES = [
    Case(model, 2, "interleaved", "float32") for model in ("resnet50", "mobilenetv2")
]
_REHEARSED_SETTINGS: dict[str, dict[str, Any]] = {
    "resnet50": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "mobilenetv2": {"depth_multiplier": 0.05, "finegrained_output": False},
}


def _trainer(case: Case, converted: bool, rehearse: bool) -> Callable[[], torch.Tensor]:
    """A step on a model and a batch of its own, which are the same for both contenders."""
    device, pixels = ("cpu", 64) if rehearse else ("cuda", 224)
    memory_format = torch.contiguous_format if case.layout == "planar" else torch.channels_last
    torch.manual_seed(0)
    model = build(case.model, **(_REHEARSED_SETTINGS[case.model] if rehearse else {}))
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


def _seconds(step: Callable[[], torch.Tensor], steps: int) -> float:
    start = time.perf_counter()
    losses = [step() for _ in range(steps)]
    # The optimizer's last kernels come after the loss.
    if losses[-1].is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def measure(case: Case, rehearse: bool) -> dict[str, Any]:
    steps, losses, first_seconds, peak_bytes = {}, {}, {}, {}
    for name in ("torch", "bnorm"):
        of_others = 0 if rehearse else torch.cuda.memory_allocated()
        steps[name] = step = _trainer(case, name == "bnorm", rehearse)
        start = time.perf_counter()
        losses[name] = float(step())
        first_seconds[name] = time.perf_counter() - start
        if not rehearse:
            _seconds(step, WARM_UP_STEPS)
            torch.cuda.reset_peak_memory_stats()
            _seconds(step, 1)
            peak_bytes[name] = torch.cuda.max_memory_allocated() - of_others
    if not abs(losses["bnorm"] / losses["torch"] - 1) <= LOSS_TOLERANCE:
        raise SystemExit(f"the losses of {case} differ: {losses}")
    rounds, in_a_turn = (1, 1) if rehearse else (ROUNDS, STEPS_IN_A_TURN)
    turns = [{name: _seconds(s, in_a_turn) for name, s in steps.items()} for _ in range(rounds)]
    return {
        "case": f"{case.model}, batch {case.batch}, {case.layout}, {case.dtype}",
        "seconds": {name: [turn[name] for turn in turns] for name in steps},
        "first_seconds": first_seconds,
        "peak_bytes": peak_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="tiny models, on the CPU")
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
