"""Whole blocks run as one call each way, eager and compiled, and nothing can tell."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from bnorm.core import region
from bnorm.torch.dispatch import memory
from support.regions import FORMATS, check, check_inference, pair, sample, trained, unit

BLOCK = "pointwise_norm_relu6_depthwise_norm_relu6_pointwise_norm"


class InvertedResidual(nn.Module):
    def __init__(self, inputs=12, outputs=12, stride=1):
        super().__init__()
        self.adds = inputs == outputs and stride == 1
        self.body = nn.Sequential(
            unit(inputs, 40, bias=False),
            unit(40, 40, 3, groups=40, stride=stride),
            unit(40, outputs, activation=nn.Identity),
        )

    def forward(self, x):
        return x + self.body(x) if self.adds else self.body(x)


class Bottleneck(nn.Module):
    def __init__(self, activation=nn.ReLU, stride=1):
        super().__init__()
        self.first, self.dense = unit(12, 9, activation=nn.ReLU), nn.Conv2d(9, 9, 3, stride, 1)
        self.norm, self.last = nn.BatchNorm2d(9), unit(9, 20, activation=nn.Identity)
        self.shortcut = unit(12, 20, activation=nn.Identity, stride=stride)
        self.activation = activation()

    def forward(self, x):
        out = self.last(F.relu(self.norm(self.dense(self.first(x)))))
        out += self.shortcut(x)
        return self.activation(out)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_an_inverted_residual_block_is_one_call_and_one_node(memory_format):
    models = [model.to(memory_format=memory_format) for model in pair(InvertedResidual())]
    x = sample().contiguous(memory_format=memory_format)
    assert check(*models, x) == [f"{BLOCK}_add"]
    assert check(*models, x, needs_dx=False) == [f"{BLOCK}_add"]
    nodes = {type(node).__name__ for node, _ in models[1](x).grad_fn.next_functions if node}
    assert nodes == {"AccumulateGrad"}
    models[0](x)
    assert check_inference(*models, x) == [f"{BLOCK}_add"]
    assert check(*models, x) == [f"{BLOCK}_add"]


def test_a_long_network_is_cut_where_it_is_narrow():
    blocks = nn.Sequential(*(InvertedResidual(n, n + 1) for n in (12, 13, 14)))
    assert check(*pair(blocks)) == [BLOCK] * 3
    layers = nn.Sequential(*(unit(12, 12) for _ in range(region.MAX_CONVOLUTIONS + 1)))
    assert [name.count("pointwise") for name in check(*pair(layers))] == [6, 1]


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_bottleneck_leaves_its_dense_convolution(memory_format):
    models = [model.to(memory_format=memory_format) for model in pair(Bottleneck())]
    expected = ["pointwise_norm_relu", "pointwise_norm", "norm_relu_pointwise_norm_add_relu"]
    assert check(*models) == check_inference(*models, sample()) == expected


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_shortcut_with_a_stride(memory_format):
    models = [model.to(memory_format=memory_format) for model in pair(Bottleneck(stride=2))]
    assert check(*models)[1] == check_inference(*models, sample())[1] == "pointwise_norm"


def test_an_activation_that_needs_its_input_after_an_add():
    models, last = pair(Bottleneck(nn.SiLU)), ["norm_relu_pointwise_norm_add_silu"]
    assert check(*models)[2:] == check_inference(*models, sample())[2:] == last


class Broadcasts(InvertedResidual):
    def forward(self, x):
        return F.relu(x[:1, :, :1] + self.body(x))


def test_a_residual_of_another_shape_is_added_apart():
    assert check(*pair(Broadcasts())) == [BLOCK.removesuffix("_norm"), ""]


LAYERS = {
    "linear": (lambda: nn.Linear(12, 12), nn.BatchNorm1d, (9, 12)),
    "1d": (lambda: nn.Conv1d(12, 12, 1), nn.BatchNorm1d, (3, 12, 37)),
    "3d": (lambda: nn.Conv3d(12, 12, 1), nn.BatchNorm3d, (2, 12, 3, 4, 5)),
}


@pytest.mark.parametrize(("layer", "norm", "shape"), LAYERS.values(), ids=LAYERS)
def test_every_rank(layer, norm, shape):
    models = pair(
        nn.Sequential(layer(), norm(12), nn.GELU(), layer(), nn.ReLU(), layer(), norm(12))
    )
    for x in (sample(*shape), sample(*shape).movedim(1, -1).contiguous().movedim(-1, 1)):
        assert check(*models, x) == ["pointwise_norm_gelu_pointwise_relu_pointwise_norm"]


def test_a_linear_layer_on_another_axis_stays_pytorchs():
    models = pair(nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, 5)))
    assert check(*models, sample(3, 12, 12)) == [""]


def test_a_layer_without_a_norm_stays_pytorchs():
    model = nn.Sequential(nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 12), nn.BatchNorm1d(12))
    assert check(*pair(model), sample(5, 12)) == ["pointwise_norm"]


def test_a_patch_of_linear_runs(monkeypatch):
    models = pair(nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12)))
    check(*models, sample(5, 12))
    monkeypatch.setattr(F, "linear", lambda x, w, b: (x @ w.T + b).tanh())
    assert check(*models, sample(5, 12)) == [""]


def test_steps_that_need_no_gradient_keep_nothing():
    models = pair(InvertedResidual(12, 13))
    for model in models:
        model.body[:2].requires_grad_(False)
    assert check(*models, needs_dx=False) == [BLOCK[: -len("_pointwise_norm")], "pointwise_norm"]


class ChangesTheInputOfAFrozenLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(12, 12).requires_grad_(False), nn.BatchNorm1d(12)

    def forward(self, x):
        x = x * 2
        y = self.norm(self.layer(x))
        x.add_(y)
        return x


def test_the_input_of_a_frozen_linear_layer_may_change():
    assert check(*pair(ChangesTheInputOfAFrozenLayer()), sample(5, 12)) == ["pointwise_norm"]


def test_a_folded_model_runs_its_blocks_as_regions():
    original, converted = pair(InvertedResidual().eval())
    bt.fold(converted)
    assert check_inference(original, converted, sample()) == [
        "pointwise_relu6_depthwise_relu6_pointwise_add"
    ]


@pytest.mark.parametrize("block", [InvertedResidual, Bottleneck])
@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(block, training):
    def penalized(model):
        def run(x):
            (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
            return gradient / 100

        return run

    models, x = pair(block().train(training)), sample()
    torch.testing.assert_close(*(trained(m, x, penalized(m)) for m in models))


def test_backward_may_run_twice():
    _, converted = pair(InvertedResidual())
    loss, weights = converted(sample()).sin().sum(), [*converted.parameters()]
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    converted(sample()).sum().backward()
    assert all(map(torch.equal, first, torch.autograd.grad(loss, weights)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("block", [InvertedResidual, Bottleneck])
def test_regions_run_in_compiled_code(block, dynamic):
    torch.compiler.reset()
    original, converted = (model.to(memory_format=torch.channels_last) for model in pair(block()))
    compiled = torch.compile(converted, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    x = sample().contiguous(memory_format=torch.channels_last)
    assert check(original, converted, x, compiled) == check(original, converted, x)
    if dynamic:
        other = sample(5, 12, 9, 8).contiguous(memory_format=torch.channels_last)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert len(check(original, converted, other, compiled)) in (1, 3)


def test_compiled_regions_with_frozen_norms_and_checkpoints():
    torch.compiler.reset()
    original, converted = pair(InvertedResidual())
    for model in (original, converted):
        model.body[1][1].eval()
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    names = check(original, converted, run=lambda x: checkpoint(compiled, x, use_reentrant=False))
    assert set(names) == {f"{BLOCK}_add"}


def pooled_blocks():
    blocks = *memory._free.values(), *(own.block for own in memory._scratches)
    return [weakref.ref(block) for block in blocks if block is not None]


def test_memory_is_used_again_and_goes_with_the_last_model(monkeypatch):
    monkeypatch.setattr(memory, "_users", {})
    bt.release_memory()
    model, x = bt.convert(InvertedResidual()), torch.randn(8, 12, 32, 32)
    model(x).sum().backward()
    blocks = pooled_blocks()
    model(x).sum().backward()
    assert len(blocks) == 2
    assert all(block() is not None for block in blocks)
    assert len(pooled_blocks()) == 2
    bt.release_memory()
    assert not any(block() is not None for block in blocks)
    model(x).sum().backward()
    assert pooled_blocks()
    del model
    gc.collect()
    assert not pooled_blocks()


def test_shapes_that_never_repeat_keep_little_memory():
    bt.release_memory()
    model = bt.convert(InvertedResidual())
    for size in (*range(30, 60, 3), *range(59, 30, -7)):
        model(torch.randn(4, 12, size, size)).sum().backward()
    largest = 4 * (2 * 48 + 16) * 59**2 * 4
    assert sum(map(len, memory._free.values())) < 1.1 * largest


class MayHaveAShortcut(nn.Module):
    def __init__(self, has_skip):
        super().__init__()
        self.body, self.has_skip = unit(12, 12), has_skip

    def forward(self, x):
        shortcut = x
        x = self.body(x)
        if self.has_skip:
            x = x + shortcut
        return x


def test_an_unused_shortcut_makes_no_difference():
    models = pair(nn.Sequential(*map(MayHaveAShortcut, (False, False, True))))
    assert [name.count("pointwise") for name in check(*models)] == [2, 1]
    for model in models:
        model[1].has_skip = True
    assert [name.count("pointwise") for name in check(*models)] == [1, 1, 1]


class GoesOnInTheExpression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Conv2d(12, 12, 1), nn.BatchNorm2d(12)

    def forward(self, x):
        x = self.layer(x)
        return F.relu(self.norm(x)).transpose(2, 3)[1:] * self.norm.running_mean[:, None, None]


def test_a_step_that_starts_a_larger_expression_joins():
    original, converted = pair(GoesOnInTheExpression())
    assert check(original, converted) == ["pointwise_norm_relu"]


def test_a_frozen_convolution_that_runs_alone_passes_its_gradient_on():
    models = pair(unit(12, 12, 3, groups=12).requires_grad_(False))
    assert check(*models, run=bt.recompute()(models[1])) == ["depthwise", ""]


class Gate(nn.Module):
    def __init__(self, channels, is_learned):
        super().__init__()
        self.layer, self.is_learned = nn.Conv2d(channels, channels, 1), is_learned

    def forward(self, x):
        if not self.is_learned:
            return x.detach().mean((2, 3), keepdim=True).sigmoid() * x
        return x * torch.sigmoid(self.layer(x.mean((2, 3), keepdim=True)))


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("is_learned", [True, False])
def test_a_gate_joins_the_pointwise_convolution_after_it(memory_format, is_learned):
    model = nn.Sequential(unit(12, 21), Gate(21, is_learned), unit(21, 9), Gate(9, is_learned))
    models = [model.to(memory_format=memory_format) for model in pair(model)]
    expected = ["pointwise_norm_relu6", "factor_pointwise_norm_relu6"]
    for shape in ((3, 12, 7, 6), (41, 12, 2, 5), (3, 12, 23, 19)):
        assert check(*models, sample(*shape).contiguous(memory_format=memory_format)) == expected
    assert check_inference(*models, sample()) == expected
    x = sample().requires_grad_()
    firsts = [torch.autograd.grad(m(x).sin().sum(), x, create_graph=True)[0] for m in models]
    torch.testing.assert_close(*(torch.autograd.grad(g.square().sum(), x) for g in firsts))


class ExpandedGate(Gate):
    def forward(self, x):
        gate = torch.sigmoid(self.layer(x.mean((2, 3), keepdim=True) if self.is_learned else x))
        return x * gate.expand_as(x)


class GateByFunction(Gate):
    def forward(self, x):
        gate = torch.sigmoid(self.layer(x.mean((2, 3), keepdim=True) if self.is_learned else x))
        return torch.mul(x, gate)


@pytest.mark.parametrize("is_gate", [True, False])
@pytest.mark.parametrize("cls", [ExpandedGate, GateByFunction])
def test_other_spellings_of_a_gate(cls, is_gate):
    models = pair(nn.Sequential(unit(12, 21), cls(21, is_gate), unit(21, 9)))
    expected = ["pointwise_norm_relu6", "factor_" * is_gate + "pointwise_norm_relu6"]
    assert check(*models) == expected
    assert bt.report(models[1])[1].detail.startswith("gate + ") == is_gate
    torch.compiler.reset()
    compiled = torch.compile(models[1], backend="aot_eager", fullgraph=True)
    assert check(*models, run=compiled) == expected


@pytest.mark.parametrize("stride", [2, (2, 1)])
def test_a_stride_on_inputs_in_any_order(stride):
    models = pair(unit(12, 20, stride=stride))
    last = sample(2, 12, 7, 7).contiguous(memory_format=torch.channels_last)
    for x in (last, sample(2, 7, 1, 12).transpose(1, 3)):
        assert check(*models, x) == ["pointwise_norm_relu6"]


def test_a_separable_convolution_is_one_region():
    model = nn.Sequential(nn.Conv2d(12, 12, 3, groups=12), unit(12, 20))
    assert check(*pair(model)) == ["depthwise_pointwise_norm_relu6"]


class SplitsItsResult(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = unit(12, 24), InvertedResidual()

    def forward(self, x):
        x = self.first(x)
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, self.block(changed)], 1)


def test_compiled_code_with_a_tensors_method_and_a_residual_with_gaps():
    torch.compiler.reset()
    original, converted = pair(SplitsItsResult())
    check(original, converted, run=torch.compile(converted, fullgraph=True, backend="aot_eager"))
    assert "its residual has another shape, dtype or layout" in bt.report(converted)[-1].detail


def test_a_hook_that_is_gone_when_a_checkpoint_runs_again():
    def run(x):
        with converted.body[1][0].register_forward_hook(lambda *_: None):
            return checkpoint(converted, x, use_reentrant=False)

    original, converted = pair(InvertedResidual())
    check(original, converted, run=run)


def test_a_hook_that_rounds_all_saved_tensors():
    original, converted = pair(InvertedResidual())
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t if t.is_floating_point() else t // 2 * 2, lambda t: t
    ):
        check(original, converted)
