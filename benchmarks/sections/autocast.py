"""Training steps under bfloat16 autocast, beside tuned PyTorch under the same."""

from collections.abc import Iterator

from benchmarks.sections import Trial
from benchmarks.sections.training import MOBILENET, RESNET, trials_of

GROUPS = {
    "Training MobileNetV2": ([MOBILENET], []),
    "Training ResNet-50": ([RESNET], []),
    "Training at small sizes": ([], ["plain:mlp 16x256", "torchvision:mnasnet0_5 4x3x96x96"]),
}


def trials() -> Iterator[Trial]:
    return trials_of(GROUPS, True, ["autocast"])
