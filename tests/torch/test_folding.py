"""`fold`."""

import copy
import functools
import operator
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import bnorm.torch as bt
from support import blocks


def folded(model, *shapes, calls=(lambda m, x: m(x),), prepare=lambda m: m, watch=False):
    """The report, once the outputs have proved unchanged."""
    original = blocks.randomized(model).eval()
    example = torch.randn(shapes[0], dtype=torch.float64) if watch else None
    result = pickle.loads(pickle.dumps(bt.fold(prepare(copy.deepcopy(original)), example)))
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64)
        for call in calls:
            assert_close(call(result, x), call(original, x), rtol=1e-10, atol=1e-10)
    return bt.report(result)


@pytest.mark.parametrize(
    ("layer", "norm", "shapes"),
    [
        (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6), [(2, 4, 8)]),
        (nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.BatchNorm2d(6, affine=False), [(2, 4, 5, 5)]),
        (nn.Conv3d(4, 6, 1), nn.SyncBatchNorm(6), [(2, 4, 2, 2, 2)]),
        (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d(6), [(2, 4, 3, 3)]),
        (
            nn.ConvTranspose3d(4, 4, 2, groups=4),
            bt.Fused(nn.BatchNorm3d(4), "elu"),
            [(1, 4, 2, 2, 2)],
        ),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), [(2, 4), (2, 6, 4)]),
        (nn.Linear(4, 6), bt.BatchNorm1d(6, axis=-1), [(2, 4), (2, 5, 4)]),
    ],
)
@pytest.mark.parametrize("watch", [False, True])
def test_each_kind_of_layer(layer, norm, shapes, watch):
    (entry,) = folded(nn.Sequential(layer, norm), *shapes, watch=watch)
    assert entry[1:] == ("folded", "into 0")


@pytest.mark.parametrize("prepare", [lambda m: m, bt.convert])
def test_a_resnet(prepare):
    assert folded(blocks.small_resnet(), (2, 4, 6, 6), prepare=prepare).counts == {"folded": 8}


def test_the_pretrained_resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    x = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        expected = model(x).logits
        assert_close(bt.fold(model)(x).logits, expected, rtol=0, atol=1e-3)
    assert not any(isinstance(m, nn.BatchNorm2d) for m in model.modules())
    assert "53 folded" in str(bt.report(model))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other, self.norm = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)


