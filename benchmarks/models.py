"""Hugging Face's models, which the tests use, and what a model keeps."""

from collections.abc import Callable
from typing import Any

import torch

_CLASSES = 1000


def build(name: str, **settings: Any) -> Any:
    """With random weights, which take as long as trained ones."""
    import transformers

    family = {"resnet50": "ResNet", "mobilenetv2": "MobileNetV2"}[name]
    config = getattr(transformers, f"{family}Config")(num_labels=_CLASSES, **settings)
    return getattr(transformers, f"{family}ForImageClassification")(config).train()


def kept_bytes(model: Any, forward: Callable[[], Any]) -> int:
    """What the forward pass keeps for backward, beyond the model's own tensors."""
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
