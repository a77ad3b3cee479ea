"""The ways to run a whole PyTorch model. Each is a peer, which bnorm meets on the same terms."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import sides, zoo
from benchmarks.sides import Side, Step
from bnorm.bench import heaps
from bnorm.bench.figures import Row

# bfloat16 has three digits, and a deep network with random weights magnifies their rounding.
AUTOCAST_LOSS_TOLERANCE = 0.25


class Setup(NamedTuple):
    tuned: bool = True
    """Channels last, on a heap that never faults."""
    compiled: bool = False
    autocast: bool = False
    folded: bool = False
    exported: bool = False
    """To ONNX Runtime."""
    converted: bool = False


PEERS = {
    "stock": Setup(tuned=False),
    "tuned": Setup(),
    "compiled": Setup(compiled=True),
    "autocast": Setup(autocast=True),
    "folded": Setup(folded=True),
    "onnxruntime": Setup(exported=True),
}
FOR_INFERENCE_ONLY = ("folded", "onnxruntime")
SETUPS = PEERS | {
    f"bnorm {name}": setup._replace(converted=True)
    for name, setup in PEERS.items()
    if not setup.exported
}
# ONNX Runtime folds the norms and chooses its own layout.
OURS = {
    name: "bnorm folded" if setup.exported else f"bnorm {name}" for name, setup in PEERS.items()
}


def loss_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output.float().square().mean()
    return sum(map(loss_of, output.values() if isinstance(output, dict) else output))


def _settle(module: nn.Module, x: Tensor) -> None:
    """Takes running statistics from a batch, as the initial ones can drive values subnormal."""
    for norm in module.modules():
        norm.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(4, *x.shape[1:]))
    module.eval()


def _in_onnx_runtime(module: nn.Module, x: Tensor) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, (x,), path, input_names=["x"])
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = {"x": x.contiguous().numpy()}
    return lambda: loss_of(map(torch.from_numpy, session.run(None, inputs)))


def step(model: zoo.Model, trains: bool, setup: Setup) -> Step:
    """A training step has the optimizer's."""
    module, x = zoo.build(model, channels_last=setup.tuned)
    if not trains:
        _settle(module, x)
    if setup.exported:
        return _in_onnx_runtime(module, x)
    if setup.converted or setup.folded:
        # The import alone alters some of PyTorch's classes, which a peer must have as they are.
        import bnorm.torch as bt

        if setup.converted:
            bt.convert(module, instance=True)
        if setup.folded:
            bt.fold(module, x)
    run = torch.compile(module, dynamic=False) if setup.compiled else module
    if setup.autocast:
        run = torch.autocast("cpu", torch.bfloat16)(run)
    if not trains:
        return torch.no_grad()(lambda: loss_of(run(x)))
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-5, momentum=0.9)

    def train() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(run(x))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def side(models: Sequence[zoo.Model], trains: bool, name: str, **environment: str) -> Side:
    heap = heaps.ENVIRONMENTS["reused" if SETUPS[name].tuned else "default"]
    builds = [functools.partial(step, model, trains, SETUPS[name]) for model in models]
    return Side(builds, heap | environment)


def measure(model: zoo.Model, trains: bool, peers: Sequence[str], rounds: int) -> Row:
    ours = {peer: OURS[peer] for peer in peers}
    names = [name for pair in ours.items() for name in pair]
    if "compiled" in peers:
        names.append("bnorm tuned")  # It shows what compiling does to a converted model.
    # With an empty cache for each side, a first step holds all of its compiling.
    with tempfile.TemporaryDirectory() as caches:
        chosen = {
            name: side([model], trains, name, TORCHINDUCTOR_CACHE_DIR=f"{caches}/{number}")
            for number, name in enumerate(names)
        }
        (row,) = sides.in_turns(chosen, rounds)
    for peer, name in ours.items():
        tolerance = AUTOCAST_LOSS_TOLERANCE if PEERS[peer].autocast else sides.LOSS_TOLERANCE
        sides.check_losses(row["facts"][peer]["loss"], row["facts"][name]["loss"], tolerance)
    return row | {"ours": ours}
