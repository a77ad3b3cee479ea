"""Small variants of real architectures, in float64 and with random weights.

To add one, give `ARCHITECTURES` a function that builds it and one that draws an input.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers as hf
from monai.networks import nets
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.feature_extraction import create_feature_extractor
from ultralytics.nn import tasks


class Architecture(NamedTuple):
    model: Callable[[], nn.Module]
    example: Callable[[], Any]
    """Draws a tensor, a tuple of arguments or a mapping of keywords."""


def _tensor(*shape):
    return partial(torch.randn, shape, dtype=torch.float64)


def _keyword(name, *shape):
    return lambda: {name: _tensor(*shape)()}


def _images_and_boxes(size):
    def draw():
        boxes = torch.tensor([[0.1, 0.2, 0.6, 0.7], [0.4, 0.3, 0.9, 0.8]]).double() * size
        targets = [{"boxes": boxes, "labels": torch.tensor([1, 2])} for _ in range(3)]
        return list(torch.rand(3, 3, size, size, dtype=torch.float64)), targets

    return draw


_IMAGES = _tensor(2, 3, 64, 64)
_PIXELS = _keyword("pixel_values", 2, 3, 64, 64)
_SLICES = _tensor(2, 1, 64, 64)
_VOLUMES = _tensor(2, 1, 16, 16, 16)


def _torchvision(name, example=_IMAGES, **options):
    return Architecture(partial(torchvision.models.get_model, name, **options), example)


def _timm(name, example=_IMAGES, **options):
    return Architecture(partial(timm.create_model, name, **options), example)


def _transformers(model, config, example=_PIXELS):
    return Architecture(lambda: getattr(hf, model)(config()), example)


def _monai(cls, example, **options):
    return Architecture(partial(cls, **options), example)


def _ultralytics(cls, name):
    return Architecture(partial(cls, f"{name}.yaml", verbose=False), _IMAGES)


def _faster_rcnn():
    """Its backbone has torchvision's frozen norms."""
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    few = {"rpn_post_nms_top_n_train": 8, "rpn_post_nms_top_n_test": 8}
    return detection.FasterRCNN(backbone, 3, min_size=64, max_size=64, **few)


def _ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None)
    model.transform.fixed_size = 96, 96
    return model


def _pre_activation_resnet():
    widths = 64, 128, 256, 512
    return timm.models.ResNetV2([2, 2, 1, 1], widths, norm_layer=timm.layers.BatchNormAct2d)


def _traced_resnet():
    return create_feature_extractor(torchvision.models.resnet18(), ["layer2", "layer4"])


def _traced_mobilenet():
    return timm.models.FeatureGraphNet(timm.create_model("mobilenetv3_small_050"), (2, 3, 4))


_STAGES = {"embedding_size": 16, "hidden_sizes": [32, 64, 96, 128], "depths": [2, 2, 2, 2]}
_DECODER = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "num_queries": 8}
_ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 32}


def _resnet_config():
    return hf.ResNetConfig(**_STAGES, out_indices=[1, 2, 3, 4])


def _efficientnet_config():
    return hf.EfficientNetConfig(width_coefficient=0.25, depth_coefficient=0.5, hidden_dim=320)


def _detr_config():
    return hf.DetrConfig(backbone_config=_resnet_config(), **_ENCODER, **_DECODER)


def _rt_detr_config(cls):
    return cls(
        backbone_config=hf.RTDetrResNetConfig(**_STAGES, out_indices=[2, 3, 4]),
        encoder_in_channels=[64, 96, 128],
        encoder_hidden_dim=32,
        decoder_in_channels=[32, 32, 32],
        **_ENCODER,
        **_DECODER,
    )


def _conformer_config():
    return hf.Wav2Vec2ConformerConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16,) * 7,
        num_conv_pos_embeddings=16,
        layerdrop=0.0,
        # These masks come from NumPy's global generator, which the tests do not seed.
        apply_spec_augment=False,
    )


def _upernet_config():
    return hf.UperNetConfig(
        backbone_config=_resnet_config(), hidden_size=32, auxiliary_in_channels=96
    )


