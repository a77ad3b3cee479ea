"""PyTorch models by name, with random weights, which take as long as trained ones."""

import argparse
import itertools
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

_CLASSES = 10
_MLP_LAYERS = 6


class Model(NamedTuple):
    library: str
    name: str
    shape: tuple[int, ...]
    """Of its input."""

    @staticmethod
    def parse(text: str) -> "Model":
        if not (found := re.fullmatch(r"(\w+):(\S+) (\d+(?:x\d+)+)", text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not like 'timm:fbnetc_100 8x3x224x224'")
        return Model(found[1], found[2], tuple(map(int, found[3].split("x"))))

    def __str__(self) -> str:
        return f"{self.library}:{self.name} {'x'.join(map(str, self.shape))}"


def _mlp(features: int) -> nn.Module:
    blocks = (
        (nn.Linear(features, features), nn.BatchNorm1d(features), nn.ReLU())
        for _ in range(_MLP_LAYERS)
    )
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(features, _CLASSES))


def _pointnet(features: int) -> nn.Module:
    """PointNet's classifier, without its alignment networks."""
    widths = features, 64, 64, 64, 128, 1024
    blocks = (
        (nn.Conv1d(before, after, 1), nn.BatchNorm1d(after), nn.ReLU())
        for before, after in itertools.pairwise(widths)
    )
    head = nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(widths[-1], _CLASSES)
    return nn.Sequential(*itertools.chain(*blocks), *head)


def _module(model: Model) -> nn.Module:
    match model.library, model.name:
        case "plain", "mlp":
            return _mlp(model.shape[1])
        case "plain", "pointnet":
            return _pointnet(model.shape[1])
        case "torchvision", name:
            import torchvision

            return torchvision.models.get_model(name, num_classes=_CLASSES)
        case "timm", name:
            import timm

            return timm.create_model(name, num_classes=_CLASSES)
        case "monai", "DynUNet":
            from monai.networks.nets import DynUNet

            strides = 1, 2, 2, 2
            return DynUNet(3, model.shape[1], 3, [3] * 4, strides, strides[1:], (16, 32, 64, 128))
        case "ultralytics", name:
            from ultralytics.nn.tasks import DetectionModel

            return DetectionModel(f"{name}.yaml", verbose=False)
    raise ValueError(f"there is no model {model.library}:{model.name}")


def with_channels_last(tensor: Tensor) -> Tensor:
    """PyTorch has such a layout only for images and volumes; other tensors stay as they are."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=layouts.get(tensor.dim(), torch.preserve_format))


def build(model: Model, channels_last: bool = False) -> tuple[nn.Module, Tensor]:
    """The module and an input, the same in every process."""
    torch.manual_seed(0)
    module, x = _module(model), torch.randn(model.shape)
    if channels_last:
        for parameter in module.parameters():
            parameter.data = with_channels_last(parameter.data)
        x = with_channels_last(x)
    return module, x
