"""A converted model runs a depthwise convolution as one with its norms, and nothing can tell."""

import copy
import io
import math
import pickle
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from benchmarks.models import build, kept_bytes
from bnorm.torch.dispatch import calls
from bnorm.torch.dispatch.regions import plans
from support import blocks, torchscript
from support.regions import FORMATS, pair, trained

C = 16
WHOLE = {"norm_depthwise_forward": 1, "norm_depthwise_backward": 1}
ALONE = {"depthwise_forward": 1, "depthwise_backward": 1}


@contextmanager
def counted():
    """The calls with a depthwise convolution, without a profiler, which changes the road. Their
    names are cut down to that convolution and the norm before it."""
    names, run = Counter(), calls.TensorCall.run

    def counting(call, *arguments):
        if "depthwise" in call.name:
            before = (
                call.name.removeprefix("bnorm::")
                .partition("depthwise")[0]
                .rpartition("pointwise")[2]
            )
            names[f"{'norm_' * ('norm' in before)}depthwise_{call.name.rpartition('_')[2]}"] += 1
        return run(call, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls.TensorCall, "run", counting)
        yield names


def conv(size=3, cls=nn.Conv2d, **settings):
    return cls(C, C, size, groups=C, **{"padding": 1} | settings)


def chain(*middle, first=None, last=None):
    """Its parts lie in blocks of their own, as torchvision's do."""
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(C, C, 1), first or nn.BatchNorm2d(C), nn.ReLU6(inplace=True)),
        nn.Sequential(*middle or [conv()], last or nn.BatchNorm2d(C), nn.SiLU()),
    )


def sample(*shape):
    return torch.randn(shape or (3, C, 10, 9), dtype=torch.float64)


def check(original, converted, x=None, run=None):
    """Two steps, as the second takes another road. Returns the calls of one."""
    x = sample() if x is None else x
    for _ in range(2):
        expected = trained(original, x)
        with counted() as names:
            actual = trained(converted, x, run)
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-7)
    return names


def check_inference(original, converted, x=None):
    x = sample() if x is None else x
    for _ in range(2):
        with torch.no_grad(), counted() as names:
            torch.testing.assert_close(
                converted.eval()(x), original.eval()(x), rtol=1e-9, atol=1e-9
            )
    return names