_ONE_TO_TWO = {"in_channels": 1, "out_channels": 2}
_LEVELS = {"channels": (8, 16, 32), "strides": (2, 2)}
_DYNAMIC_LEVELS = {
    "kernel_size": (3, 3, 3),
    "strides": (1, 2, 2),
    "upsample_kernel_size": (2, 2),
    "filters": (8, 16, 32),
    "res_block": True,
}
_DROP_PATH = {"drop_path_rate": 0.2}
_NO_BACKBONE_WEIGHTS = {"weights_backbone": None, "num_classes": 3}


def _unet(**options):
    """By default it has instance norms and PReLU."""
    return _monai(nets.UNet, _VOLUMES, spatial_dims=3, **_ONE_TO_TWO, **_LEVELS, **options)


_BY_LIBRARY = {
    "torchvision": {
        "resnet18": _torchvision("resnet18"),
        "resnet50": _torchvision("resnet50"),
        "resnet18, fx": Architecture(_traced_resnet, _IMAGES),
        "densenet": Architecture(partial(torchvision.models.DenseNet, 16, (3, 4, 4, 3)), _IMAGES),
        "googlenet": _torchvision("googlenet", init_weights=False),
        "mobilenet_v2": _torchvision("mobilenet_v2", width_mult=0.25),
        "mobilenet_v3_small": _torchvision("mobilenet_v3_small", width_mult=0.5),
        "mnasnet0_5": _torchvision("mnasnet0_5"),
        "shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5"),
        "efficientnet_b0": _torchvision("efficientnet_b0", stochastic_depth_prob=0.2),
        "regnet_y_400mf": _torchvision("regnet_y_400mf"),
        "lraspp": _torchvision("lraspp_mobilenet_v3_large", **_NO_BACKBONE_WEIGHTS),
        "faster_rcnn": Architecture(_faster_rcnn, _images_and_boxes(64)),
        "ssdlite": Architecture(_ssdlite, _images_and_boxes(96)),
        "mc3_18": _torchvision("mc3_18", _tensor(2, 3, 2, 32, 32)),
    },
    "timm": {
        "resnet10t": _timm("resnet10t", **_DROP_PATH),
        "resnet50": _timm("resnet50", **_DROP_PATH),
        "seresnet18": _timm("seresnet18", **_DROP_PATH),
        "seresnet50": _timm("seresnet50", **_DROP_PATH),
        "efficientnet_b0": _timm("efficientnet_b0", **_DROP_PATH),
        "regnety_002": _timm("regnety_002", **_DROP_PATH),
        "resnetv2": Architecture(_pre_activation_resnet, _IMAGES),
        "resnest14d": _timm("resnest14d", _tensor(4, 3, 48, 48)),
        "densenet": Architecture(partial(timm.models.DenseNet, 16, (3, 4, 4, 3)), _IMAGES),
        "tf_mobilenetv3_small_075": _timm("tf_mobilenetv3_small_075", **_DROP_PATH),
        "mobilenetv3_small_050, fx": Architecture(_traced_mobilenet, _IMAGES),
        "mobilenetv4_conv_small_050": _timm("mobilenetv4_conv_small_050", _tensor(4, 3, 64, 64)),
        "regnetx_002, features_only": _timm("regnetx_002", features_only=True),
        "ghostnet_050": _timm("ghostnet_050"),
        "repvgg_a0": _timm("repvgg_a0", **_DROP_PATH),
        "mobileone_s1": _timm("mobileone_s1"),
        "dla46_c": _timm("dla46_c"),
        "ese_vovnet19b_slim": _timm("ese_vovnet19b_slim", **_DROP_PATH),
        "levit_128s": _timm("levit_128s", _tensor(4, 3, 64, 64), img_size=64),
        "mobilevit_xxs": _timm("mobilevit_xxs", **_DROP_PATH),
        "efficientvit_b0": _timm("efficientvit_b0"),
    },
    "transformers": {
        "ResNet": _transformers("ResNetForImageClassification", _resnet_config),
        "RegNet": _transformers("RegNetModel", partial(hf.RegNetConfig, **_STAGES, groups_width=8)),
        "MobileNetV1": _transformers(
            "MobileNetV1Model", partial(hf.MobileNetV1Config, depth_multiplier=0.25)
        ),
        "MobileNetV2 with DeepLabV3": _transformers(
            "MobileNetV2ForSemanticSegmentation",
            partial(hf.MobileNetV2Config, depth_multiplier=0.25),
            _keyword("pixel_values", 4, 3, 64, 64),
        ),
        "EfficientNet": _transformers("EfficientNetModel", _efficientnet_config),
        "DETR": _transformers("DetrForObjectDetection", _detr_config),
        "RT-DETR": _transformers("RTDetrModel", partial(_rt_detr_config, hf.RTDetrConfig)),
        "RT-DETRv2": _transformers("RTDetrV2Model", partial(_rt_detr_config, hf.RTDetrV2Config)),
        "Wav2Vec2-Conformer": _transformers(
            "Wav2Vec2ConformerModel", _conformer_config, _keyword("input_values", 2, 8000)
        ),
        "UperNet": _transformers(
            "UperNetForSemanticSegmentation",
            _upernet_config,
            _keyword("pixel_values", 4, 3, 64, 64),
        ),
        "SegFormer": _transformers(
            "SegformerForSemanticSegmentation", partial(hf.SegformerConfig, depths=[1, 1, 1, 1])
        ),
    },
    "monai": {
        "UNet": _unet(norm="batch", num_res_units=2),
        "UNet, instance norms": _unet(num_res_units=2),
        "UNet, no residual units": _unet(),
        "UNet, swish": _unet(norm="batch", act="swish", num_res_units=2),
        "DynUNet": _monai(nets.DynUNet, _SLICES, spatial_dims=2, **_ONE_TO_TWO, **_DYNAMIC_LEVELS),
        "AttentionUnet": _monai(
            nets.AttentionUnet, _SLICES, spatial_dims=2, **_ONE_TO_TWO, **_LEVELS
        ),
        "SegResNet": _monai(nets.SegResNet, _VOLUMES, norm="batch"),
        "DenseNet": _monai(
            nets.DenseNet, _SLICES, spatial_dims=2, block_config=(2, 3, 3, 2), **_ONE_TO_TWO
        ),
        "BasicUNet": _monai(nets.BasicUNet, _tensor(2, 1, 32, 32), spatial_dims=2, norm="batch"),
        "resnet10": _monai(nets.resnet10, _VOLUMES, n_input_channels=1, widen_factor=0.25),
    },
    "ultralytics": {
        "yolov8n": _ultralytics(tasks.DetectionModel, "yolov8n"),
        "yolov10n": _ultralytics(tasks.DetectionModel, "yolov10n"),
        "yolo11n-seg": _ultralytics(tasks.SegmentationModel, "yolo11n-seg"),
    },
}
ARCHITECTURES = {
    f"{library} {name}": architecture
    for library, architectures in _BY_LIBRARY.items()
    for name, architecture in architectures.items()
}


