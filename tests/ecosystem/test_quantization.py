"""Eager and graph quantization, which find norms by their class and fold them away."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from ecosystem.test_comparison import assert_agree, batches, network, train
from support import blocks

DATA = batches(dtype=torch.float32)
X = DATA[0][0]
GROUPS = [["conv1", "bn1", "relu"], ["conv2", "bn2"]]


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv1, self.bn1, self.relu = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        self.conv2, self.bn2 = nn.Conv2d(8, 5, 3), nn.BatchNorm2d(5)
        blocks.randomized(self).float()

    def forward(self, x):
        x = self.relu(self.bn1(self.conv1(self.quantize(x))))
        return self.dequantize(self.bn2(self.conv2(x))).mean((2, 3))


def test_fuse_modules():
    def fuse(model):
        fused = quantization.fuse_modules(model.eval(), GROUPS)
        assert type(fused.bn1) is type(fused.bn2) is nn.Identity
        return fused(X.double()), fused.state_dict()

    assert_agree(fuse, Quantizable().double(), on_kernels=False)


def test_eager_quantization_after_training():
    """The second norm is left out of the groups, so it becomes a quantized norm."""

    def quantize(model):
        model = quantization.fuse_modules(model.eval(), GROUPS[:1])
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(X)
        quantization.convert(model, inplace=True)
        assert type(model.bn2) is torch.ao.nn.quantized.BatchNorm2d
        return model(X)

    assert_agree(quantize, Quantizable(), tolerance=1e-5)


def test_eager_quantization_aware_training():
    """Its modules build norms of their own around the same tensors."""

    def quantize(model):
        model = quantization.fuse_modules_qat(model, GROUPS)
        model.qconfig = quantization.default_qat_qconfig
        losses = train(quantization.prepare_qat(model, inplace=True), DATA)
        quantization.convert(model.eval(), inplace=True)
        assert type(model.conv1) is torch.ao.nn.intrinsic.quantized.ConvReLU2d
        return losses, model(X)

    assert_agree(quantize, Quantizable(), on_kernels=False)


def test_fx_quantization_after_training():
    def quantize(model):
        mapping = quantization.get_default_qconfig_mapping()
        prepared = quantize_fx.prepare_fx(model.eval(), mapping, (X,))
        prepared(X)
        quantized = quantize_fx.convert_fx(prepared)
        assert not any("BatchNorm" in type(m).__name__ for m in quantized.modules())
        return quantized(X)

    assert_agree(quantize, network().float(), on_kernels=False)


def test_fx_quantization_aware_training():
    def quantize(model):
        mapping = quantization.get_default_qat_qconfig_mapping()
        prepared = quantize_fx.prepare_qat_fx(model, mapping, (X,))
        return train(prepared, DATA), quantize_fx.convert_fx(prepared.eval())(X)

    assert_agree(quantize, Quantizable(), on_kernels=False)


@pytest.mark.parametrize("training", [False, True])
def test_quantization_of_an_exported_program(training):
    def quantize(model):
        config = x86.get_default_x86_inductor_quantization_config(is_qat=training)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        prepare = quantize_pt2e.prepare_qat_pt2e if training else quantize_pt2e.prepare_pt2e
        prepared = prepare(torch.export.export(model.train(training), (X,)).module(), quantizer)
        prepared(X)
        quantized = move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
        assert "quantize_per_tensor" in quantized.code
        assert "aten.batch_norm" not in quantized.code
        return quantized(X)

    assert_agree(quantize, Quantizable(), on_kernels=False)