class AlsoAlone(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.conv(x)


class ReadTwice(Pair):
    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + x


class WritesAnItem(Pair):
    def forward(self, x):
        x = self.conv(x)
        x[:, 0] = 1
        return self.norm(x)


class MayChangeIt(Pair):
    def forward(self, x):
        y = self.conv(x)
        _ = x.numel() and y.mul_(2)
        return self.norm(y)


class TwoSources(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.norm(self.other(x))


class Optional(Pair):
    def forward(self, x, normalize=True):
        x = self.conv(x)
        if normalize:
            x = self.norm(x)
        return x


class UsesTheWeight(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + F.conv2d(x, self.conv.weight)


class InAComprehension(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + sum(self.conv(t) for t in (x, -x))


class OtherMethod(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))

    def features(self, x):
        return self.conv(x)


class Safe(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))


class ReachesIn(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Safe()

    def forward(self, x):
        return self.block(x) + sum(self.block.conv(t) for t in (x,))


class Taps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            x = layer(x)
            outputs.append(x)
        return outputs


class TapsChildren(Taps):
    def forward(self, x):
        return [x := layer(x) for layer in self.layers.children()]


def skip(module, x):
    return module.conv(x)


def first_child(module, x):
    return next(module.children())(x)


class ThroughAHelper(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + skip(self, x)


class ThroughAHelperThatNamesNothing(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + sum(first_child(self, t) for t in (x,))


class ThroughAHelperFromAbove(ReachesIn):
    def forward(self, x):
        return self.block(x) + first_child(x=x, module=self.block)


class ThroughAList(Pair):
    def __init__(self):
        super().__init__()
        self.plain = {"layers": [self.conv]}

    def forward(self, x):
        return self.norm(self.conv(x)) + sum(layer(x) for layer in self.plain["layers"])


class ThroughAPartial(Pair):
    def __init__(self):
        super().__init__()
        self.skip = functools.partial(skip, self)

    def forward(self, x):
        return self.norm(self.conv(x)) + self.skip(x)


class ThroughItsChildren(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + next(self.children())(x)


class ThroughAComputedName(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + getattr(self, "CONV".lower())(x)


class ThroughItsParameters(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) * self.penalty()

    def penalty(self):
        return sum(p.square().sum() for p in self.parameters())


class Stores(Pair):
    def forward(self, x):
        self.seen = self.conv(x)
        return self.norm(self.seen), self.seen


class OnOtherData(Pair):
    def forward(self, x):
        if x.sum() > 1e9:
            return self.conv(x)
        return self.norm(self.conv(x))


class UsesItsFirstParameter(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + F.conv2d(x, next(self.parameters()))


class HasAMethodThatSeemsToSetUp(Pair):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.initial_state([x])

    def initial_state(self, *inputs):
        return self.conv(inputs[0][0])


class InALambdaInALoop(Pair):
    def forward(self, x):
        for _ in range(2):
            x = (lambda t: t + self.conv(t))(self.norm(self.conv(x)))
        return x


class StartsWithItsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(x)


class WithABlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.block = nn.Conv2d(4, 4, 1), StartsWithItsNorm()


class BlockInALambda(WithABlock):
    def forward(self, x):
        return self.block(self.conv(x)) + (lambda t: self.block(t))(x)


class BlockByKeyword(WithABlock):
    def forward(self, x):
        return self.block(self.conv(x)) + self.block(x=x)


class BlockInAGenerator(WithABlock):
    def each(self, x):
        yield self.block(x)

    def forward(self, x):
        return self.block(self.conv(x)) + sum(self.each(x))


class MethodInAComprehension(Pair):
    def step(self, x):
        return self.norm(x)

    def forward(self, x):
        return self.step(self.conv(x)) + sum([self.step(t) for t in (x,)])


class Standardized(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class OwnConvolution(Safe):
    def __init__(self):
        super().__init__()
        self.conv = Standardized(4, 4, 1)


class Tied(Safe):
    def __init__(self):
        super().__init__()
        self.other.weight = self.conv.weight


@pytest.mark.parametrize(
    "cls",
    [
        AlsoAlone,
        ReadTwice,
        WritesAnItem,
        MayChangeIt,
        TwoSources,
        Optional,
        UsesTheWeight,
        InAComprehension,
        ReachesIn,
        Taps,
        Tied,
        TapsChildren,
        OwnConvolution,
        ThroughAHelper,
        ThroughAHelperThatNamesNothing,
        ThroughAHelperFromAbove,
        ThroughAList,
        ThroughAPartial,
        ThroughItsChildren,
        ThroughAComputedName,
        ThroughItsParameters,
        Stores,
        OnOtherData,
        UsesItsFirstParameter,
        HasAMethodThatSeemsToSetUp,
        InALambdaInALoop,
        BlockInALambda,
        BlockByKeyword,
        BlockInAGenerator,
        MethodInAComprehension,
    ],
)
@pytest.mark.parametrize("watch", [False, True])
def test_what_is_unsafe_is_left(cls, watch):
    (entry,) = folded(cls(), (2, 4, 3, 3), watch=watch)
    assert "; not folded: " in entry.detail


class Pads(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias)


class DropsItsBias(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


class InAHelper(Pair):
    def forward(self, x):
        return self.norm(F.dropout(skip(self, x), training=self.training).contiguous())


class Twice(Safe):
    def __init__(self):
        super().__init__()
        self.again = self.norm

    def forward(self, x):
        return self.again(self.conv(self.norm(self.conv(x))))


@pytest.mark.parametrize(
    "make",
    [OtherMethod, InAHelper, Twice, lambda: nn.Sequential(Pads(4, 4, 2), nn.BatchNorm2d(4))],
)
@pytest.mark.parametrize("prepare", [lambda m: m, bt.convert])
def test_an_example_shows_what_the_code_does_not(make, prepare):
    assert "folded" not in folded(make(), (2, 4, 3, 3), prepare=prepare).counts
    assert folded(make(), (2, 4, 3, 3), prepare=prepare, watch=True).counts == {"folded": 1}


class PerDomain(Pair):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([self._modules.pop("norm"), nn.BatchNorm2d(4)])

    def forward(self, x, other=False):
        return self.norms[other](self.conv(x))


class PerDomainByAttribute(PerDomain):
    domain = 0

    def forward(self, x):
        return self.norms[self.domain](self.conv(x))


def test_a_list_of_norms_of_which_one_is_in_use():
    assert "folded" not in folded(PerDomainByAttribute(), (2, 4, 3, 3), watch=True).counts


class InABlock(Pair):
    def forward(self, x, other=False):
        with torch.no_grad():
            x = self.conv(x)
            return x if other else self.norm(x)


class ReturnsBoth(Pair):
    def forward(self, x, other=False):
        y = self.conv(x)
        z = self.norm(y)
        return y if other else z


class StopsEarly(Taps):
    def forward(self, x, other=False):
        return self.layers[: 2 - other](x)


class ReadsTheWeightSometimes(Pair):
    def forward(self, x, other=False):
        return F.conv2d(x, self.conv.weight) if other else self.norm(self.conv(x))


@pytest.mark.parametrize(
    "cls", [PerDomain, InABlock, ReturnsBoth, StopsEarly, ReadsTheWeightSometimes]
)
def test_an_example_does_not_vouch_for_other_arguments(cls):
    folded(cls(), (2, 4, 3, 3), calls=[lambda m, x: m(x, other=True)], watch=True)


def test_a_graph_that_reads_a_weight():
    assert "folded" not in folded(torch.fx.symbolic_trace(UsesTheWeight()), (2, 4, 3, 3)).counts


def test_a_layer_that_would_not_use_its_new_bias_is_left():
    model = nn.Sequential(DropsItsBias(4, 4, 1, bias=False), nn.BatchNorm2d(4))
    assert "folded" not in folded(model, (2, 4, 3, 3), watch=True).counts


class AsksForItsNorm(Safe):
    def forward(self, x):
        return self.norm(self.conv(x)) * getattr(self.norm, "num_features", 1)


class NeedsItsNorm(Safe):
    def forward(self, x):
        return self.norm(self.conv(x)) + next(map(getattr, [self.norm], ["eps"]))


@pytest.mark.parametrize(("cls", "message"), [(AsksForItsNorm, "changes"), (NeedsItsNorm, "fails")])
def test_a_difference_restores_the_model(cls, message):
    model = cls().eval()
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    with pytest.raises(ValueError, match=f"{message}.*has been restored"):
        bt.fold(model, example={"x": torch.randn(2, 4, 3, 3)})
    assert [*map(id, before)] == [
        *map(id, (*model.modules(), *model.parameters(), *model.buffers()))
    ]


def test_watching_changes_nothing_else():
    model = nn.Sequential(nn.ReLU(inplace=True), Safe().eval(), nn.BatchNorm2d(4), nn.Dropout())
    x = torch.randn(2, 4, 3, 3)
    before = copy.deepcopy([x, model[2].state_dict(), torch.get_rng_state()])
    assert bt.report(bt.fold(model, (x,))).counts == {"folded": 1, "skipped": 1}
    assert_close([x, model[2].state_dict(), torch.get_rng_state()], before, rtol=0, atol=0)
    with pytest.raises(TypeError, match="example is a list"):
        bt.fold(model, [x])


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda m: m.train(), "training mode"),
        (lambda m: m.norm.register_forward_hook(print), "hooks"),
        (lambda m: m.conv.register_forward_hook(print), "one convolution"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.conv), "parametrized"),
        (lambda m: m.norm.running_var.fill_(-1), "not be finite"),
        (lambda m: setattr(m, "again", m.conv), "twice"),
    ],
)
def test_the_report_says_why(change, why):
    model = Safe().eval()
    assert bt.report(bt.fold(copy.deepcopy(model))).counts == {"folded": 1}
    change(model)
    before = copy.deepcopy(model.state_dict())
    assert why in bt.report(bt.fold(model))[0].detail
    assert_close(model.state_dict(), before, rtol=0, atol=0)


class Described(Pair):
    def __init__(self):
        super().__init__()
        self.wide, self.branch = True, nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    @property
    def channels(self):
        return self.conv.out_channels

    def forward(self, x):
        x = self.norm(self.conv(x))
        return self.branch(x) if self.wide else self.branch(-x)


class MayCheckpoint(Pair):
    """As a layer of DenseNet."""

    saves_memory = False

    def bottleneck(self, x):
        return self.conv(x)

    def checkpointed(self, x):
        return torch.utils.checkpoint.checkpoint(lambda t: self.bottleneck(t), x)

    def forward(self, x):
        return self.norm(self.checkpointed(x) if self.saves_memory else self.bottleneck(x))


@pytest.mark.parametrize("watch", [False, True])
def test_a_closure_that_forward_never_reaches_does_not_get_in_the_way(watch):
    (entry,) = folded(MayCheckpoint(), (2, 4, 3, 3), watch=watch)
    assert entry.status == "folded"


def test_settings_and_branches_do_not_get_in_the_way():
    assert folded(Described(), (2, 4, 3, 3)).counts == {"folded": 2}


def test_where_the_rank_decides():
    model = bt.fold(nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)).eval())
    with pytest.raises(AssertionError, match="for input of 3 axes"):
        model(torch.ones(4, 8))
    with pytest.raises(ValueError, match="folded norms"), bt.mask(model, [1]):
        pass
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    torch.fx.symbolic_trace(bt.fold(copy.deepcopy(model)))(torch.ones(2, 4))
    model[1].weight.data[0], model[1].bias.data[0] = 1e-7, 1
    assert "too small to undo" in bt.report(bt.fold(model))[0].detail


def test_stored_folded_frozen_and_synchronized_models_open():
    model, x, y = torch.load(
        Path(__file__).parents[1] / "fixtures" / "pickles-2.pt", weights_only=False
    )
    assert_close(model(x), y)
    assert bt.report(model).counts == {"folded": 3, "fused": 1, "plain": 1}
    assert not model.train()[-1].training


def test_a_norm_over_the_sequence_axis_is_left():
    (entry,) = folded(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(5)), (2, 5, 4))
    assert "another axis" in entry.detail


class HasAFlag(Pair):
    normalizes = True

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) if self.normalizes else y


class LeavesEarlyInTraining(Pair):
    def forward(self, x):
        if self.training:
            return self.conv(x)
        return self.norm(self.conv(x))


class MayReturnEarly(Pair):
    def forward(self, x):
        y = self.conv(x)
        if getattr(self, "is_raw", False):
            return y
        return self.norm(y)


class SharesAHelper(Pair):
    def run(self, x, normalizes):
        return self.norm(self.conv(x)) if normalizes else self.conv(x)

    def forward(self, x):
        return self.run(x, True)

    def __getitem__(self, x):
        return self.run(x, False)


class EmbedsInAHelper(Pair):
    def embed(self, x):
        return self.conv(x)

    def forward(self, x):
        return self.norm(self.embed(x))


class ReadsTheWeight(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))

    def embed(self, x):
        return F.conv2d(x, self.conv.weight)


class UsesTheNormAlone(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))

    def whiten(self, x):
        return self.norm(x)


