"""Whole models under `torch.compile`, which takes minutes for each."""

from collections.abc import Iterator

from benchmarks.sections import Trial
from benchmarks.sections.training import MOBILENET, RESNET, trials_of

TRAINING = {
    "Training MobileNetV2": ([MOBILENET], []),
    "Training ResNet-50": ([], [RESNET]),
    "Training an MLP": ([], ["plain:mlp 16x256"]),
}
INFERENCE = {"Inference of MobileNetV2": ([], ["torchvision:mobilenet_v2 1x3x224x224"])}


def trials() -> Iterator[Trial]:
    yield from trials_of(TRAINING, True, ["compiled"])
    yield from trials_of(INFERENCE, False, ["compiled"])
