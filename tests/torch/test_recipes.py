"""Drop path, PReLU, formulas and the other steps of real recipes join a norm's call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from bnorm.torch.dispatch import gating
from bnorm.torch.tools import profiling
from support import engines, gpu
from support.recipes import TAILS, WIDTH, Dropped, Leaky, Swish, Tail, TwoNormsActivated, each_tail
from support.regions import FORMATS, check, check_inference, forward_calls, pair, sample, trained


@each_tail
@pytest.mark.parametrize("size", [3, 1])
@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_recipe_is_one_call(tail, size, memory_format):
    models = [model.to(memory_format=memory_format) for model in pair(tail(size))]
    x = sample(6, WIDTH, 7, 5).contiguous(memory_format=memory_format)
    assert check(*models, x) == ["pointwise_" * (size == 1) + TAILS[tail]]
    check_inference(*models, x)
    check(*models, x)


@each_tail
@pytest.mark.parametrize("shape", [(3, WIDTH, 40, 33), (70, WIDTH, 1, 1), (1, WIDTH, 2, 3)])
def test_one_slope_and_other_shapes(tail, shape):
    assert check(*pair(tail(slopes=1)), sample(*shape)) == [TAILS[tail]]


@each_tail
@pytest.mark.parametrize("frozen", ["conv", "norm", "other", "prelu"])
def test_frozen_parts(tail, frozen):
    models = pair(tail(1))
    for model in models:
        getattr(model, frozen).requires_grad_(False).eval()
    check(*models, sample(5, WIDTH, 4, 3), needs_dx=False)


@each_tail
@pytest.mark.parametrize("tracks", [False, True])
def test_instance_norms(tail, tracks):
    def norm(width):
        return nn.InstanceNorm2d(width, affine=True, track_running_stats=tracks)

    original, converted = pair(tail(norm=norm), instance=True)
    assert check(original, converted, sample(5, WIDTH, 6, 6)) == [TAILS[tail]]
    check_inference(original, converted, sample())


@each_tail
@pytest.mark.parametrize("size", [3, 1])
def test_second_derivatives(tail, size):
    def penalized(model):
        def run(x):
            (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
            return slope

        return run

    x, results = sample(5, WIDTH, 3, 4), []
    for model in pair(tail(size)):
        results.append(trained(model, x, penalized(model)))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


@each_tail
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_and_updates_once(tail, reentrant):
    original, converted = pair(tail())
    check(original, converted, run=lambda x: checkpoint(converted, x, use_reentrant=reentrant))


@each_tail
@pytest.mark.in_turns
@pytest.mark.parametrize("size", [3, 1])
def test_compiled(tail, size):
    original, converted = pair(tail(size))
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True, dynamic=True)
    for samples in (5, 7):
        names = check(original, converted, sample(samples, WIDTH, 4, 3), compiled)
        assert names == ["pointwise_" * (size == 1) + TAILS[tail]]
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x := sample()), original.eval()(x))


@each_tail
@pytest.mark.parametrize("size", [3, 1])
def test_under_autocast(tail, size):
    original, converted = (model.float() for model in pair(tail(size)))
    x, results = sample(8, WIDTH, 6, 6).bfloat16(), []
    for model in (original, converted):
        with torch.autocast("cpu"), forward_calls() as names:
            results.append(trained(model, x)[0])
    assert names == ["pointwise_" * (size == 1) + TAILS[tail]]
    torch.testing.assert_close(*results, rtol=0.05, atol=0.1)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("tail", [Leaky, TwoNormsActivated, Dropped])
def test_a_subclass_keeps_its_class(tail):
    original, converted = pair(tail())
    assert check(original, converted, sample().as_subclass(Tagged)) == [TAILS[tail]]
    assert type(converted(sample().as_subclass(Tagged))) is Tagged


@each_tail
def test_a_masked_norm_runs_in_pieces(tail):
    _, converted = pair(tail())
    unfused = bt.convert(copy.deepcopy(converted), fuse=False)
    mask = torch.rand(3, 7, 6) < 0.7
    with bt.mask(converted, mask), bt.mask(unfused, mask):
        check(unfused, converted)


def test_a_residual_may_change_after_its_add():
    class Changing(Tail):
        def forward(self, x):
            shortcut = x * 2
            y = self.prelu(self.norm(self.conv(x)) + shortcut)
            shortcut.zero_()
            return y

    assert check(*pair(Changing())) == ["norm_add_prelu"]


@pytest.mark.parametrize("second", [False, True])
def test_the_input_of_a_norm_that_needs_no_gradient_may_change(second):
    class Changing(Tail):
        def forward(self, x):
            fixed = x.detach() * 2
            y = self.norm(x) + self.other(fixed) if second else self.other(fixed).relu() + x
            fixed.zero_()
            return y

    model = Changing()
    model.other.requires_grad_(False)
    check(*pair(model))


@pytest.mark.parametrize("memory_format", FORMATS)
def test_prelu_between_convolutions(memory_format):
    layers = []
    for outputs, size, groups, slopes in (40, 1, 1, 40), (40, 3, 40, 1), (9, 1, 1, 9):
        inputs = layers[-3].out_channels if layers else WIDTH
        convolution = nn.Conv2d(inputs, outputs, size, groups=groups)
        layers += convolution, nn.BatchNorm2d(outputs), nn.PReLU(slopes)
    models = [model.to(memory_format=memory_format) for model in pair(nn.Sequential(*layers))]
    name = "pointwise_norm_prelu_depthwise_norm_prelu_pointwise_norm_prelu"
    assert check(*models) == check_inference(*models, sample()) == check(*models) == [name]
    folded = bt.fold(models[1])
    assert check_inference(models[0], folded, sample()) == [name.replace("norm_", "")]


class Gated(Tail):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y = y * y.mean((2, 3), keepdim=True).sigmoid()
        y += x
        return F.relu(y)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_gate_joins_its_add(memory_format, monkeypatch):
    monkeypatch.setattr(gating, "MIN_ADDED_ELEMENTS", 0)
    models = [model.to(memory_format=memory_format) for model in pair(Gated())]
    x = sample().contiguous(memory_format=memory_format)
    assert check(*models, x) == check_inference(*models, x) == ["", ""]
    seen = profiling.profile(lambda: lambda: models[1](x), on_gpu=False)
    assert seen.kernel_calls == 1
    assert not any(key.startswith(("aten::mul", "aten::add", "aten::relu")) for key in seen.calls)


class Excited(Tail):
    def __init__(self, spelling):
        super().__init__(1)
        self.spelling, self.pool = spelling, nn.AdaptiveAvgPool2d(1)
        self.reduce, self.expand = nn.Conv2d(WIDTH, 3, 1), nn.Conv2d(3, WIDTH, 1)
        self.last = nn.Conv2d(WIDTH, 9, 1)
        self.last_norm = nn.BatchNorm2d(9)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        if self.spelling == "module":
            pooled = self.pool(y)
        elif self.spelling == "function":
            pooled = F.adaptive_avg_pool2d(y, (1, 1))
        else:
            pooled = y.mean((2, 3), keepdim=True)
        gate = self.expand(F.silu(self.reduce(pooled))).sigmoid()
        return self.last_norm(self.last(y * gate))


@pytest.mark.parametrize("spelling", ["module", "function", "method"])
@pytest.mark.parametrize("memory_format", FORMATS)
def test_the_layers_and_the_average_of_a_gate(spelling, memory_format, monkeypatch):
    monkeypatch.setattr(gating, "MIN_POOLED_ELEMENTS", 0)
    models = [model.to(memory_format=memory_format) for model in pair(Excited(spelling))]
    names = ["pointwise_norm_relu", "pointwise_silu_pointwise", "factor_pointwise_norm"]
    assert check(*models) == check_inference(*models, sample()) == names
    nodes, seen = [models[1](sample()).grad_fn], []
    while nodes:
        seen.append(type(node := nodes.pop()).__name__)
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    assert "GlobalAverageBackward" in seen


def test_the_gradient_of_an_average_without_a_gate_is_pytorchs(monkeypatch):
    monkeypatch.setattr(gating, "MIN_POOLED_ELEMENTS", 0)
    strides, x = [], sample().requires_grad_()
    x.register_hook(lambda gradient: strides.append(gradient.stride()))
    for model in pair(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(WIDTH))):
        model(x).sin().sum().backward()
    assert strides[0] == strides[1]


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("size", [3, 1])
def test_a_slice_of_channels_as_the_residual(size, memory_format):
    class Sliced(Tail):
        def forward(self, x):
            half = x.chunk(2, 1)[1]
            return half + F.silu(self.norm(self.conv(half)))

    models = [model.to(memory_format=memory_format) for model in pair(Sliced(size))]
    x = sample(3, 2 * WIDTH, 5, 4).contiguous(memory_format=memory_format)
    names = ["pointwise_" * (size == 1) + "norm_silu_add"]
    assert check(*models, x) == check_inference(*models, x) == names


def test_a_clamp_at_its_limit_has_pytorchs_gradient():
    def floored(x):
        return x.clamp(min=0) + x.clamp(0, 1) + x.clamp(max=0)

    models = pair(Scaled(floored))
    for model in models:
        nn.init.zeros_(model.norm.weight), nn.init.zeros_(model.norm.bias)
    assert check(*models) == ["norm_custom_add"]


def test_a_compiled_gate_joins_its_convolution():
    original, converted = pair(Excited("method"))
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in (3, WIDTH, 7, 6), (5, WIDTH, 4, 9):
        assert check(original, converted, sample(*shape), compiled)[-1] == "factor_pointwise_norm"


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.function = nn.BatchNorm2d(WIDTH), function

    def forward(self, x):
        return self.function(self.norm(x)) + x


def divided_first(x):
    kept = 0.7 + torch.rand((x.size(0), 1, 1, 1), dtype=x.dtype, device=x.device)
    kept.floor_()
    x = x.div(0.7) * kept
    return x * 1


def whole_batch(x):
    return torch.empty([1] * x.dim(), dtype=x.dtype).uniform_(1, 2) * x


def by_channel(x):
    return x * x.new_empty(x.shape[0], x.shape[1], 1, 1).bernoulli_(0.5)


def by_fixed_channels(x):
    return x * x.new_empty(x.shape[0], WIDTH, 1, 1).bernoulli_(0.5)


def squared(x):
    return x * x * torch.rand(x.shape[0], 1, 1, 1)


def replaced(x):
    if x.ndim == 4:
        x = x.new_empty(x.shape[0], 1, 1, 1).uniform_()
    return x


def mask_for(x, keep):
    return torch.zeros(x.size(0), dtype=x.dtype).uniform_().add_(keep).floor().view(-1, 1, 1, 1)


def annotated(x):
    y: torch.Tensor = torch.div(x, 0.7)
    return torch.mul(mask_for(x, 0.7), y) if x.ndim == 4 else x


def in_place(x):
    x.div_(0.7)
    x.mul_(mask_for(x, 0.7))
    return x


def augmented(x):
    y = x
    y /= 0.7
    y *= mask_for(x, 0.7)
    return x


def chained(x):
    return in_place(x / 2).mul_(3)


def in_place_by_channel(x):
    y = x.mul_(torch.rand(WIDTH, 1, 1)).div_(0.7) * 2
    y *= torch.rand(3, 3)
    return y


def shifted_in_place(x):
    x += 1
    return x.mul_(mask_for(x, 0.7))


def into_the_mask(x):
    return torch.rand(6, WIDTH, 3, 3, dtype=x.dtype).mul_(x)


def sometimes_replaced(x):
    y, _ = x.new_ones(1), 0
    if x.ndim == 5:
        y = x
    return y * mask_for(x, 0.7)


class ByMethods(nn.Module):
    @staticmethod
    def mask(x):
        return mask_for(x, 0.7)

    def drop(self, x, training):
        return x.div(0.7) * self.mask(x) if training else x

    def forward(self, x):
        return self.drop(x, self.training)


class HardSigmoid(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU6(inplace=True)

    def forward(self, x):
        return self.relu(x + 3) / 6


class HardSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigmoid = HardSigmoid()

    def forward(self, x):
        return x * self.sigmoid(x)


def mish(x):
    return x.mul(F.softplus(x).tanh())


def clamped(x):
    return x * x.add(3.0).clamp_(0, 6).div_(6.0)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * torch.pow(x, 3))))


def by_shape(x):
    return x.sigmoid() * x.shape[1]


def centred(x):
    return x - x.mean()


SCALES = [2.0]


class Limits:
    scale = 2.0


def by_a_class(x):
    return x.tanh() * Limits.scale


def by_equality(x):
    return x.relu() + 0.1 * (x.relu() == 0) * x


def by_a_list(x):
    return x.tanh() * SCALES[0]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (divided_first, "norm_factor_add"),
        (whole_batch, "norm_factor_add"),
        *((f, "norm_factor_add") for f in (annotated, in_place, augmented, chained, ByMethods())),
        *((f, "") for f in (in_place_by_channel, shifted_in_place)),
        *((f, "") for f in (into_the_mask, sometimes_replaced)),
        *((function, "") for function in (by_channel, by_fixed_channels, squared, replaced)),
        (Swish(), "norm_silu_add"),
        (mish, "norm_mish_add"),
        *((f, "norm_custom_add") for f in (Swish(1.7), clamped, tanh_gelu, nn.Softplus(2))),
        (nn.Hardsigmoid(), "norm_custom_add"),
        (HardSwish(), "norm_hardswish_add"),
        *((function, "") for function in (by_shape, centred, by_a_list, by_a_class, by_equality)),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_code_is_fused_only_where_its_source_shows_what_it_does(function, name):
    assert check(*pair(Scaled(function)), sample(6, WIDTH, 3, 3) * 3) == [name]


@pytest.mark.parametrize("activation", [HardSwish, nn.Hardswish])
def test_hardswish_gives_its_limits_and_passes_nan(activation):
    model = bt.convert(nn.Sequential(nn.BatchNorm1d(3), activation()).double().eval())
    x, y = torch.tensor([[[low, torch.inf, torch.nan]] for low in (-torch.inf, 0)]).double()
    torch.testing.assert_close(model(x), y, equal_nan=True)


class OwnMethod(Tail):
    def dropped(self, x):
        return x.mul_(mask_for(x, 0.7))

    def forward(self, x):
        return self.dropped(self.norm(x)) + x


@pytest.mark.parametrize(
    "model", [OwnMethod(), *map(Scaled, (ByMethods(), augmented, in_place_by_channel))]
)
def test_compiled_spellings_of_drop_path(model):
    original, converted = pair(model)
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True)
    x = sample(6, WIDTH, 3, 3)
    assert check(original, converted, x, compiled) == check(original, converted, x)


def test_drop_path_in_place_still_changes_a_result_that_is_held():
    class Holding(Tail):
        def forward(self, x):
            y = self.norm(x)
            return (in_place(y) + x) * y

    assert check(*pair(Holding())) == [""]


def with_its_shortcut(x, skip):
    mask = mask_for(x, 0.5)
    skip.mul_(mask)
    return x * mask


def test_drop_path_that_gets_a_further_tensor_runs_as_written():
    class Both(Tail):
        def forward(self, x):
            x = x.clone()
            return with_its_shortcut(self.norm(x), x) + x

    results = []
    for model in pair(Both()):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append((model(sample(16, WIDTH, 3, 3)), model.norm.running_var))
    torch.testing.assert_close(*results)
    assert bt.report(model)[0].status == "plain"
    assert "with_its_shortcut" in bt.report(model)[0].detail


def test_drop_path_that_counts_its_calls_is_not_tried():
    class Scheduled(OwnMethod):
        def dropped(self, x):
            return x * mask_for(x, 0.7) * self.calls.add_(1)

    model = Scheduled()
    model.register_buffer("calls", torch.zeros(()))
    assert bt.report(bt.convert(model))[0].status == "plain"
    assert model.calls == 0


def test_drop_path_follows_its_methods(monkeypatch):
    class Counting(OwnMethod):
        def dropped(self, x):
            return x * mask_for(x, 0.7) * self.norm.num_batches_tracked

    assert check(*pair(OwnMethod())) == ["norm_factor_add"]
    assert check(*pair(Counting())) == [""]
    models = pair(Scaled(ByMethods()))
    assert check(*models) == ["norm_factor_add"]
    monkeypatch.setattr(ByMethods, "mask", staticmethod(torch.sin))
    assert check(*models) == [""]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_formula_follows_its_module(compiles):
    models = pair(nn.Sequential(nn.Conv2d(WIDTH, 9, 1), nn.BatchNorm2d(9), Swish()))
    torch.compiler.reset()
    run = torch.compile(models[1], backend="aot_eager", fullgraph=True) if compiles else None
    for alpha, name in (1.0, "silu"), (0.5, "custom"), (2.0, "custom"):
        models[0][2].alpha = models[1][2].alpha = alpha
        assert check(*models, run=run) == [f"pointwise_norm_{name}"]


def test_methods_and_local_functions_after_a_norm_stay_in_the_graph():
    class Headed(Tail):
        def head(self, x):
            return x.mean(1)

        def forward(self, x):
            def halved(t):
                return t / 2

            y = self.other(self.conv(x))
            if hasattr(self, "prelu"):
                y = self.prelu(y)
            return self.head(self.norm(x)) + halved(y).sum(1)

    original, converted = pair(Headed())
    torch.compiler.reset()
    check(original, converted, run=torch.compile(converted, backend="aot_eager", fullgraph=True))
    assert "norm_prelu" in check(original, converted)


def test_a_formula_with_a_hook_a_patch_or_a_tensor_runs_as_written(monkeypatch):
    original, converted = pair(Scaled(HardSwish()))
    seen = []
    with converted.function.sigmoid.relu.register_forward_hook(lambda *_: seen.append(1)):
        assert (check(original, converted), seen) == ([""], [1, 1])
    original, converted = pair(Scaled(Swish()))
    check(original, converted)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "sigmoid", torch.tanh)
        check(original, converted)
    for model in (original, converted):
        model.function.alpha = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
    assert check(original, converted) == [""]


@each_tail
@pytest.mark.triton
@pytest.mark.in_turns
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("engine", engines.TRITON, ids=str)
def test_on_triton(tail, norm, memory_format, engine):
    models = pair(tail(norm=norm), instance=True)
    for layer in (models[1].norm, models[1].other):
        layer.backend = "triton"
    models = [model.to(gpu.DEVICE, memory_format=memory_format) for model in models]
    x = sample(4, WIDTH, 3, 3).to(gpu.DEVICE, memory_format=memory_format)
    with engines.forced(engine):
        assert check(*models, x, same_strides=norm is nn.BatchNorm2d) == [TAILS[tail]]
        check_inference(*models, x)


@each_tail
@pytest.mark.parametrize("size", [3, 1])
def test_blocks_that_are_compiled_one_by_one_share_a_graph(tail, size):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    original, converted = pair(nn.ModuleList(tail(size) for _ in range(3)))
    torch.compiler.reset()
    for own, block in zip(original, converted, strict=True):
        block.compile(backend=counting, fullgraph=True)
        check(own, block)
    assert len(graphs) == 1
