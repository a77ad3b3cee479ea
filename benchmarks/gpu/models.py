"""Whole steps on a GPU, as they are in PyTorch with cuDNN and after `convert`.

    python -m benchmarks.gpu.models RESULTS.json [--rehearse]

bnorm meets each peer in the peer's own way: eager, captured in a CUDA graph, or compiled. The file
is written again after every case, so a run that is cut short keeps what it has.
"""

import argparse
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import bnorm.torch as bt
from benchmarks import results, zoo
from benchmarks.sides import check_losses, first_call
from bnorm.bench import report, timing
from bnorm.bench.figures import Row

# Where the host sets the pace, one round's ratio is off by a tenth.
ROUNDS = 11
STEPS_IN_A_TURN = 2
# cuDNN picks its algorithms, the kernels compile and the optimizer makes its buffers.
WARM_UP_STEPS = 2
# Fusing leaves out some roundings to bfloat16, and dropout draws otherwise in compiled code.
LOSS_TOLERANCE = 0.05

Step = Callable[[], Tensor]


class Case(NamedTuple):
    group: str
    model: zoo.Model
    is_tuned: bool
    """Whether it has channels last and runs under bfloat16 autocast."""
    trains: bool
    peers: tuple[str, ...]


def _cases() -> Iterator[Case]:
    both = "resnet50", "mobilenet_v2"
    four = *both, "efficientnet_b0", "densenet121"
    for group, batch, names, is_tuned, trains, peers in [
        ("Training at batch 256", 256, both, True, True, ("eager", "compiled")),
        ("Training at batch 256", 256, four[2:], True, True, ("eager",)),
        ("Training at batch 32", 32, four, True, True, ("eager", "graphed")),
        (
            "Training at batch 128, in float32 with channels first",
            128,
            both,
            False,
            True,
            ("eager",),
        ),
        ("Inference at batch 32", 32, both, True, False, ("eager", "graphed")),
    ]:
        for name in names:
            model = zoo.Model("torchvision", name, (batch, 3, 224, 224))
            yield Case(group, model, is_tuned, trains, peers)


CASES = [*_cases()]
REHEARSED = Case("A rehearsal", zoo.Model("plain", "mlp", (4, 8)), False, True, ("eager",))


def _graphed(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        timing.burst(step, WARM_UP_STEPS)
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    # The step holds the tensors that the graph points to.
    return lambda step=step: graph.replay() or loss


def step_of(case: Case, way: str, is_converted: bool, device: str) -> Step:
    """A step on a model and a batch of its own, which are the same for all contenders."""
    with torch.device(device):
        model, x = zoo.build(case.model, channels_last=case.is_tuned)
        labels = torch.arange(len(x)) % 10
    model.train(case.trains)
    if is_converted:
        # By name, it raises where the default would fall back to PyTorch's operators.
        for module in bt.convert(model).modules():
            if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                module.backend = "triton"
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    forward = torch.compile(model, dynamic=False) if way == "compiled" else model

    def step() -> Tensor:
        autocast = torch.autocast(device, torch.bfloat16, enabled=case.is_tuned)
        with autocast, torch.set_grad_enabled(case.trains):
            loss = torch.nn.functional.cross_entropy(forward(x), labels)
        if case.trains:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()

    return _graphed(step) if way == "graphed" else step


def measure(case: Case, device: str, rounds: int) -> Row:
    ours = {peer: f"bnorm {peer}" for peer in case.peers}
    steps, losses, first_seconds, peak_bytes = {}, {}, {}, {}
    wait = torch.get_device_module(device).synchronize
    for peer in case.peers:
        for name in (peer, ours[peer]):
            of_others = torch.cuda.memory_allocated()
            steps[name] = step = step_of(case, peer, name != peer, device)
            first_seconds[name], losses[name] = first_call(step)
            if device == "cuda" and peer != "graphed":
                torch.cuda.reset_peak_memory_stats()
                timing.queued(step, WARM_UP_STEPS, wait)
                peak_bytes[name] = torch.cuda.max_memory_allocated() - of_others
        check_losses(losses[peer], losses[ours[peer]], LOSS_TOLERANCE)
    turns = {
        n: functools.partial(timing.queued, s, STEPS_IN_A_TURN, wait) for n, s in steps.items()
    }
    times = timing.in_rounds(turns, rounds)
    return {
        "group": case.group,
        "case": case.model.name,
        "ours": ours,
        "seconds": {name: [whole for whole, _ in own] for name, own in times.items()},
        "host_seconds": {name: [host for _, host in own] for name, own in times.items()},
        "first_seconds": first_seconds,
        "peak_bytes": peak_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    given = parser.parse_args()
    device, cases, rounds = ("cpu", [REHEARSED], 1) if given.rehearse else ("cuda", CASES, ROUNDS)
    hardware = "A rehearsal" if given.rehearse else torch.cuda.get_device_name(0)
    software = report.software(["torch", "triton", *["torchvision"] * (not given.rehearse)])
    measured = results.Results(hardware, software, rounds, False, [])
    for case in cases:
        print(case.group, case.model, flush=True)
        try:
            measured.rows.append(measure(case, device, rounds))
        except (Exception, SystemExit):
            traceback.print_exc()
        results.save(measured, given.results)
        torch.compiler.reset()
    if failed := len(cases) - len(measured.rows):
        raise SystemExit(f"{failed} of {len(cases)} cases failed")


if __name__ == "__main__":
    main()
