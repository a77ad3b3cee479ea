"""What `convert` fuses, what it must not, and that the model computes the same either way."""

import importlib.util

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnorm.torch as bt
from benchmarks.models import kept_bytes
from support import torchscript
from support.blocks import Bottleneck, after_the_norm, assert_same, images, operators, pair


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 3 * dy


class Zeroing(nn.Module):
    def forward(self, x):
        return x.detach().zero_()


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.other = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.same, self.zero = nn.ReLU(inplace=True), nn.Identity(), Zeroing()
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.tail = nn.Sequential(nn.SiLU(), nn.Conv2d(4, 4, 1))

    def forward(self, x):
        return self.relu(self.other(x))


SITES = {}


def site(*fused, unfused=()):
    """What the block's norms are fused with, and the operators that are left to run alone."""

    def register(forward):
        SITES[forward.__name__] = forward, sorted(fused), sorted(unfused)

    return register


@site("relu", "leaky_relu(0.2)")
def functions(self, x):
    return F.leaky_relu(self.other(torch.relu_(self.bn(x))), 0.2, inplace=True)


@site("gelu_tanh", "sigmoid")
def keywords_and_methods(self, x):
    return self.other(F.gelu(self.bn(x), approximate="tanh")).sigmoid()


@site("add + silu")
def into_the_next_module(self, x):
    return self.tail(x + self.same(self.bn(self.conv(x))))


@site("add + relu")
def shortcut_first(self, x):
    skip = self.shortcut(x)
    out = self.bn(self.conv(x))
    return self.relu(out + skip)


@site("add + relu")
def shortcut_inside_the_add(self, x):
    out = self.bn(self.conv(x))
    out += self.shortcut(x)
    return F.relu(out)


@site("add + gelu", unfused=["add"])
def the_residual_changes_afterwards(self, x):
    skip = x * 2
    out = F.gelu(self.bn(self.conv(x)) + skip)
    skip += 1
    return out * skip


@site("relu", "relu")
def a_loop_over_layers(self, x):
    for i, _ in enumerate(self.norms):
        x = F.relu(self.norms[i](x))
    return x


@site("relu", "tanh")
def inside_other_expressions(self, x):
    return torch.cat([self.relu(self.bn(x)), torch.tanh(self.other(x))], 1).flatten(1)


@site("relu")
def an_optional_child(self, x):
    x = self.bn(x)
    extra = getattr(self, "extra", None)
    if extra is not None:
        x = extra(x)
    return self.relu(x)


@site("relu")
def called_twice(self, x):
    first = self.relu(self.bn(x))
    return first, self.bn(first)


@site("relu")
def under_checkpointing(self, x):
    return checkpoint(self.conv, self.relu(self.bn(x)), use_reentrant=False)


@site(unfused=["relu", "add"])
def the_result_is_read_twice(self, x):
    out = self.bn(x)
    return F.relu(out) + out


@site(unfused=["relu"])
def an_alias_sees_an_in_place_activation(self, x):
    out = self.bn(x)
    alias = self.same(out)
    out = self.relu(out)
    return alias, out


@site(unfused=["relu"])
def it_enters_a_custom_function(self, x):
    return self.relu(Doubling.apply(self.bn(x)))


@site(unfused=["relu"])
def its_input_changes(self, x):
    x = self.conv(x)
    out = self.bn(x)
    x.data.mul_(2)
    return self.relu(out).detach() * x


@site(unfused=["add", "relu"])
def a_shortcut_changes_its_input(self, x):
    y = self.conv(x).detach()
    out = self.bn(y).detach()
    skip = self.zero(y)
    return self.relu(out + skip) * x


@site("add + relu")
def a_shortcut_only_reads_its_input(self, x):
    out = self.bn(x)
    skip = self.conv(x)
    return self.relu(out + skip)


@site(unfused=["relu"])
def a_view_of_its_statistics_is_read(self, x):
    mean = self.bn.running_mean.view(1, -1, 1, 1)
    out = self.bn(x)
    centred = x - mean
    return self.relu(out) * centred


@site("relu")
def settings_are_computed_in_between(self, x):
    out = self.bn(x)
    if self.conv.stride[0] + 1 > 2 or not self.conv.groups:
        out = self.zero(out)
    return self.relu(out)


@site("add", unfused=["relu"])
def the_residual_changes_before_the_activation(self, x):
    skip = x * 2
    out = self.bn(x) + skip
    skip.mul_(3)
    return self.relu(out)


@site(unfused=["add", "relu"])
def it_is_added_into_another_tensor(self, x):
    total = x * 2
    view = total[:, :2]
    total += self.bn(x)
    return F.relu(total), view


@site("add + relu")
def one_norm_on_both_sides(self, x):
    first = self.bn(self.conv(x))
    second = self.bn(self.conv(x * 3))
    return self.relu(first + second)


