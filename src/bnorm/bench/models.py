"""Whole training steps of Hugging Face's models, as they are and converted."""

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from bnorm.bench import timing

BATCH = 16
PIXELS = 224
_CLASSES = 1000

LAYER = "layer 8x64"
CASES = [
    LAYER,
    *(f"{m} {layout}" for m in ("mobilenetv2", "resnet50") for layout in ("planar", "interleaved")),
    "mobilenetv2 interleaved compiled",
    "resnet50 interleaved compiled",
    "mobilenetv2 planar recompute",
    "mobilenetv2 interleaved recompute",
]
# Rounding differences grow through fifty layers, but stay far below this.
LOSS_TOLERANCE = 0.01


def build(name: str, **settings: Any) -> Any:
    """With random weights, which take as long as trained ones."""
    import transformers

    family = {"resnet50": "ResNet", "mobilenetv2": "MobileNetV2"}[name]
    config = getattr(transformers, f"{family}Config")(num_labels=_CLASSES, **settings)
    return getattr(transformers, f"{family}ForImageClassification")(config).train()


def kept_bytes(model: Any, forward: Callable[[], Any]) -> int:
    """What the forward pass keeps for backward, beyond the model's own tensors."""
    import torch

    kept = {}

    def note(tensor: Any) -> Any:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = forward()
    for tensor in model.state_dict().values():
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    # bnorm's nodes hold their statistics themselves.
    statistics, nodes, seen = 0, [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            statistics += getattr(node.kept[1], "nbytes", 0) if hasattr(node, "kept") else 0
            nodes += [following for following, _ in node.next_functions]
    return sum(kept.values()) + statistics


def _measure_model(case: str, rounds: int) -> dict[str, Any]:
    import torch

    import bnorm.torch as bt

    name, layout, *how = case.split()
    torch.manual_seed(0)
    memory_format = torch.contiguous_format if layout == "planar" else torch.channels_last
    images = torch.randn(BATCH, 3, PIXELS, PIXELS).contiguous(memory_format=memory_format)
    labels = torch.randint(_CLASSES, (BATCH,))
    original = build(name).to(memory_format=memory_format)
    models = {"torch": original, "bnorm": bt.convert(copy.deepcopy(original))}

    def loss_of(model: Any) -> Any:
        torch.manual_seed(0)
        with bt.recompute() if how == ["recompute"] and model is not original else nullcontext():
            return torch.nn.functional.cross_entropy(model(images).logits, labels)

    def trainer(model: Any) -> Callable[[], float]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        run = torch.compile(model, fullgraph=True, dynamic=False) if how == ["compiled"] else model

        def step() -> float:
            optimizer.zero_grad()
            loss = loss_of(run)
            loss.backward()
            optimizer.step()
            return float(loss.detach())

        return step

    torch.compiler.reset()
    # What a compiled model keeps is the compiler's choice, and is not measured.
    eager = {} if how == ["compiled"] else models
    kept = {n: kept_bytes(m, functools.partial(loss_of, m)) for n, m in eager.items()}
    steps = {n: trainer(model) for n, model in models.items()}
    losses = {n: step() for n, step in steps.items()}
    if abs(losses["bnorm"] / losses["torch"] - 1) > LOSS_TOLERANCE:
        sys.exit(f"the losses of {case} differ: {losses}")
    return {"case": case, "kept_bytes": kept, "seconds": timing.in_turns(steps, rounds)}


def _measure_layer(rounds: int) -> list[dict[str, Any]]:
    """The cost of a call: one layer on `(8, 64)`."""
    import torch

    import bnorm.torch as bt

    x, dy = torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)
    uses: dict[str, tuple[bool, bool, Callable[[Any], Any]]] = {
        "training forward": (True, True, lambda layer: layer(x)),
        "training step": (True, True, lambda layer: layer(x).backward(dy)),
        "eval": (False, True, lambda layer: layer(x)),
        "eval without gradients": (False, False, lambda layer: layer(x)),
    }
    rows = []
    for use, (training, gradients, call) in uses.items():
        layers = {"torch": torch.nn.BatchNorm1d(64), "bnorm": bt.BatchNorm1d(64)}
        calls = {n: functools.partial(call, layer.train(training)) for n, layer in layers.items()}
        with torch.set_grad_enabled(gradients):
            rows.append({"case": f"{LAYER}, {use}", "seconds": timing.in_turns(calls, rounds)})
    return rows


def measure(case: str, rounds: int) -> list[dict[str, Any]]:
    return _measure_layer(rounds) if case == LAYER else [_measure_model(case, rounds)]
