"""Training steps of whole PyTorch models, beside stock and tuned PyTorch."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import peers, zoo
from benchmarks.sections import Trial

# Each group's published models, and its extra ones.
Groups = Mapping[str, tuple[Sequence[str], Sequence[str]]]

MOBILENET = "torchvision:mobilenet_v2 16x3x224x224"
RESNET = "torchvision:resnet50 8x3x160x160"
GROUPS: Groups = {
    "Training mobile networks": (
        [MOBILENET, "torchvision:mnasnet1_0 32x3x128x128", "timm:mobilenetv1_100 16x3x160x160"],
        [
            "timm:tf_efficientnet_lite0 16x3x160x160",
            "timm:fbnetc_100 16x3x160x160",
            "torchvision:shufflenet_v2_x1_0 32x3x160x160",
        ],
    ),
    "Training mobile networks with gates": (
        ["torchvision:efficientnet_b0 8x3x224x224", "torchvision:mobilenet_v3_large 16x3x224x224"],
        ["timm:repvit_m0_9 8x3x224x224"],
    ),
    "Training ResNet-50, RegNet and DenseNet": (
        [RESNET, "timm:regnetx_008 16x3x160x160", "torchvision:densenet121 8x3x128x128"],
        ["torchvision:regnet_y_400mf 16x3x160x160"],
    ),
    "Training networks of dense convolutions": (
        ["torchvision:resnet18 16x3x160x160"],
        ["torchvision:vgg11_bn 8x3x128x128", "monai:DynUNet 2x1x48x48x48"],
    ),
    "Training at small sizes": (
        [
            "plain:mlp 16x256",
            "plain:pointnet 8x3x256",
            "torchvision:mnasnet0_5 4x3x96x96",
            "torchvision:resnet18 16x3x32x32",
        ],
        [
            "plain:mlp 64x1024",
            "torchvision:mobilenet_v2 8x3x64x64",
            "torchvision:shufflenet_v2_x0_5 4x3x96x96",
            "torchvision:densenet121 2x3x64x64",
            "timm:mobileone_s0 4x3x64x64",
            "ultralytics:yolo11n 2x3x128x128",
        ],
    ),
}


def trials_of(groups: Groups, trains: bool, against: Sequence[str]) -> Iterator[Trial]:
    for group, (published, extra) in groups.items():
        for model in (*published, *extra):
            measure = functools.partial(peers.measure, zoo.Model.parse(model), trains, against)
            yield Trial(group, model, measure, is_extra=model in extra)


def trials() -> Iterator[Trial]:
    return trials_of(GROUPS, True, ["stock", "tuned"])