@site(unfused=["relu"])
def its_statistics_are_read(self, x):
    out = self.bn(x)
    shift = self.bn.running_mean * 1
    return self.relu(out) * shift[:, None, None]


@site(unfused=["relu"])
def gradients_are_switched_off(self, x):
    out = self.bn(x)
    with torch.no_grad():
        gate = F.relu(out)
    return gate * x


@site()
def its_result_is_dropped(self, x):
    _ = self.bn(x)
    return x * 2


@site(unfused=["relu"])
def a_closure_reads_it(self, x):
    out = self.bn(x)
    early = lambda: out  # noqa: E731
    gate = F.relu(out)
    return gate * early()


@site(unfused=["relu", "relu", "add", "add"])
def a_later_round_reads_it(self, x):
    out = self.bn(x)
    for _ in range(2):
        x = x + F.relu(out)
    return x


@site(unfused=["relu"])
def it_is_stored_and_inspected(self, x):
    out = self.bn(x)
    self.seen = {"kind": type(out), "shape": out.shape}
    if not isinstance(out, torch.Tensor):
        raise TypeError(out)
    return self.relu(out)


@site("relu")
def a_dropout_that_does_nothing(self, x):
    return F.relu(F.dropout(self.bn(x), 0.0, training=self.training))


@site("add + relu", "add to another norm")
def a_sum_from_zero(self, x):
    out = 0
    out += self.bn(x)
    out += self.other(x)
    return F.relu(out)


@site("add + relu")
def a_sum_into_a_result_that_nobody_has_seen(self, x):
    out = self.bn(x)
    x = torch.sin(x)
    out += self.other(x)
    return F.relu(out)


@site(unfused=["add"])
def a_sum_into_a_result_that_another_variable_holds(self, x):
    out = self.bn(x)
    alias = out
    out += self.other(x)
    return out * alias.detach()


@pytest.mark.parametrize("name", SITES)
def test_sites(name):
    forward, fused, unfused = SITES[name]
    original, converted = pair(type(name, (Parts,), {"forward": forward})())
    x = images()
    assert_same(original, converted, x)
    assert sorted(filter(None, map(after_the_norm, bt.report(converted)))) == fused
    assert sorted(operators(lambda: converted(x)).elements()) == unfused


class Awkward(Parts):
    """The survey must neither run nor trip over any of this."""

    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.zeros(()))
        self.height, self.scales, self.reads, self.table = (
            None,
            iter(range(1, 10**18)),
            0,
            np.ones(2),
        )

    @property
    def center(self):
        self.reads += 1
        return self.bn.running_mean[:, None, None] * self.reads

    def twice(self, x, depth):
        return (
            self.twice(self.twice(x, depth - 1), depth - 1) if depth else self.relu(self.other(x))
        )

    def forward(self, x):
        step = getattr(self, "step")  # noqa: B009
        step += 1
        self.height = x.shape[2]
        size = self.height + 1
        if size > 99 and self.table == 1:
            raise ValueError
        for norm, scale in zip(self.norms, self.scales, strict=False):
            x = F.relu(norm(x)) * scale
        out: torch.Tensor = self.bn(x)
        center = self.center
        return self.twice(F.relu(out) + center, size // 3) * step


def test_converting_runs_none_of_the_model():
    original, converted = pair(Awkward())
    assert len(bt.report(converted)) == 5
    assert_same(original, converted, images())


class OwnClass(Parts):
    def forward(self, x):
        return self.relu(self.bn(super(self.__class__, self).forward(x)))


def test_a_class_that_names_its_own_class():
    original, converted = pair(OwnClass())
    assert_same(original, converted, images())
    assert bt.report(converted)[0].status == "fused"


def test_a_function_mode_sees_the_original_operators():
    class Swapping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].sin() if func is F.relu else func(*args, **(kwargs or {}))

    models, x = pair(Bottleneck(4, 2)), images()
    with Swapping():
        torch.testing.assert_close(*(model(x) for model in models))
    with torch.device("cpu"):
        assert not operators(lambda: models[1](x))


class Inheriting(Parts):
    def forward(self, x, scale=2.0, *, shift=1.0):
        return self.relu(self.bn(super().forward(x))) * scale - shift


def test_super_defaults_and_keywords():
    original, converted = pair(Inheriting())
    x = images()
    assert_same(original, converted, x)
    torch.testing.assert_close(converted(x=x, shift=3), original(x=x, shift=3))
    assert [*filter(None, map(after_the_norm, bt.report(converted)))] == ["relu"]