def call(model, example):
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def norms_of(model):
    """The modules that hold running statistics, by name. This includes frozen norms."""
    return {
        name: module
        for name, module in model.named_modules()
        if "running_var" in dict(module.named_buffers(recurse=False))
    }


def instance_norms_of(model):
    kind = nn.modules.instancenorm._InstanceNorm
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _imitate_training(norm, arguments):
    """Give a norm the statistics of its input, and a weight and a bias that matter."""
    x = arguments[0].transpose(0, 1).flatten(1)
    variance = x.var(1)
    norm.running_mean.copy_(x.mean(1))
    # A channel that is almost constant in one small batch would magnify every other batch.
    norm.running_var.copy_(variance + variance.mean() / 4)
    if norm.weight is not None:
        norm.weight.uniform_(0.5, 1.2)
        norm.bias.normal_(0, 0.3)


def draw_example(name, seed):
    torch.manual_seed(seed)
    return ARCHITECTURES[name].example()


def build(name):
    """The model in eval mode, and an example."""
    torch.manual_seed(0)
    model = ARCHITECTURES[name].model().double()
    hooks = [n.register_forward_pre_hook(_imitate_training) for n in norms_of(model).values()]
    with torch.no_grad():
        call(model.train(), draw_example(name, seed=1))
    for hook in hooks:
        hook.remove()
    return model.eval(), draw_example(name, seed=2)
