"""Inference of whole PyTorch models, also with their norms folded and in ONNX Runtime."""

from collections.abc import Iterator

from benchmarks.sections import Trial
from benchmarks.sections.training import MOBILENET, trials_of

GROUPS = {
    "Inference of mobile networks on one sample": (
        ["torchvision:mobilenet_v2 1x3x224x224", "torchvision:mnasnet0_5 1x3x96x96"],
        ["torchvision:efficientnet_b0 1x3x224x224", "timm:fbnetc_100 1x3x160x160"],
    ),
    "Inference of mobile networks on 16 samples": (
        [],
        [MOBILENET, "torchvision:efficientnet_b0 16x3x224x224"],
    ),
    "Inference of other networks on one sample": (
        ["torchvision:resnet50 1x3x224x224"],
        ["plain:mlp 1x256", "torchvision:resnet18 1x3x64x64"],
    ),
}


def trials() -> Iterator[Trial]:
    return trials_of(GROUPS, False, ["stock", "tuned", "folded", "onnxruntime"])