class TakesAPrefix(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        return self.layers(x)

    def features(self, x, depth):
        return self.layers[:depth](x)


@pytest.mark.parametrize(
    "cls",
    [
        *(HasAFlag, LeavesEarlyInTraining, MayReturnEarly),
        *(SharesAHelper, EmbedsInAHelper, ReadsTheWeight, UsesTheNormAlone, TakesAPrefix),
    ],
)
@pytest.mark.parametrize("watch", [False, True])
def test_what_a_flag_or_another_method_could_part_is_left(cls, watch):
    (entry,) = folded(cls(), (2, 4, 3, 3), watch=watch)
    assert "not folded" in entry.detail


class HasOtherMethods(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))

    def both(self, x):
        return self.norm(self.conv(x.to(self.conv.weight.dtype))).relu()

    def embed(self, x):
        return self.conv(x)


@pytest.mark.parametrize("before", [lambda model: model, bt.convert])
@pytest.mark.parametrize("after", [lambda model: model, bt.convert, bt.revert])
def test_a_method_that_calls_the_layer_alone_raises_after_a_fold_with_an_example(before, after):
    original, x = blocks.randomized(HasOtherMethods()).eval(), blocks.images()
    model = pickle.loads(pickle.dumps(after(bt.fold(before(copy.deepcopy(original)), x))))
    assert bt.report(model).counts == {"folded": 1}
    assert_close(model.both(x), original.both(x))
    for embed in (model.embed, functools.partial(HasOtherMethods.embed, model)):
        with pytest.raises(RuntimeError, match=r"Methods\.embed calls conv without its norm"):
            embed(x)
    assert_close(original.embed(x), original.conv(x))