CONVOLUTIONS = {
    "3x3": lambda: [conv(bias=False)],
    "5x5 with a stride": lambda: [conv(5, padding=2, stride=2)],
    "dilated": lambda: [conv(3, padding=(2, 0), dilation=(2, 1))],
    "same": lambda: [conv((4, 3), padding="same")],
    "in NumPy's integers": lambda: [conv(np.int64(5), padding=np.int64(2))],
    "valid": lambda: [conv(7, padding="valid")],
    "padded before": lambda: [nn.ZeroPad2d((0, 1, 2, 1)), nn.Dropout(0), conv(stride=2)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("middle", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_chain_gives_pytorchs_results(middle, memory_format):
    models = [model.to(memory_format=memory_format) for model in pair(chain(*middle()))]
    x = sample().contiguous(memory_format=memory_format)
    assert check(*models, x) == WHOLE
    assert check_inference(*models, x) == {"norm_depthwise_forward": 1}
    assert check(*models, x) == WHOLE


@pytest.mark.parametrize("of_weight", FORMATS)
@pytest.mark.parametrize("of_input", FORMATS)
def test_the_output_has_pytorchs_strides(of_input, of_weight):
    model = nn.Sequential(nn.BatchNorm2d(C), nn.ReLU(), conv()).to(memory_format=of_weight)
    converted = bt.convert(copy.deepcopy(model))
    x = torch.randn(2, 2 * C, 6, 5).contiguous(memory_format=of_input)
    for given in (x[:, :C], x[:, :C].clone(), x[:, :C, :1, :1], x[:1, ::2]):
        with counted() as names:
            y, expected = converted(given), model(given)
        assert names == {"norm_depthwise_forward": 1}
        torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-3)
        assert y.squeeze().stride() == expected.squeeze().stride()


@pytest.mark.parametrize(
    ("shape", "layer"),
    [((1, C, 3, 1100), conv), ((2, C, 8, 8), lambda: conv(1, stride=2))],
    ids=["wide rows", "a stride beyond the kernel"],
)
def test_some_shapes_are_left_to_pytorch_and_the_report_says_so(shape, layer):
    models = [model.to(memory_format=torch.channels_last) for model in pair(chain(layer()))]
    assert "+ depthwise" in str(bt.report(models[1]))
    assert not check_inference(*models, sample(*shape))
    assert "+ depthwise" not in str(bt.report(models[1]))
    assert "depthwise convolution 1.0 is left, since its" in str(bt.report(models[1]))


class Conformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(31, nn.Conv1d, padding="same"), nn.BatchNorm1d(C)

    def forward(self, frames):
        return F.silu(self.norm(self.conv(F.glu(frames, 2).transpose(1, 2))))


def test_a_long_kernel_on_a_sequence():
    models, x = pair(Conformer()), sample(2, 50, 2 * C)
    assert check(*models, x) == ALONE
    assert check_inference(*models, x) == {"depthwise_forward": 1}
    bt.fold(models[1])
    assert check_inference(*models, x) == {"depthwise_forward": 1}


def pad_for(x, layer, value=0):
    size, stride = layer.kernel_size[0], layer.stride[0]
    rows, columns = x.size()[-2:]
    rows = max((math.ceil(rows / stride) - 1) * stride + size - rows, 0)
    columns = max((math.ceil(columns / stride) - 1) * stride + size - columns, 0)
    if isinstance(x, torch.Tensor):
        x = F.pad(
            x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2), value=value
        )
    return x


class Same(nn.Conv2d):
    value = 0

    def forward(self, x):
        x = pad_for(x, self, self.value)
        return F.conv2d(x, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class StaticallyPadded(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.zeros = nn.ZeroPad2d((0, 1, 0, 1))

    def forward(self, x):
        return F.conv2d(self.zeros(x), self.weight, self.bias, groups=self.groups)


class PadsInItsBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv(padding=0, stride=2)

    def forward(self, x):
        x = pad_for(x, self.conv)
        return self.conv(F.pad(x, (1, 0)))


@pytest.mark.parametrize(
    "middle",
    [
        lambda: conv(5, Same, stride=2),
        lambda: conv(cls=Causal),
        lambda: conv(cls=StaticallyPadded),
        PadsInItsBlock,
    ],
)
def test_code_that_only_pads_is_taken_in(middle):
    models = pair(chain(middle()))
    for size in (8, 9):
        assert check(*models, sample(2, C, size, 17 - size)) == WHOLE
    assert check_inference(*models) == {"norm_depthwise_forward": 1}


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, groups=self.groups)


class Counting(nn.Conv2d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return F.conv2d(x, self.weight, self.bias, groups=self.groups)


class CountingInPlace(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        calls = self.calls
        calls += 1
        return F.conv2d(x, self.weight, self.bias, groups=self.groups)


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * F.conv2d(x, self.weight, self.bias, groups=self.groups)


class OwnWay(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class PadsWithOnes(Same):
    value = 1


OTHER_CONVOLUTIONS = {
    **{c.__name__: lambda c=c: conv(cls=c) for c in (Standardized, Counting, Doubling, OwnWay)},
    "counts in place": lambda: conv(cls=CountingInPlace),
    "pads with ones": lambda: conv(cls=PadsWithOnes),
    "reflects": lambda: conv(padding_mode="reflect"),
    "parametrized": lambda: parametrizations.weight_norm(conv()),
    "groups of two": lambda: nn.Conv2d(C, C, 3, groups=C // 2),
}


@pytest.mark.parametrize("middle", OTHER_CONVOLUTIONS.values(), ids=OTHER_CONVOLUTIONS)
def test_any_other_convolution_stays_pytorchs(middle):
    models = pair(chain(middle()))
    assert not check(*models)
    assert not check_inference(*models)
    assert "+ depthwise" not in str(bt.report(models[1]))


def doubled(module, arguments, output):
    return 2 * output


CHANGES = {
    "a hook on the convolution": (lambda m: m[1][0].register_forward_hook(doubled), {}),
    "pruning": (lambda m: prune.l1_unstructured(m[1][0], "weight", 0.5), {}),
    "a parametrization": (lambda m: parametrizations.weight_norm(m[1][0]), {}),
    "another forward": (lambda m: setattr(m[1][0], "forward", torch.tanh), {}),
    "a hook on the first norm": (lambda m: m[0][1].register_forward_hook(doubled), ALONE),
    "a hook on the activation": (lambda m: m[0][2].register_forward_hook(doubled), ALONE),
    "a hook on the block": (lambda m: m[0].register_forward_hook(doubled), ALONE),
    "a hook on the second norm": (lambda m: m[1][1].register_forward_hook(doubled), WHOLE),
    "a second activation": (lambda m: m[0].append(nn.Tanh()), ALONE),
    "another stride": (lambda m: setattr(m[1][0], "stride", (2, 1)), WHOLE),
    "no momentum": (lambda m: setattr(m[0][1], "momentum", None), WHOLE),
    "one norm in eval mode": (lambda m: m[0][1].eval(), WHOLE),
    "nothing to train": (lambda m: m.requires_grad_(False), WHOLE),
}


@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
def test_a_change_after_convert_wins(change, expected):
    models = pair(chain())
    check(*models)
    for model in models:
        change(model)
    assert check(*models) == expected
    assert ("+ depthwise convolution 1.0" in str(bt.report(models[1]))) == (expected == WHOLE)
    check_inference(*models)


def test_patched_functions_win(monkeypatch):
    plain, same = pair(chain()), pair(chain(conv(cls=Same)))
    check(*plain), check(*same)
    seen = []
    monkeypatch.setitem(globals(), "pad_for", lambda x, *rest: seen.append(type(x)) or x)
    assert not check(*same)
    assert set(seen) == {torch.Tensor}
    monkeypatch.setattr(F, "conv2d", lambda *arguments: 2 * torch.conv2d(*arguments))
    assert not check(*plain)


class Block(nn.Module):
    def __init__(self, first=None):
        super().__init__()
        self.first, self.conv, self.second = first or nn.BatchNorm2d(C), conv(), nn.BatchNorm2d(C)


class SecondReader(Block):
    def forward(self, x):
        between = F.relu(self.first(x))
        return F.relu(self.second(self.conv(between)) + between)


def test_a_second_reader_gets_its_tensor_and_an_add_stays_fused():
    models = pair(SecondReader())
    assert check(*models) == ALONE
    assert check_inference(*models) == {"depthwise_forward": 1}
    assert [entry.detail for entry in bt.report(models[1])] == [
        "relu",
        "depthwise convolution conv + norm + add + relu",
    ]


class SharedSecond(Block):
    def forward(self, x):
        a = self.second(x * 3)
        b = self.second(self.conv(x))
        return a + b + self.second(self.conv(F.relu(self.first(x))))


def test_a_shared_second_norm_updates_in_its_order():
    models, x = pair(SharedSecond()), sample()
    with torch.no_grad():
        torch.testing.assert_close(*((model(x), model.state_dict()) for model in models))
    check(*models)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = chain()

    def forward(self, x):
        levels = []
        for stage in self.features:
            x = stage(x)
            levels.append(x)
        return sum(levels)


def test_no_chain_is_claimed_across_a_sequence_that_is_never_called():
    models = pair(Pyramid())
    assert bt.report(models[1])[0].detail.endswith("relu6")
    assert check(*models) == ALONE


class FirstTwice(Block):
    def forward(self, x):
        y = self.second(self.conv(F.relu(self.first(x))))
        return self.first(y) * 2


def test_report_goes_by_calls_and_by_what_the_latest_ran_apart():
    model = bt.convert(FirstTwice())
    claim = "relu + depthwise convolution conv in 1 of its 2 calls"
    for is_autocast in (False, True, False):
        with torch.autocast("cpu", enabled=is_autocast):
            model(sample().float())
        assert (bt.report(model)[0].detail == claim) != is_autocast


def test_the_weights_gradient_has_its_strides():
    model = bt.convert(chain().to(memory_format=torch.channels_last))
    weight = model[1][0].weight
    (gradient,) = torch.autograd.grad(model(sample().float()).sum(), weight)
    assert gradient.stride() == weight.stride()


def test_under_autocast_the_weight_may_change_before_backward():
    model = bt.convert(chain())
    with torch.autocast("cpu"):
        loss = model(sample().float()).square().sum()
    (expected,) = torch.autograd.grad(loss, model[0][0].weight, retain_graph=True)
    model[1][0].weight.detach().zero_()
    assert torch.equal(torch.autograd.grad(loss, model[0][0].weight)[0], expected)


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(C))

    def forward(self, x):
        scale = (self.weight * (self.running_var + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
        shift = self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * scale
        return x * scale + shift


class ChangesItsInput(Block):
    def forward(self, x):
        x = x * 2
        y = self.second(self.conv(F.relu(self.first(x))))
        x += y
        return x


class ChangesWhatItPadded(Block):
    def forward(self, x):
        x = x * 2
        y = self.second(self.conv(x))
        x += y
        return x


def test_what_pytorch_does_not_keep_may_still_be_changed():
    assert check(*pair(chain(first=FrozenNorm()))) == WHOLE
    assert check(*pair(chain(first=FrozenNorm(), last=FrozenNorm()))) == WHOLE
    assert check(*pair(ChangesItsInput(FrozenNorm()))) == WHOLE
    model = ChangesWhatItPadded()
    model.conv = conv(cls=Same)
    assert check(*pair(model)) == ALONE


def test_masked_and_frozen_norms():
    _, converted = pair(chain())
    unfused = bt.convert(copy.deepcopy(converted), fuse=False)
    mask = torch.rand(3, 10, 9) < 0.7
    with bt.mask(unfused, mask), bt.mask(converted, mask):
        assert check(unfused, converted) == ALONE
    assert check(bt.freeze(unfused), bt.freeze(converted)) == WHOLE


@pytest.mark.parametrize("option", ["online", "skip_nonfinite"])
def test_options_reach_the_first_norm(option):
    _, converted = pair(chain(), **{option: True})
    assert check(bt.convert(copy.deepcopy(converted), fuse=False), converted) == WHOLE


def test_fuse_false_revert_and_disabled_leave_pytorchs_convolution():
    original, converted = pair(chain())
    with bt.disabled():
        assert not check(original, converted)
        assert "depthwise" not in str(bt.report(converted))
    assert not check(original, bt.convert(converted, fuse=False))
    assert check(original, bt.convert(converted)) == WHOLE
    assert b"bnorm." not in pickle.dumps(converted[1][0])
    assert b"bnorm" not in pickle.dumps(bt.revert(converted))


def test_copies_keep_their_chains():
    original, converted = pair(chain())
    file = io.BytesIO()
    torch.save(converted, file)
    file.seek(0)
    for other in (copy.deepcopy(converted), torch.load(file, weights_only=False)):
        assert check(copy.deepcopy(original), other) == WHOLE


def test_after_fold_the_activations_run_with_the_convolution():
    original, converted = pair(chain().eval())
    bt.fold(converted)
    assert [entry.detail for entry in bt.report(converted)] == [
        "into 0.0; in a region",
        "into 1.0; in a region",
    ]
    x = sample().requires_grad_()
    gradients = [torch.autograd.grad(model(x).sum(), x) for model in (original, converted)]
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        torch.testing.assert_close(converted(x.detach()), original(x))
        assert not blocks.operators(lambda: converted(x.detach()))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_updates_the_statistics_once(use_reentrant):
    original, converted = pair(chain())
    names = check(
        original, converted, run=lambda x: checkpoint(converted, x, use_reentrant=use_reentrant)
    )
    assert names["norm_depthwise_backward"] == 1


def test_recompute_and_hooks_on_saved_tensors():
    original, converted = pair(nn.Sequential(chain(), SecondReader()))
    assert check(original, converted, run=bt.recompute()(converted)) == WHOLE | ALONE
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(lambda t: t.detach().transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)):
        check(original, converted)
    with hooks(torch.Tensor.detach, lambda t: t[:1]):
        y = pair(nn.Sequential(nn.BatchNorm2d(C), conv()))[1](sample())
    with pytest.raises(RuntimeError, match="something else than it was given"):
        y.sum().backward()


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(training):
    def penalized(model):
        def run(x):
            (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            return gradient / 100

        return run

    original, converted = pair(chain().train(training))
    x = sample()
    torch.testing.assert_close(*(trained(m, x, penalized(m)) for m in (converted, original)))


def test_transforms_and_batched_gradients():
    models, x = pair(chain().eval()), sample(1, C, 3, 3)
    for transform in (
        lambda m: torch.autograd.functional.jacobian(m, x, vectorize=True),
        lambda m: torch.func.jacrev(m)(x),
        lambda m: torch.vmap(m)(x[None]),
    ):
        torch.testing.assert_close(*map(transform, models))


def test_exported_graphs_hold_pytorchs_convolutions():
    original, converted = pair(chain())
    x = sample()
    expected = original.eval()(x)
    for to_graph in (
        lambda model: torch.export.export(model, (x,)).module(),
        torch.fx.symbolic_trace,
        torchscript.script,
    ):
        torch.testing.assert_close(to_graph(converted.eval())(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_sixteen_bits_are_no_worse_than_pytorchs(dtype, is_autocast):
    model = nn.Sequential(conv(), nn.BatchNorm2d(C), chain())
    exact, converted = pair(model)
    x = sample(8, C, 12, 12)
    own = torch.float32 if is_autocast else dtype
    models = copy.deepcopy(exact).to(own), converted.to(own)
    expected = trained(exact, x)
    with torch.autocast("cpu", dtype, enabled=is_autocast), counted() as names:
        theirs, ours = (trained(model, x.to(own)) for model in models)
    assert names == ALONE  # One region holds both.
    for i in range(2):
        assert ours[i].dtype == theirs[i].dtype
        assert (ours[i] - expected[i]).norm() < 1.5 * (theirs[i] - expected[i]).norm()


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(1, C, 1, 1),
        torch.ones(2, C, 2, 2),
        torch.ones(2, C + 1, 9, 9),
        torch.ones(C, 9, 9),
    ],
    ids=["one value", "too small", "other channels", "no batch"],
)
def test_errors_are_pytorchs(x):
    models = pair(nn.Sequential(nn.BatchNorm2d(C), nn.ReLU(), conv(5)))
    errors = []
    for model in models:
        with pytest.raises((ValueError, RuntimeError)) as caught:
            model(x.double())
        errors.append((caught.type, str(caught.value).partition("; on_single")[0]))
    assert errors[0] == errors[1]
    torch.testing.assert_close(*(model[0].running_mean for model in models))
    assert models[1](sample(0, C, 9, 9)).shape == (0, C, 7, 7)


def test_a_weight_whose_storage_was_freed_gets_an_error():
    _, converted = pair(chain())
    y = converted(sample())
    converted[1][0].weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="storage of size 0"):
        converted(sample())


class Watched(Block):
    def forward(self, x):
        activated = F.relu(self.first(x))
        convolved = self.conv(activated)
        normalized = self.second(convolved)
        y = F.relu(normalized)
        raise LookupError(y)


def test_a_traceback_shows_each_variable_as_its_tensor():
    found = []
    models, x = pair(Watched().eval()), sample()
    for model in models:
        with torch.no_grad(), pytest.raises(LookupError) as caught:
            model(x)
        variables = caught.traceback[-1].frame.f_locals
        found.append([variables[name] + 0 for name in ("activated", "convolved", "normalized")])
    torch.testing.assert_close(*found)


def test_a_new_shape_is_not_decided_again(monkeypatch):
    models = pair(chain())
    check(*models, sample(3, C, 20, 20))
    for name in ("_decide", "_decide_backward"):
        monkeypatch.setattr(plans, name, None)
    assert check(*models, sample(4, C, 21, 23)) == WHOLE


def test_mobilenet_keeps_two_fifths():
    original = build("mobilenetv2")
    converted = bt.convert(copy.deepcopy(original))
    x = torch.randn(2, 3, 96, 96)
    theirs, ours = (kept_bytes(m, lambda m=m: m(x).logits.sum()) for m in (original, converted))
    assert ours < 0.42 * theirs