ACTIVATIONS = [
    nn.ReLU6(),
    nn.Hardtanh(-2, 0.5),
    nn.ELU(0.3),
    nn.SELU(),
    nn.Mish(),
    nn.Hardswish(),
    nn.GELU(),
]
IN_PLACE = [nn.LeakyReLU(0.1, True), nn.ELU(0.3, True), nn.SELU(True)]


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.bn, self.activation = nn.BatchNorm2d(4), activation

    def forward(self, x):
        return self.activation(self.bn(x) + x)


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), *ACTIVATIONS, *IN_PLACE], ids=str
)
def test_activation_modules_and_a_gradient_penalty(activation):
    models, x = pair(Residual(activation)), images().requires_grad_()
    assert_same(*models, x.detach())
    assert not operators(lambda: models[1](x))
    before, after = (kept_bytes(m.train(), lambda m=m: m(x).square()) for m in models)
    assert after < before + x.nbytes / 2
    results = []
    for model in models:
        (slope,) = torch.autograd.grad(model.train()(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*results)


def test_a_residual_of_another_shape_layout_or_dtype():
    class Adding(Parts):
        def forward(self, x, skip):
            out = self.bn(x)
            out += skip
            return self.relu(skip + self.other(out))

    models, x = pair(Adding()), images()
    for skip in (x[:1], x.float(), x.to(memory_format=torch.channels_last), 2):
        expected, actual = (model(x, skip) for model in models)
        torch.testing.assert_close(actual, expected, check_stride=True)
    assert "have differed in shape" in bt.report(models[1])[0].detail


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_slice_of_the_channels_is_added_in_the_kernel(memory_format):
    class Adding(Parts):
        def forward(self, x):
            x = x[:, 2:6]
            return x + self.bn(x.sin())

    original, converted = pair(Adding())
    x = images(channels=8).to(memory_format=memory_format)
    assert_same(original, converted, x)
    assert converted(x).stride() == original(x).stride()
    assert not operators(lambda: converted(x))


def replace_relu(block):
    block.relu = nn.PReLU().double()


def replace_norm(block):
    block.bn3 = nn.GroupNorm(1, 8).double()


def drop_shortcut(block):
    del block.downsample
    block.downsample = lambda x: F.pad(x, (0, 0, 0, 0, 2, 2))


def patch_instance(block):
    block.relu.forward = torch.sin


def script_child(block):
    block.relu = torchscript.script(nn.Tanh())


def hook_norm(block):
    block.bn3.register_forward_hook(lambda module, args, y: y * 2)


def hook_relu(block):
    block.relu.register_forward_pre_hook(lambda module, args: args[0] - 0.5)


def hook_backward(block):
    block.relu.inplace = False
    block.bn1.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 2,))


def hook_shortcut(block):
    block.downsample[0].register_forward_hook(
        lambda module, args, y: y * block.bn3.running_mean.sum()
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        *(replace_relu, replace_norm, drop_shortcut, patch_instance, script_child),
        *(hook_norm, hook_relu, hook_backward, hook_shortcut),
    ],
)
def test_changes_after_converting_take_effect(change):
    models, x = pair(Bottleneck(4, 2)), images()
    for model in models:
        model(x)
        change(model)
    assert_same(*models, x)
    norms = [name for name, m in models[0].named_modules() if isinstance(m, nn.BatchNorm2d)]
    assert sorted(entry[0] for entry in bt.report(models[1])) == sorted(norms)


def test_global_hooks_see_every_module_until_they_are_removed():
    models, x, seen = pair(Bottleneck(4, 2)), images(), []
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: seen.append(y.clone())):
        for model in models:
            model(x)
        assert bt.report(models[1])[0].detail.startswith("it has hooks;")
    torch.testing.assert_close(seen[len(seen) // 2 :], seen[: len(seen) // 2])
    assert not operators(lambda: models[1](x))


def test_patched_classes_take_effect(monkeypatch):
    models = pair(nn.Sequential(Residual(nn.ReLU()), Bottleneck(4, 2)))
    monkeypatch.setattr(Residual, "forward", lambda self, x: self.bn(x).cos())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.sin())
    assert_same(*models, images())


def test_a_norm_called_alone_only_normalizes():
    original, converted = pair(Bottleneck(4, 4))
    x = images()
    torch.testing.assert_close(converted.bn1(x), original.bn1(x))


def test_a_traceback_points_at_the_users_line():
    _, converted = pair(Bottleneck(4, 2))
    with pytest.raises(RuntimeError) as caught:
        converted(images(channels=5))
    assert any("out = self.conv1(x)" in str(entry.statement) for entry in caught.traceback)


SOURCE = """
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(4)
    def forward(self, x):
        return self.bn(x).relu()
"""


def test_code_without_its_source_is_left_alone(tmp_path):
    path, names = tmp_path / "edited.py", {"__name__": "typed"}
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("relu", "tanh"))
    exec(SOURCE, names)
    for cls, why in ((edited.Block, "differs from the source"), (names["Block"], "no source")):
        original, converted = pair(cls())
        assert_same(original, converted, images())
        assert why in bt.report(converted)[0].detail