class Usual(Pair):
    def forward(self, x):
        return self.norm(self.conv(x))


class TakesAName(Usual):
    def through(self, x, name):
        return getattr(self, name)(x)


class SpellsTheName(Usual):
    def embed(self, x):
        return getattr(self, "conv")(x)  # noqa: B009


class TakesTheFirstChild(Usual):
    def embed(self, x):
        return next(self.children())(x)


class AsksAHelper(Usual):
    def part(self, index):
        return list(self._modules.values())[index]

    def embed(self, x):
        layer = self.part(0)
        return layer.forward(x)


def eldest(module):
    return next(module.children())


class AsksAFunction(Usual):
    def embed(self, x):
        return eldest(self)(x)


class ReadsAWeightByName(Usual):
    def embed(self, x, name):
        return F.conv2d(x, getattr(self, name).weight)


class NamesInForward(Pair):
    def forward(self, x, also="extra_repr"):
        y = self.norm(self.conv(x))
        other = getattr(self, also)
        return y if also == "extra_repr" else y + other(x)


class LooksBelow(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Usual()

    def forward(self, x):
        return self.block(x)

    def through(self, x, path):
        return self.get_submodule(path)(x)


class LooksIntoAChild(LooksBelow):
    def through(self, x, name):
        return getattr(self.block, name)(x)


class UsesAttrgetter(Usual):
    def embed(self, x, name):
        return operator.attrgetter(name)(self)(x)


class CollectsChildren(Usual):
    def embed(this, x):
        found = []
        for child in this.children():
            found.append(child)
        return found[0](x)


class KeepsWhatItFinds(Usual):
    def embed(self, x, name):
        self.tap = getattr(self, name)
        return self.tap(x)


class ReadsItsVariables(Usual):
    def embed(self, x):
        return vars(self)["_modules"]["conv"](x)


class ReadsItsDict(Usual):
    def embed(self, x):
        return self.__dict__["_modules"]["conv"](x)


class Evaluates(Usual):
    def embed(self, x):
        return eval("self.conv(x)")


class UsesMethodcaller(Usual):
    def embed(self, x):
        return operator.methodcaller("conv", x)(self)


class RenamesGetattr(Usual):
    def embed(self, x):
        return functools.reduce(getattr, ["conv"], self)(x)


find = getattr


class ImportsGetattrByAnotherName(Usual):
    def embed(self, x):
        return find(self, "conv")(x)


class NamesAParameter(Usual):
    def embed(self, x):
        return F.conv2d(x, self.get_parameter("conv.weight"))


class ReadsItsState(Usual):
    def embed(self, x):
        return F.conv2d(x, self.state_dict()["conv.weight"])


@pytest.mark.parametrize(
    "cls",
    [
        *(ReadsItsVariables, ReadsItsDict, Evaluates, UsesMethodcaller, RenamesGetattr),
        *(ImportsGetattrByAnotherName, NamesAParameter, ReadsItsState),
        *(UsesAttrgetter, CollectsChildren, KeepsWhatItFinds),
        *(TakesAName, SpellsTheName, TakesTheFirstChild, AsksAHelper, NamesInForward),
        *(AsksAFunction, ReadsAWeightByName, LooksBelow, LooksIntoAChild),
    ],
)
@pytest.mark.parametrize("watch", [False, True])
def test_what_a_computed_name_could_part_is_left(cls, watch):
    (entry,) = folded(cls(), (2, 4, 3, 3), watch=watch)
    assert "not folded" in entry.detail


class NamesOtherThings(Usual):
    def head(self, x, index, kind):
        return getattr(F, kind)(getattr(self, f"head{index}")(x))

    def stop_training(self):
        for module in self.modules():
            module.eval()


class NamesWholeBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Usual()

    def forward(self, x):
        return self.block(x)

    def through(self, x, name):
        return getattr(self, name)(x)


class CountsItsLayers(Usual):
    def info(self):
        return len(list(self.modules()))

    def embed(self, x, log):
        log.info("embedding")
        return self(x)


class RewiresItsLayers(NamesWholeBlocks):
    def rewire(self, x, runner):
        for module in self.modules():
            module.run = module.extra_repr
        return runner.run(x)


@pytest.mark.parametrize(
    "cls", [NamesOtherThings, NamesWholeBlocks, CountsItsLayers, RewiresItsLayers]
)
def test_computed_names_that_part_nothing_do_not_get_in_the_way(cls):
    assert folded(cls(), (2, 4, 3, 3), watch=True).counts == {"folded": 1}
