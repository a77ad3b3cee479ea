"""Real models at small sizes, with random weights."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    model: str
    """A library and its name for a model, or "mlp" and the width."""
    shape: tuple[int, ...]
    channels_last: bool = False

    def __str__(self) -> str:
        layout = ", channels last" * self.channels_last
        return f"{self.model.replace(':', ' ')}, {'x'.join(map(str, self.shape))}{layout}"


TRAINING = [
    Case("mlp:256", (16, 256)),
    Case("mlp:1024", (64, 1024)),
    Case("torchvision:resnet18", (16, 3, 32, 32)),
    Case("torchvision:resnet18", (8, 3, 64, 64), True),
    Case("torchvision:resnet50", (2, 3, 128, 128)),
    Case("torchvision:mnasnet0_5", (4, 3, 96, 96)),
    Case("torchvision:mobilenet_v2", (8, 3, 64, 64), True),
    Case("torchvision:shufflenet_v2_x0_5", (4, 3, 96, 96)),
    Case("torchvision:densenet121", (2, 3, 64, 64)),
    Case("timm:mobileone_s0", (4, 3, 64, 64)),
    Case("timm:efficientnet_b0", (4, 3, 96, 96)),
    Case("ultralytics:yolo11n", (2, 3, 128, 128)),
]
INFERENCE = [
    Case("mlp:256", (1, 256)),
    Case("torchvision:resnet18", (1, 3, 64, 64)),
    Case("torchvision:resnet50", (1, 3, 224, 224)),
    Case("torchvision:mobilenet_v2", (1, 3, 224, 224), True),
    Case("torchvision:mnasnet0_5", (1, 3, 96, 96)),
    Case("timm:mobileone_s0", (1, 3, 128, 128)),
    Case("timm:efficientnet_b0", (1, 3, 128, 128)),
    Case("ultralytics:yolo11n", (1, 3, 256, 256)),
]
DEPTHWISE = [
    Case("torchvision:mobilenet_v2", (16, 3, 224, 224)),
    Case("torchvision:mobilenet_v2", (16, 3, 224, 224), True),
    Case("torchvision:mobilenet_v3_large", (16, 3, 224, 224)),
    Case("torchvision:mnasnet1_0", (32, 3, 128, 128), True),
    Case("torchvision:efficientnet_b0", (8, 3, 224, 224)),
    Case("torchvision:shufflenet_v2_x1_0", (32, 3, 160, 160)),
    Case("timm:tf_efficientnet_lite0", (16, 3, 160, 160), True),
    Case("timm:mobilenetv1_100", (16, 3, 160, 160)),
    Case("timm:fbnetc_100", (16, 3, 160, 160)),
    Case("timm:repvit_m0_9", (8, 3, 224, 224), True),
]
DENSE = [
    Case("torchvision:resnet18", (16, 3, 160, 160)),
    Case("torchvision:resnet50", (8, 3, 160, 160), True),
    Case("torchvision:regnet_y_400mf", (16, 3, 160, 160)),
    Case("timm:regnetx_008", (16, 3, 160, 160), True),
    Case("timm:densenet121", (8, 3, 128, 128)),
]
U_NETS = [Case("monai:DynUNet", (2, 1, 48, 48, 48), last) for last in (False, True)]
HELD_BACK = [TRAINING[0], TRAINING[4], DENSE[0]]
FIRST_STEP = [TRAINING[0], TRAINING[2], TRAINING[5], TRAINING[6]]
_MLP_LAYERS = 6
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU)


def _model(library: str, name: str) -> Any:
    if library == "mlp":
        width = int(name)
        blocks = (
            (nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(_MLP_LAYERS)
        )
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 10))
    if library == "torchvision":
        import torchvision

        return torchvision.models.get_model(name, num_classes=10)
    if library == "timm":
        import timm

        return timm.create_model(name, num_classes=10)
    if library == "monai":
        from monai.networks import nets

        strides = 1, 2, 2, 2
        return getattr(nets, name)(3, 1, 3, [3] * 4, strides, strides[1:], (16, 32, 64, 128))
    os.environ["YOLO_VERBOSE"] = "false"  # It would print into the page of results.
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False)


def build(case: Case) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model, x = _model(*case.model.split(":")), torch.randn(case.shape)
    if case.channels_last:
        last = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
        return model.to(memory_format=last), x.to(memory_format=last)
    return model, x


def without_norms(model: nn.Module) -> nn.Module:
    """In place, with its norms and their activations deleted: the most that a norm could gain."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, (nn.BatchNorm1d, nn.BatchNorm2d, *_ACTIVATIONS)):
                setattr(module, name, nn.Identity())
    return model


def keep_values_normal(model: nn.Module, x: Tensor) -> None:
    """Scales each convolution to outputs of about 1. Without norms they would become subnormal."""

    def rescale(conv: Any, _: Any, y: Tensor) -> Tensor:
        spread = y.std()
        for parameter in conv.parameters():
            parameter /= spread
        return y / spread

    hooks = [m.register_forward_hook(rescale) for m in model.modules() if isinstance(m, nn.Conv2d)]
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()


def _loss(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.square().mean()
    return sum(map(_loss, output.values() if isinstance(output, dict) else output))


def trainer(model: nn.Module, x: Tensor, rate: float = 1e-5) -> Callable[[], object]:
    """A whole step, with the optimizer's."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=rate, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        _loss(model(x)).backward()
        optimizer.step()

    return step


def predictor(model: nn.Module, x: Tensor) -> Callable[[], object]:
    """The running statistics are set first, since the initial ones can drive values subnormal."""
    with torch.no_grad():
        for norm in model.modules():
            norm.momentum = 1.0
        model.train()(torch.randn(4, *x.shape[1:]))
    model.eval()
    return torch.inference_mode()(lambda: model(x))
